/* A progress line on standard error, drawn only when that is a terminal. */
#include "cli.h"

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

enum { BAR_WIDTH = 20 };

static atomic_bool drawn, waiting;
static pthread_t ticker;

double cli_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void cli_progress(const char *label, uint64_t done, uint64_t total)
{
    static double next_draw_s;
    if (waiting) cli_progress_end();
    double now_s = cli_seconds();
    if (now_s < next_draw_s) return;
    next_draw_s = now_s + 0.1;
    if (!isatty(STDERR_FILENO) || cli_interrupted()) return;

    if (total == 0) {
        fprintf(stderr, "\r%s: %s\033[K", label, cli_count(done).text);
    } else {
        double share = done < total ? (double)done / (double)total : 1;
        fprintf(stderr, "\r%s [%-*.*s] %3.0f%%\033[K", label, BAR_WIDTH, (int)(share * BAR_WIDTH),
                "####################", share * 100);
    }
    drawn = true;
}

static void *tick(void *label)
{
    double start_s = cli_seconds();
    unsigned ticks = 0;
    drawn = true;
    do {
        if (ticks++ % 10 == 0)
            fprintf(stderr, "\r%s: %.0f s\033[K", (char *)label, cli_seconds() - start_s);
        usleep(10000);
    } while (waiting && !cli_interrupted());
    return NULL;
}

void cli_progress_wait(const char *label)
{
    cli_progress_end();
    if (!isatty(STDERR_FILENO)) return;
    waiting = true;
    if (pthread_create(&ticker, NULL, tick, (void *)label) != 0) waiting = false;
}

void cli_progress_end(void)
{
    if (atomic_exchange(&waiting, false)) pthread_join(ticker, NULL);
    if (atomic_exchange(&drawn, false)) fputs("\r\033[K", stderr);
}
