/* Applies the deltas that appear in a folder. A separate writer handle applies them, and the
 * serving handle follows its commits, so lookups never wait for a delta.
 *
 * A delta applies only to the state that it was made from, so the files need no naming rule:
 * whenever one arrives or is applied, the others are tried again. */
#include "maintenance.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { WRITER_DRAM_BYTES = 32 << 20, RETRY_S = 5 };
#define SCAN_EVERY_S 0.2

struct file {
    char name[NAME_MAX + 1];
    off_t bytes;
    struct timespec changed;
    bool is_stable;          /* Unchanged since the previous scan, so not still being copied in. */
    bool is_finished;        /* Already applied, or never applicable. */
    bool mismatch_is_logged; /* A further mismatch is not worth logging. */
    bool arrived;            /* The file appeared or changed after the server started. */
    uint64_t tried_at;       /* The value of deltas->state at the last mismatch. */
    double due_s;            /* When to retry after a transient failure. */
    /* The file's size at startup or when it was applied. A file of that size that mismatches is an
     * old delta copied in again, and does not mean that the store is behind. */
    off_t old_bytes;
    char failure[TASK_ERROR_BYTES]; /* Why this file leaves the store behind, or "". */
};

struct deltas {
    const char *folder;
    embtier_store_options options;
    embtier_store *writer;
    struct file *files; /* In the order of their names. */
    size_t count, next;
    uint64_t state; /* Increases with each delta applied. */
    double due_s;
    int list_error;           /* The errno of the last scan of the folder, or 0. */
    uint64_t writer_failures; /* The writer's background failures that were already reported. */
};

static int is_candidate(const struct dirent *entry)
{
    return entry->d_name[0] != '.' && !strstr(entry->d_name, ".partial");
}

static int by_name(const void *name, const void *file)
{
    return strverscmp(name, ((const struct file *)file)->name);
}

static struct file stat_file(const struct deltas *deltas, const char *name)
{
    char path[PATH_MAX];
    struct stat now = {0};
    snprintf(path, sizeof path, "%s/%s", deltas->folder, name);
    struct file file = {.is_finished = stat(path, &now) != 0 || !S_ISREG(now.st_mode),
                        .arrived = deltas->files != NULL};
    const struct file *before =
        deltas->files ? bsearch(name, deltas->files, deltas->count, sizeof file, by_name) : NULL;
    if (before && before->bytes == now.st_size &&
        memcmp(&before->changed, &now.st_ctim, sizeof now.st_ctim) == 0) {
        file = *before;
        file.is_stable = true;
    }
    file.old_bytes = before ? before->old_bytes : deltas->files ? -1 : now.st_size;
    file.bytes = now.st_size;
    file.changed = now.st_ctim;
    snprintf(file.name, sizeof file.name, "%s", name);
    return file;
}

static bool scan_folder(struct deltas *deltas)
{
    struct dirent **entries = NULL;
    int count = scandir(deltas->folder, &entries, is_candidate, versionsort);
    struct file *files = count < 0 ? NULL : calloc((size_t)count + 1, sizeof *files);
    int error = files ? 0 : errno;
    if (error && !deltas->list_error)
        cli_fail("cannot list the deltas in '%s': %s", deltas->folder, strerror(error));
    deltas->list_error = error;
    for (int i = 0; i < count; i++) {
        if (files) files[i] = stat_file(deltas, entries[i]->d_name);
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
    if (!scan_folder(deltas) || !cli_engine_ok(embtier_open(&deltas->options, &deltas->writer))) {
        deltas_close(deltas);
        return NULL;
    }
    /* Files that exist at startup were probably applied long ago, so log only the last one's
     * mismatch. */
    for (size_t i = 0; i + 1 < deltas->count; i++) deltas->files[i].mismatch_is_logged = true;
    return deltas;
}

/* Returns whether failing to apply the file leaves the store behind. It does not for an old delta,
 * or for a file that is no delta, such as a checksum or a marker. docs/internals/format.md defines
 * the magic number. */
static bool leaves_store_behind(const struct file *file, const char *path, embtier_status status)
{
    if (status == EMBTIER_MISMATCH) return file->bytes != file->old_bytes;
    FILE *stream = status == EMBTIER_CORRUPT ? fopen(path, "re") : NULL;
    if (!stream) return true;
    char magic[9] = "";
    bool is_delta = fread(magic, 8, 1, stream) == 1 && strcmp(magic, "embtdelt") == 0;
    fclose(stream);
    return is_delta;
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
    file->is_finished = status == EMBTIER_OK || (deltas->writer && its_fault);
    file->failure[0] = '\0';
    if (status == EMBTIER_OK) file->old_bytes = file->bytes;
    if (status == EMBTIER_OK || status == EMBTIER_INTERRUPTED) return status;

    if (leaves_store_behind(file, path, status))
        snprintf(file->failure, sizeof file->failure, "'%s' is not applied: %s", file->name,
                 embtier_last_error());
    if (status != EMBTIER_MISMATCH || !file->mismatch_is_logged) {
        cli_note("'%s' is not applied: %s", file->name, embtier_last_error());
        server->counters.maintenance_errors += status != EMBTIER_MISMATCH || file->arrived;
    }
    file->mismatch_is_logged = true;
    if (status == EMBTIER_MISMATCH) file->tried_at = deltas->state;
    if (status == EMBTIER_MISMATCH || file->is_finished) return EMBTIER_MISMATCH;
    /* Keep the writer unless a failed sync has made it refuse writes; then it must be reopened. */
    embtier_stats stats;
    if (deltas->writer && embtier_get_stats(deltas->writer, &stats, sizeof stats) == EMBTIER_OK &&
        !stats.refusing_writes) {
        file->is_finished = status != EMBTIER_IO && status != EMBTIER_NO_MEMORY;
        file->due_s = cli_seconds() + RETRY_S;
        return EMBTIER_MISMATCH;
    }
    embtier_abandon(deltas->writer);
    deltas->writer = NULL;
    deltas->writer_failures = 0;
    deltas->due_s = cli_seconds() + RETRY_S;
    return status;
}

static bool apply_next(struct deltas *deltas, struct server *server)
{
    /* Start after the last file applied, because its successor is the likeliest to apply. */
    for (size_t i = 0; i < deltas->count && !server->stopping; i++) {
        size_t index = (deltas->next + i) % deltas->count;
        struct file *file = &deltas->files[index];
        if (!file->is_stable || file->is_finished || file->tried_at == deltas->state ||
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
    server->counters.maintenance_errors += !scan_folder(deltas);
    deltas->due_s = cli_seconds() + SCAN_EVERY_S;
    return false;
}

/* Publishes the writer's failures and health, because the server's own statistics describe only the
 * serving handle. */
static void report(struct deltas *deltas, struct server *server)
{
    embtier_stats stats;
    if (deltas->writer && embtier_get_stats(deltas->writer, &stats, sizeof stats) == EMBTIER_OK) {
        server->counters.delta_writer_failures +=
            stats.background_failures - deltas->writer_failures;
        deltas->writer_failures = stats.background_failures;
    }
    char unlisted[TASK_ERROR_BYTES] = "";
    if (deltas->list_error)
        snprintf(unlisted, sizeof unlisted, "cannot list the deltas in '%s': %s", deltas->folder,
                 strerror(deltas->list_error));
    const char *failure = unlisted;
    for (size_t i = 0; i < deltas->count && !*failure; i++) failure = deltas->files[i].failure;
    if (!*failure && deltas->writer && embtier_check_health(deltas->writer) != EMBTIER_OK)
        failure = embtier_last_error();
    server_set_task_error(server, TASK_DELTAS, failure);
}

bool deltas_apply_next(struct deltas *deltas, struct server *server)
{
    if (cli_seconds() < deltas->due_s) return false;
    bool applied = apply_next(deltas, server);
    report(deltas, server);
    return applied;
}

void deltas_close(struct deltas *deltas)
{
    if (!deltas) return;
    embtier_abandon(deltas->writer);
    free(deltas->files);
    free(deltas);
}
