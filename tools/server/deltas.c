/* Applies the deltas that appear in a folder. The server is the store's writer, and lookups go on
 * while it applies one.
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

enum { RETRY_S = 5 };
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
    struct file *files; /* In the order of their names. */
    size_t count, next;
    uint64_t state; /* Increases with each delta applied. */
    double due_s;
    int list_error; /* The errno of the last scan of the folder, or 0. */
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
    if (!scan_folder(deltas)) {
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

/* Returns whether the file was applied. */
static bool try_file(struct deltas *deltas, struct server *server, struct file *file)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", deltas->folder, file->name);
    embtier_status status = maintenance_move(server, path);
    file->is_finished =
        status != EMBTIER_MISMATCH && status != EMBTIER_IO && status != EMBTIER_NO_MEMORY;
    file->failure[0] = '\0';
    if (status == EMBTIER_OK) file->old_bytes = file->bytes;
    if (status == EMBTIER_OK || status == EMBTIER_INTERRUPTED) return status == EMBTIER_OK;

    if (leaves_store_behind(file, path, status))
        snprintf(file->failure, sizeof file->failure, "'%s' is not applied: %s", file->name,
                 embtier_last_error());
    if (status != EMBTIER_MISMATCH || !file->mismatch_is_logged) {
        cli_note("'%s' is not applied: %s", file->name, embtier_last_error());
        server->counters.maintenance_errors += status != EMBTIER_MISMATCH || file->arrived;
    }
    file->mismatch_is_logged = true;
    if (status == EMBTIER_MISMATCH)
        file->tried_at = deltas->state;
    else
        file->due_s = cli_seconds() + RETRY_S;
    return false;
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
        if (!try_file(deltas, server, file)) continue;
        deltas->next = index + 1;
        deltas->state++;
        server->counters.deltas++;
        return true;
    }
    server->counters.maintenance_errors += !scan_folder(deltas);
    deltas->due_s = cli_seconds() + SCAN_EVERY_S;
    return false;
}

/* Publishes why the store is behind, if it is. */
static void report(const struct deltas *deltas, struct server *server)
{
    char unlisted[TASK_ERROR_BYTES] = "";
    if (deltas->list_error)
        snprintf(unlisted, sizeof unlisted, "cannot list the deltas in '%s': %s", deltas->folder,
                 strerror(deltas->list_error));
    const char *failure = unlisted;
    for (size_t i = 0; i < deltas->count && !*failure; i++) failure = deltas->files[i].failure;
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
    free(deltas->files);
    free(deltas);
}
