/* A mapping survives its file being cut, and leaves every other bus error to the program. */
#include <criterion/criterion.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/mapping.h"
#include "scratch.h"

enum { FILE_BYTES = 1 << 18, OFFSET = 512, KEPT_BYTES = 1 << 16 };

static struct mapping mapping;

static void write_file(void)
{
    static uint8_t data[FILE_BYTES];
    cr_assert_eq(chdir(scratch_make(NULL)), 0);
    int fd = creat("file", 0666);
    memset(data + OFFSET, 7, sizeof data - OFFSET);
    cr_assert(write(fd, data, sizeof data) == sizeof data && close(fd) == 0);
}

TestSuite(mapping, .init = write_file, .fini = scratch_clear, .timeout = 60);

static bool open_and_cut(void)
{
    return mapping_open(&mapping, "file", OFFSET, FILE_BYTES - OFFSET) == EMBTIER_OK &&
           truncate("file", KEPT_BYTES) == 0;
}

Test(mapping, the_pages_that_were_cut_off_read_as_zeros)
{
    cr_assert(open_and_cut());
    size_t wrong = 0;
    for (size_t i = 0; i < FILE_BYTES - OFFSET; i++)
        wrong += mapping.data[i] != (i < KEPT_BYTES - OFFSET ? 7 : 0);
    cr_assert_eq(wrong, 0);
    mapping_close(&mapping);
    cr_assert_eq(mapping_open(&mapping, "absent", 0, 1), EMBTIER_NOT_FOUND);
}

enum { HANDLED = 42 };

static void on_signal(int number)
{
    _exit(number == SIGBUS ? HANDLED : 1);
}

static void on_signal_with_info(int number, siginfo_t *info, void *context)
{
    on_signal(info->si_addr && context ? number : 0);
}

/* Returns the wait status of a child that has this action, and reads past the end of a mapping of
 * its own, or is sent the signal. */
static int status_after_bus_error(struct sigaction action, bool is_sent)
{
    int status;
    pid_t child = fork();
    if (child) return waitpid(child, &status, 0) == child ? status : -1;
    sigaction(SIGBUS, &action, NULL);
    if (!open_and_cut() || mapping.data[KEPT_BYTES] != 0) _exit(2);
    volatile uint8_t *own =
        mmap(NULL, FILE_BYTES, PROT_READ, MAP_SHARED, open("file", O_RDONLY), 0);
    _exit(is_sent ? raise(SIGBUS) : own[FILE_BYTES - 1]);
}

Test(mapping, other_bus_errors_reach_the_programs_handler_or_kill_it)
{
    const struct sigaction plain = {.sa_handler = on_signal}, fatal = {.sa_handler = SIG_DFL};
    const struct sigaction full = {.sa_sigaction = on_signal_with_info, .sa_flags = SA_SIGINFO};
    cr_assert_eq(WEXITSTATUS(status_after_bus_error(full, false)), HANDLED);
    for (int is_sent = 0; is_sent < 2; is_sent++) {
        cr_assert_eq(WEXITSTATUS(status_after_bus_error(plain, is_sent)), HANDLED);
        cr_assert_eq(WTERMSIG(status_after_bus_error(fatal, is_sent)), SIGBUS);
    }
}
