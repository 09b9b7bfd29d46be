/* Criterion runs each test by executing its own program again. The kernel cannot execute an arm64
 * program unless root has registered an emulator, so this execve takes the place of the C library's
 * and starts the emulator itself. */
#include <sys/syscall.h>
#include <unistd.h>

int execve(const char *path, char *const argv[], char *const envp[])
{
    enum { MAX_ARGUMENTS = 32, OWN_ARGUMENTS = 3 };
    const char *command[OWN_ARGUMENTS + MAX_ARGUMENTS + 1] = {EMULATOR, "-0", argv[0], path};
    for (int i = 1; i < MAX_ARGUMENTS && argv[i]; i++) command[OWN_ARGUMENTS + i] = argv[i];
    return (int)syscall(SYS_execve, EMULATOR, command, envp);
}
