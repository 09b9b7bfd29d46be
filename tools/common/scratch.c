/* A scratch directory that is removed however the program ends, short of a kill or a crash. */
#include "cli.h"

#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char directory[PATH_MAX];
static pid_t owner;
static atomic_int caught_signal;
static sem_t signal_came;
static pthread_mutex_t hold = PTHREAD_MUTEX_INITIALIZER;

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk)
{
    (void)info, (void)type, (void)walk;
    remove(path);
    return 0;
}

bool cli_remove_tree(const char *path)
{
    /* Retry, because after a signal the store's threads still run, and may create a file during the
     * walk. */
    for (int attempt = 0; attempt < 100; attempt++) {
        nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
        if (access(path, F_OK) != 0) return errno == ENOENT;
    }
    return false;
}

bool cli_interrupted(void)
{
    return caught_signal != 0;
}

/* Re-raises a caught signal after cleaning up, so that a calling shell loop stops too. */
static void clean_up(void)
{
    if (getpid() != owner) return;
    cli_remove_tree(directory);
    if (caught_signal == 0) return;
    signal(caught_signal, SIG_DFL);
    raise(caught_signal);
}

/* Walking a directory is not async-signal-safe, so the handler wakes a thread to do it. */
static void on_signal(int number)
{
    caught_signal = number;
    sem_post(&signal_came);
}

static void *await_signal(void *unused)
{
    while (sem_wait(&signal_came) != 0) continue;
    cli_scratch_hold(true);
    clean_up();
    return unused;
}

static void catch_signals(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART}, before;
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        /* Under nohup a signal is ignored, and should stay so. */
        if (sigaction(numbers[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(numbers[i], &action, NULL);
    }
}

void cli_scratch_hold(bool held)
{
    (held ? pthread_mutex_lock : pthread_mutex_unlock)(&hold);
}

const char *cli_scratch_named(const char *parent, const char *prefix)
{
    if (owner != 0) return directory;

    /* Install the handlers first, so that a signal can never leave the directory behind. */
    sem_init(&signal_came, 0, 0);
    catch_signals();
    int length = snprintf(directory, sizeof directory, "%s/%s-XXXXXX", parent, prefix);
    errno = ENAMETOOLONG;
    if (length >= (int)sizeof directory || !mkdtemp(directory)) return NULL;
    owner = getpid();
    atexit(clean_up);

    pthread_t thread;
    errno = pthread_create(&thread, NULL, await_signal, NULL);
    if (errno != 0) return NULL;
    pthread_detach(thread);
    return directory;
}

const char *cli_scratch(const char *parent)
{
    if (!parent) parent = ".";
    const char *path = cli_scratch_named(parent, "tierbench");
    if (!path)
        cli_fail("cannot make a scratch directory in '%s': %s; name another place with --dir",
                 parent, strerror(errno));
    return path;
}
