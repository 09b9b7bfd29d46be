/* Applies the deltas that appear in a folder. They go to a writer of their own, which the serving
 * reader then follows, so that lookups never wait for one.
 *
 * A delta fits only the state that it was made from, so the files need no naming rule: whenever one
 * arrives or is applied, the others are tried. */
#include "upkeep.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { WRITER_DRAM_BYTES = 32 << 20, RETRY_S = 5 };
#define LOOK_EVERY_S 0.2

struct file {
    char name[NAME_MAX + 1];
    off_t bytes;
    struct timespec changed;
    bool steady;       /* It was the same at the last look, so it is not being copied in. */
    bool spent;        /* Applied, or never to be. */
    bool quiet;        /* That it does not fit is no news. */
    bool arrived;      /* Since the start. */
    uint64_t tried_at; /* The state that it did not fit. */
    double due_s;      /* After a failure that may pass. */
};

struct deltas {
    const char *folder;
    embtier_store_options options;
    embtier_store *writer;
    struct file *files; /* In the order of their names. */
    size_t count, next;
    uint64_t state; /* Rises with each delta. */
    double due_s;
    bool unlisted;
};

static int is_candidate(const struct dirent *entry)
{
    return entry->d_name[0] != '.' && !strstr(entry->d_name, ".partial");
}

static int by_name(const void *name, const void *file)
{
    return strverscmp(name, ((const struct file *)file)->name);
}

static struct file look_at(const struct deltas *deltas, const char *name)
{
    char path[PATH_MAX];
    struct stat now = {0};
    snprintf(path, sizeof path, "%s/%s", deltas->folder, name);
    struct file file = {.spent = stat(path, &now) != 0 || !S_ISREG(now.st_mode),
                        .arrived = deltas->files != NULL};
    const struct file *before =
        deltas->files ? bsearch(name, deltas->files, deltas->count, sizeof file, by_name) : NULL;
    if (before && before->bytes == now.st_size &&
        memcmp(&before->changed, &now.st_ctim, sizeof now.st_ctim) == 0) {
        file = *before;
        file.steady = true;
    }
    file.bytes = now.st_size;
    file.changed = now.st_ctim;
    snprintf(file.name, sizeof file.name, "%s", name);
    return file;
}

static bool look(struct deltas *deltas)
{
    struct dirent **entries = NULL;
    int count = scandir(deltas->folder, &entries, is_candidate, versionsort);
    struct file *files = count < 0 ? NULL : calloc((size_t)count + 1, sizeof *files);
    if (!files && !deltas->unlisted)
        cli_fail("cannot list the deltas in '%s': %s", deltas->folder, strerror(errno));
    deltas->unlisted = !files;
    for (int i = 0; i < count; i++) {
        if (files) files[i] = look_at(deltas, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    if (!files) return false;
    free(deltas->files);
    deltas->files = files;
    deltas->count = (size_t)count;
    return true;
}

struct deltas *deltas_open(const struct server_options *options)
{
    struct deltas *deltas = cli_allocate(1, sizeof *deltas);
    *deltas = (struct deltas){.folder = options->deltas, .state = 1};
    embtier_store_options_init(&deltas->options, sizeof deltas->options);
    deltas->options.path = options->store.path;
    deltas->options.dram_bytes = WRITER_DRAM_BYTES;
    deltas->options.threads = 1;
    deltas->options.max_batch = 0;
    deltas->options.create = false;
    if (!look(deltas) || !cli_engine_ok(embtier_open(&deltas->options, &deltas->writer))) {
        deltas_close(deltas);
        return NULL;
    }
    /* Most were applied long ago. If the store is behind them all, the last will say so. */
    for (size_t i = 0; i + 1 < deltas->count; i++) deltas->files[i].quiet = true;
    return deltas;
}

static embtier_status try_file(struct deltas *deltas, struct server *server, struct file *file)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", deltas->folder, file->name);
    embtier_status status =
        deltas->writer ? EMBTIER_OK : embtier_open(&deltas->options, &deltas->writer);
    if (status == EMBTIER_OK) status = embtier_apply_delta(deltas->writer, path);
    bool its_fault =
        status == EMBTIER_CORRUPT || status == EMBTIER_UNSUPPORTED || status == EMBTIER_NOT_FOUND;
    file->spent = status == EMBTIER_OK || (deltas->writer && its_fault);
    if (status == EMBTIER_OK || status == EMBTIER_INTERRUPTED) return status;

    if (status != EMBTIER_MISMATCH || !file->quiet) {
        cli_note("'%s' is not applied: %s", file->name, embtier_last_error());
        server->counters.upkeep_errors += status != EMBTIER_MISMATCH || file->arrived;
    }
    file->quiet = true;
    if (status == EMBTIER_MISMATCH) file->tried_at = deltas->state;
    if (status == EMBTIER_MISMATCH || file->spent) return EMBTIER_MISMATCH;
    /* After a failed write, only a new writer can go on. */
    embtier_stats stats;
    if (deltas->writer && embtier_get_stats(deltas->writer, &stats, sizeof stats) == EMBTIER_OK &&
        !stats.refusing_writes) {
        file->spent = status != EMBTIER_IO && status != EMBTIER_NO_MEMORY;
        file->due_s = cli_seconds() + RETRY_S;
        return EMBTIER_MISMATCH;
    }
    embtier_abandon(deltas->writer);
    deltas->writer = NULL;
    deltas->due_s = cli_seconds() + RETRY_S;
    return status;
}

bool deltas_apply_next(struct deltas *deltas, struct server *server)
{
    if (cli_seconds() < deltas->due_s) return false;
    /* The one after the last is the likeliest. */
    for (size_t i = 0; i < deltas->count && !server->stopping; i++) {
        size_t index = (deltas->next + i) % deltas->count;
        struct file *file = &deltas->files[index];
        if (!file->steady || file->spent || file->tried_at == deltas->state ||
            cli_seconds() < file->due_s)
            continue;
        embtier_status status = try_file(deltas, server, file);
        if (status == EMBTIER_MISMATCH) continue;
        if (status != EMBTIER_OK) return false;
        deltas->next = index + 1;
        deltas->state++;
        server->counters.deltas++;
        return true;
    }
    server->counters.upkeep_errors += !look(deltas);
    deltas->due_s = cli_seconds() + LOOK_EVERY_S;
    return false;
}

void deltas_close(struct deltas *deltas)
{
    if (!deltas) return;
    embtier_abandon(deltas->writer);
    free(deltas->files);
    free(deltas);
}
