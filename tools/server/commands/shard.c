/* The commands by which a client makes sure that this store is the shard that it takes it for.
 *
 * The first write through a list of servers notes each one's place in its store's directory, as the
 * line "INDEX COUNT GROUP". The group is a name that only the stores of that list share. Until
 * then, only the store's keys can tell. */
#include "tools/server/commands.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

enum { MAX_GROUP_BYTES = 64, SCAN_KEYS = 4096, SLICES = EMBTIER_MAX_SHARDS };

struct place {
    int64_t index, count; /* A count of 0 stands for no place. */
    char group[MAX_GROUP_BYTES + 1];
};

static bool parse_numbers(struct word index, struct word count, struct place *place)
{
    return word_integer(index, &place->index) && word_integer(count, &place->count) &&
           place->index >= 0 && place->index < place->count && place->count <= EMBTIER_MAX_SHARDS;
}

static bool parse_group(struct word group, struct place *place)
{
    if (group.bytes < 1 || group.bytes > MAX_GROUP_BYTES) return false;
    *(char *)mempcpy(place->group, group.text, group.bytes) = '\0';
    return strspn(place->group, "abcdefghijklmnopqrstuvwxyz0123456789-") == group.bytes;
}

static struct word word_of(const char *text)
{
    return (struct word){text, strlen(text)};
}

static bool read_place(struct context *context, struct place *place)
{
    char path[PATH_MAX], index[16], count[16], group[2 * MAX_GROUP_BYTES];
    *place = (struct place){.count = context->server->is_whole};
    if (!context->server->options.store.path) return true;
    snprintf(path, sizeof path, "%s/" EMBTIER_SHARD_FILE, context->server->options.store.path);
    FILE *file = fopen(path, "re");
    if (!file)
        return errno == ENOENT ||
               context_fail(context, "IOERR cannot read '%.512s': %s", path, strerror(errno));
    int fields = fscanf(file, "%15s %15s %127s", index, count, group);
    fclose(file);
    return (fields == 3 && parse_numbers(word_of(index), word_of(count), place) &&
            parse_group(word_of(group), place)) ||
           context_fail(context,
                        "CORRUPT '%.512s' is damaged; remove that file from every server's store",
                        path);
}

static bool write_place(struct context *context, const struct place *place)
{
    static const char partial[] = "." EMBTIER_SHARD_FILE ".partial";
    const char *path = context->server->options.store.path;
    if (!path) return context_fail(context, "ERR a store with no directory cannot be a shard");
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int file =
        folder < 0 ? -1 : openat(folder, partial, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    bool ok = file >= 0 &&
              dprintf(file, "%" PRId64 " %" PRId64 " %s\n", place->index, place->count,
                      place->group) > 0 &&
              fsync(file) == 0 && renameat(folder, partial, folder, EMBTIER_SHARD_FILE) == 0 &&
              fsync(folder) == 0;
    if (!ok)
        context_fail(context, "IOERR cannot write '%.512s/" EMBTIER_SHARD_FILE "': %s", path,
                     strerror(errno));
    if (file >= 0) close(file);
    if (folder >= 0) close(folder);
    return ok;
}

/* ---- Checking the keys ---- */

/* Which of SLICES equal parts of the hash's range have a key. */
struct survey {
    bool has_key[SLICES];
    uint32_t first, last, filled;
    int64_t keys[SCAN_KEYS];
    uint32_t shards[SCAN_KEYS];
};

/* Returns the share of the place's hashes that lie between the lowest and the highest seen. */
static double span_of(const struct survey *survey, const struct place *place)
{
    return survey->filled ? (survey->last - survey->first + 1.0) * (double)place->count / SLICES
                          : 0;
}

static bool survey_keys(struct context *context, struct survey *survey, size_t count,
                        const struct place *place)
{
    embtier_shard_keys(survey->keys, count, (uint32_t)place->count, survey->shards);
    for (size_t i = 0; i < count; i++)
        if (survey->shards[i] != place->index)
            return context_fail(context,
                                "MISMATCH it has key %" PRId64 ", which belongs to shard %" PRIu32
                                " of %" PRId64 ", but it is listed as shard %" PRId64,
                                survey->keys[i], survey->shards[i], place->count, place->index);
    embtier_shard_keys(survey->keys, count, SLICES, survey->shards);
    for (size_t i = 0; i < count; i++) {
        uint32_t slice = survey->shards[i];
        survey->filled += !survey->has_key[slice];
        survey->has_key[slice] = true;
        if (slice < survey->first) survey->first = slice;
        if (slice > survey->last) survey->last = slice;
    }
    return !context->server->stopping || context_fail(context, "ERR the server is stopping");
}

/* A sample would not do, because a store that was joined from shards has their keys in turn. */
static bool survey_table(struct context *context, struct survey *survey, embtier_table *table,
                         const struct place *place)
{
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.damaged_rows = &(uint64_t){0};
    options.only_changed = true;
    embtier_scan *scan = NULL;
    bool ok = context_ok(context, embtier_scan_open(table, &scan));
    /* The only server can have no wrong key, so it is done once its keys span most hashes. */
    for (size_t count = 1;
         ok && count > 0 && !(place->count == 1 && span_of(survey, place) > 0.99);)
        ok = context_ok(context,
                        embtier_scan_next(scan, SCAN_KEYS, survey->keys, NULL, &count, &options)) &&
             survey_keys(context, survey, count, place);
    embtier_scan_close(scan);
    return ok;
}

static bool check_keys(struct context *context, const struct place *place)
{
    struct survey *survey = context_alloc(context, sizeof *survey);
    if (!survey) return false;
    memset(survey, 0, sizeof *survey);
    survey->first = SLICES;
    for (size_t t = 0; t < context->list.count; t++)
        if (!survey_table(context, survey, context->list.handles[t], place)) return false;
    /* This bounds the chance that so many hashes would fall into so narrow a span. */
    double span = span_of(survey, place), filled = survey->filled;
    return filled == 0 || filled * pow(span, filled - 1) > 1e-9 ||
           context_fail(context,
                        "MISMATCH its keys span only %.0f%% of the hashes of shard %" PRId64
                        " of %" PRId64 ", so it is one of more shards than are listed",
                        100 * span, place->index, place->count);
}

static bool check_keys_once(struct context *context, const struct place *place)
{
    int64_t *checked = context->server->checked_place;
    pthread_mutex_lock(&context->server->shard_lock);
    bool ok =
        (checked[0] == place->index && checked[1] == place->count) || check_keys(context, place);
    if (ok) {
        checked[0] = place->index;
        checked[1] = place->count;
    }
    pthread_mutex_unlock(&context->server->shard_lock);
    return ok;
}

/* ---- The commands ---- */

static bool fail_place(struct context *context)
{
    return context_fail(context,
                        "ERR a shard is an index from 0 and a count of up to %d, and its group is "
                        "up to %d of a-z, 0-9 and -",
                        EMBTIER_MAX_SHARDS, MAX_GROUP_BYTES);
}

/* Returns a digest of the tables' names, and of which have taken a step. rows_out gets the rows of
 * the largest. */
static uint64_t digest_tables(const struct context *context, uint64_t *rows_out)
{
    uint64_t digest = *rows_out = 0;
    embtier_table_info info;
    for (size_t t = 0; t < context->list.count; t++) {
        if (embtier_get_table_info(context->list.handles[t], &info, sizeof info) != EMBTIER_OK)
            continue;
        digest += (uint64_t)embtier_hash_text(info.name, strlen(info.name)) + (info.step > 0);
        if (info.rows > *rows_out) *rows_out = info.rows;
    }
    return digest;
}

/* A client writes only after it has joined. So if the place is read last, and there is none, what
 * was read before it is older than any client's writes. */
bool run_shard(struct context *context, const struct request *request)
{
    const struct server *server = context->server;
    struct place noted, listed = {0};
    if (request->count != 1 &&
        (request->count != 3 ||
         !parse_numbers(request_word(request, 1), request_word(request, 2), &listed)))
        return fail_place(context);
    uint64_t rows, tables = digest_tables(context, &rows);
    embtier_stats stats;
    if (!context_ok(context, embtier_get_stats(server->store, &stats, sizeof stats)) ||
        !read_place(context, &noted) ||
        (listed.count && !noted.count && !check_keys_once(context, &listed)))
        return false;
    struct buffer text = {0};
    buffer_print(&text,
                 "{\"index\":%" PRId64 ",\"count\":%" PRId64 ",\"group\":\"%s\",\"run\":\"%" PRIx64
                 "\",\"store\":\"%" PRIx64 "\",\"tables\":\"%" PRIx64 "\",\"rows\":%" PRIu64
                 ",\"writable\":%s,\"defers_commits\":%s,\"max_request\":%" PRIu64 "}",
                 noted.index, noted.count, noted.group, (uint64_t)server->run_id, stats.store_id,
                 tables, rows, server->options.writable ? "true" : "false",
                 server->options.defers_commits ? "true" : "false",
                 server->options.max_request_bytes);
    return reply_verbatim(request, &text);
}

bool run_join(struct context *context, const struct request *request)
{
    struct place noted, listed;
    if (!parse_numbers(request_word(request, 1), request_word(request, 2), &listed) ||
        !parse_group(request_word(request, 3), &listed))
        return fail_place(context);
    if (!read_place(context, &noted)) return false;
    if (noted.count && (noted.index != listed.index || noted.count != listed.count ||
                        (noted.count > 1 && strcmp(noted.group, listed.group) != 0)))
        return context_fail(context,
                            "MISMATCH another client has made it shard %" PRId64 " of %" PRId64
                            ", with another list of servers",
                            noted.index, noted.count);
    /* A whole store needs no file, since the keys that it gets will show that it is no shard. */
    if (listed.count == 1)
        context->server->is_whole = true;
    else if (!noted.count && !write_place(context, &listed))
        return false;
    int64_t ticket = ticket_issue(context);
    return ticket && reply_count(request, (uint64_t)ticket);
}
