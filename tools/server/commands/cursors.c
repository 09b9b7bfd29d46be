/* SCAN and EMB.SCAN. A cursor is a number that stands for an open engine scan, and works on any
 * connection. Each number works only once, so a lost reply causes an error rather than skipped
 * keys. */
#include "tools/server/commands.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_CURSORS = 64, IDLE_S = 300, MAX_SCAN_KEYS = 16384, MAX_PATTERN_BYTES = 1024 };

struct cursor {
    TAILQ_ENTRY(cursor) link;
    uint64_t id;
    double used_s;
    embtier_scan *scan; /* The open scan of tables[next], or NULL. */
    size_t next, count;
    embtier_table *tables[];
};

/* The idle cursors, least recently used first. lock guards the other fields. A cursor in use is off
 * the list, and belongs to its thread. */
struct cursors {
    pthread_mutex_t lock;
    TAILQ_HEAD(, cursor) idle;
    size_t count;
    uint64_t last_id;
};

struct cursors *cursors_new(void)
{
    struct cursors *cursors = calloc(1, sizeof *cursors);
    if (!cursors) return NULL;
    pthread_mutex_init(&cursors->lock, NULL);
    TAILQ_INIT(&cursors->idle);
    /* Start above the ids of any earlier server, but within the range that a double holds
     * exactly. */
    cursors->last_id = (uint64_t)time(NULL) << 20;
    return cursors;
}

static void cursor_free(struct cursor *cursor)
{
    embtier_scan_close(cursor->scan);
    free(cursor);
}

static void keep_only(struct cursors *cursors, size_t count)
{
    pthread_mutex_lock(&cursors->lock);
    struct cursor *oldest = TAILQ_FIRST(&cursors->idle);
    while (oldest && (cursors->count > count || cli_seconds() - oldest->used_s > IDLE_S)) {
        struct cursor *next = TAILQ_NEXT(oldest, link);
        TAILQ_REMOVE(&cursors->idle, oldest, link);
        cursors->count--;
        cursor_free(oldest);
        oldest = next;
    }
    pthread_mutex_unlock(&cursors->lock);
}

void cursors_expire(struct cursors *cursors)
{
    keep_only(cursors, MAX_CURSORS);
}

void cursors_free(struct cursors *cursors)
{
    if (cursors) keep_only(cursors, 0);
    free(cursors);
}

/* Returns a cursor over one table, or over all tables if only is NULL. */
static struct cursor *cursor_new(struct context *context, embtier_table *only)
{
    size_t count = only ? 1 : EMBTIER_MAX_TABLES;
    struct cursor *cursor = calloc(1, sizeof *cursor + count * sizeof(embtier_table *));
    if (!cursor) {
        context_fail(context, "OOM there is no memory for a cursor");
        return NULL;
    }
    cursor->tables[0] = only;
    cursor->count = 1;
    if (!only) embtier_table_list(context->server->store, cursor->tables, count, &cursor->count);
    return cursor;
}

static struct cursor *cursor_acquire(struct context *context, struct word word, embtier_table *only)
{
    struct cursors *cursors = context->server->cursors;
    int64_t id;
    if (!word_integer(word, &id)) {
        context_fail(context, "ERR invalid cursor");
        return NULL;
    }
    if (id == 0) return cursor_new(context, only);
    pthread_mutex_lock(&cursors->lock);
    struct cursor *cursor = TAILQ_FIRST(&cursors->idle);
    while (cursor && (cursor->id != (uint64_t)id || (only && cursor->tables[cursor->next] != only)))
        cursor = TAILQ_NEXT(cursor, link);
    if (cursor) TAILQ_REMOVE(&cursors->idle, cursor, link);
    cursors->count -= cursor != NULL;
    pthread_mutex_unlock(&cursors->lock);
    if (!cursor)
        context_fail(
            context,
            "ERR invalid cursor: each works once, within %d s, and the latest %d are kept; "
            "start again from 0",
            IDLE_S, MAX_CURSORS);
    return cursor;
}

/* Makes the cursor idle under a new id, or frees it at the end. Starts the reply with that id, or 0
 * at the end. */
static void cursor_release(struct context *context, struct cursor *cursor, struct buffer *reply,
                           int parts)
{
    struct cursors *cursors = context->server->cursors;
    char id[24] = "0";
    if (cursor->next == cursor->count) {
        cursor_free(cursor);
    } else {
        pthread_mutex_lock(&cursors->lock);
        cursor->id = ++cursors->last_id;
        cursor->used_s = cli_seconds();
        snprintf(id, sizeof id, "%" PRIu64, cursor->id);
        TAILQ_INSERT_TAIL(&cursors->idle, cursor, link);
        cursors->count++;
        pthread_mutex_unlock(&cursors->lock);
        cursors_expire(cursors);
    }
    resp_number(reply, '*', parts);
    resp_text(reply, id);
}

static void next_table(struct cursor *cursor)
{
    embtier_scan_close(cursor->scan);
    cursor->scan = NULL;
    cursor->next++;
}

static embtier_status read_some(struct cursor *cursor, size_t capacity, int64_t *keys_out,
                                void *rows_out, size_t *count_out)
{
    *count_out = 0;
    embtier_status status =
        cursor->scan ? EMBTIER_OK : embtier_scan_open(cursor->tables[cursor->next], &cursor->scan);
    if (status == EMBTIER_OK)
        status = embtier_scan_next(cursor->scan, capacity, keys_out, rows_out, count_out, NULL);
    if (*count_out == 0) next_table(cursor);
    return status;
}

/* ---- SCAN ---- */

struct filter {
    char pattern[MAX_PATTERN_BYTES + 1];
    int64_t count;
    bool other_type;
};

static bool read_filter(struct context *context, const struct request *request,
                        struct filter *filter)
{
    *filter = (struct filter){.pattern = "*", .count = 10};
    for (size_t i = 2; i < request->count; i += 2) {
        if (i + 1 == request->count) return context_fail_syntax(context);
        struct word name = request_word(request, i), value = request_word(request, i + 1);
        if (word_is(name, "count")) {
            if (!word_integer(value, &filter->count)) return context_fail_integer(context);
            if (filter->count < 1) return context_fail_syntax(context);
        } else if (word_is(name, "type")) {
            filter->other_type = !word_is(value, "string");
        } else if (!word_is(name, "match")) {
            return context_fail_syntax(context);
        } else if (value.bytes > MAX_PATTERN_BYTES || memchr(value.text, '\0', value.bytes)) {
            return context_fail(context, "ERR a pattern has at most %d bytes, and no NUL",
                                MAX_PATTERN_BYTES);
        } else {
            *(char *)mempcpy(filter->pattern, value.text, value.bytes) = '\0';
        }
    }
    return true;
}

/* Returns whether the pattern can match any key that starts with prefix, which is "table:". */
static bool may_match(const struct filter *filter, const char *prefix, size_t prefix_bytes)
{
    size_t literal = strcspn(filter->pattern, "*?[\\");
    return !filter->other_type &&
           memcmp(filter->pattern, prefix, literal < prefix_bytes ? literal : prefix_bytes) == 0;
}

static embtier_status list_keys(struct cursor *cursor, const struct filter *filter, int64_t *keys,
                                size_t wanted, struct buffer *names, int64_t *listed_out)
{
    while (wanted > 0 && cursor->next < cursor->count) {
        char name[EMBTIER_MAX_NAME_BYTES + 24];
        embtier_table_info info;
        bool dropped =
            embtier_get_table_info(cursor->tables[cursor->next], &info, sizeof info) != EMBTIER_OK;
        size_t prefix_bytes = dropped ? 0 : (size_t)sprintf(name, "%s:", info.name), count = 0;
        if (dropped || !may_match(filter, name, prefix_bytes)) {
            next_table(cursor);
            continue;
        }
        embtier_status status = read_some(cursor, wanted, keys, NULL, &count);
        if (status != EMBTIER_OK && status != EMBTIER_NOT_FOUND) return status;
        for (size_t i = 0; i < count; i++) {
            sprintf(name + prefix_bytes, "%" PRId64, keys[i]);
            if (fnmatch(filter->pattern, name, 0) != 0) continue;
            resp_text(names, name);
            ++*listed_out;
        }
        wanted -= count;
    }
    return EMBTIER_OK;
}

bool run_scan(struct context *context, const struct request *request)
{
    struct filter filter;
    if (!read_filter(context, request, &filter)) return false;
    size_t count = filter.count < MAX_SCAN_KEYS ? (size_t)filter.count : MAX_SCAN_KEYS;
    int64_t listed = 0, *keys = context_alloc(context, count * sizeof *keys);
    struct cursor *cursor = keys ? cursor_acquire(context, request_word(request, 1), NULL) : NULL;
    if (!cursor) return false;
    struct buffer names = {0}, *reply = &request->job->reply;
    if (!context_ok(context, list_keys(cursor, &filter, keys, count, &names, &listed))) {
        buffer_free(&names);
        cursor_free(cursor);
        return false;
    }
    cursor_release(context, cursor, reply, 2);
    resp_number(reply, '*', listed);
    buffer_move(reply, &names);
    return true;
}

bool run_packed_scan(struct context *context, const struct request *request)
{
    int64_t wanted;
    if (!word_integer(request_word(request, 3), &wanted) || wanted < 1)
        return context_fail_integer(context);
    const struct table *table = context_table(context, request_word(request, 1));
    if (!table) return false;
    size_t count =
        context->server->options.max_request_bytes / (sizeof(int64_t) + table->row_bytes);
    if (count == 0) count = 1;
    if ((uint64_t)wanted < count) count = (size_t)wanted;
    int64_t *keys = context_alloc(context, count * (sizeof *keys + table->row_bytes));
    struct cursor *cursor =
        keys ? cursor_acquire(context, request_word(request, 2), table->handle) : NULL;
    if (!cursor) return false;
    void *rows = keys + count;
    if (!context_ok(context, read_some(cursor, count, keys, rows, &count))) {
        cursor_free(cursor);
        return false;
    }
    struct buffer *reply = &request->job->reply;
    cursor_release(context, cursor, reply, 3);
    resp_bytes(reply, keys, count * sizeof *keys);
    resp_bytes(reply, rows, count * table->row_bytes);
    return true;
}
