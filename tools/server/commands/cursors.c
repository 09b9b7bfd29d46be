/* SCAN, EMB.SCAN and EMB.TEXTS. A cursor is a number that stands for an open engine scan, and works
 * on any connection. Each number works only once, so a lost reply causes an error rather than
 * skipped keys. */
#include "tools/server/commands.h"
#include "tools/server/glob.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_CURSORS = 64, IDLE_S = 300, MAX_SCAN_KEYS = 16384, MAX_PATTERN_BYTES = 1024 };
/* A text may be long, so a scan reads this many at a time, and stops once its reply is large. */
enum { TEXTS_AT_ONCE = 256 };

struct cursor {
    TAILQ_ENTRY(cursor) link;
    uint64_t id;
    double used_s;
    embtier_scan *scan; /* The open scan of tables[next], or NULL. */
    size_t next, count;
    const char **names; /* For SCAN, the name of each table. The array follows tables. */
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

/* Returns false if a table was dropped before its name could be read. */
static bool list_tables(embtier_store *store, struct cursor *cursor)
{
    embtier_table_info info;
    embtier_table_list(store, cursor->tables, EMBTIER_MAX_TABLES, &cursor->count);
    for (size_t t = 0; t < cursor->count; t++) {
        if (embtier_get_table_info(cursor->tables[t], &info, sizeof info) != EMBTIER_OK)
            return false;
        cursor->names[t] = info.name;
    }
    return true;
}

/* Returns a cursor over one table, or over all tables if only is NULL. */
static struct cursor *cursor_new(struct context *context, embtier_table *only)
{
    size_t count = only ? 1 : EMBTIER_MAX_TABLES;
    struct cursor *cursor = calloc(1, sizeof *cursor + 2 * count * sizeof(void *));
    if (!cursor) {
        context_fail(context, "OOM there is no memory for a cursor");
        return NULL;
    }
    cursor->tables[0] = only;
    cursor->count = 1;
    cursor->names = (const char **)(cursor->tables + count);
    while (!only && !list_tables(context->server->store, cursor)) continue;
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

/* The texts of the keys that a cursor has just read. Its scan owns them. */
struct scanned {
    const char *bytes;
    const int64_t *offsets;
};

/* Reads no texts if texts_out is NULL. */
static embtier_status read_some(struct cursor *cursor, size_t capacity, int64_t *keys_out,
                                void *rows_out, struct scanned *texts_out, size_t *count_out)
{
    *count_out = 0;
    embtier_status status =
        cursor->scan ? EMBTIER_OK : embtier_scan_open(cursor->tables[cursor->next], &cursor->scan);
    if (status == EMBTIER_OK && texts_out)
        status = embtier_scan_next_texts(cursor->scan, capacity, keys_out, rows_out,
                                         &texts_out->bytes, &texts_out->offsets, count_out, NULL);
    else if (status == EMBTIER_OK)
        status = embtier_scan_next(cursor->scan, capacity, keys_out, rows_out, count_out, NULL);
    if (status == EMBTIER_OK && *count_out == 0) next_table(cursor);
    return status;
}

/* Appends the texts of count keys. offsets gets count + 1 positions in that buffer. */
static bool add_texts(struct context *context, embtier_table *table, const int64_t *keys,
                      size_t count, struct buffer *texts, int64_t *offsets)
{
    enum { USUAL_BYTES = 64 };
    size_t capacity = 0, needed = (count + 1) * USUAL_BYTES, before = buffer_size(texts);
    while (needed > capacity) {
        char *space = buffer_reserve(texts, capacity = needed);
        if (!space) return context_fail(context, "OOM there is no memory for the reply");
        if (!context_ok(context,
                        embtier_get_texts(table, keys, count, space, capacity, offsets, NULL)))
            return false;
        needed = (size_t)offsets[count];
    }
    texts->end += needed;
    for (size_t i = 0; i <= count; i++) offsets[i] += (int64_t)before;
    return true;
}

/* ---- SCAN ---- */

struct filter {
    struct word pattern;
    int64_t count;
    bool other_type;
};

static bool read_filter(struct context *context, const struct request *request,
                        struct filter *filter)
{
    *filter = (struct filter){.pattern = {"*", 1}, .count = 10};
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
        } else if (value.bytes > MAX_PATTERN_BYTES) {
            return context_fail(context, "ERR a pattern has at most %d bytes", MAX_PATTERN_BYTES);
        } else {
            filter->pattern = value;
        }
    }
    return true;
}

/* Returns whether the filter can pass any key of the table. */
static bool may_match(const struct filter *filter, const char *table)
{
    struct word prefix = glob_prefix(filter->pattern);
    size_t bytes = strlen(table);
    return !filter->other_type &&
           memcmp(prefix.text, table, prefix.bytes < bytes ? prefix.bytes : bytes) == 0 &&
           (prefix.bytes <= bytes || is_key_separator(prefix.text[bytes]));
}

struct listing {
    struct filter filter;
    embtier_table_info table; /* The one that is being listed. */
    struct buffer key, names;
    int64_t count;
};

/* Lists an id under a key that leads back to its table, if that key matches. */
static void list_id(const struct context *context, struct listing *listing, struct word id)
{
    size_t name_bytes = strlen(listing->table.name), bytes = name_bytes + 1 + id.bytes;
    char *text = buffer_reserve(&listing->key, bytes);
    listing->names.failed |= !text;
    if (!text) return;
    memcpy(stpcpy(text, listing->table.name) + 1, id.text, id.bytes);
    text[name_bytes] = ':';
    struct word key = {text, bytes};
    if (key_name_bytes(context, key) != name_bytes) text[name_bytes] = '\t';
    if (!glob_matches(listing->filter.pattern, key)) return;
    resp_bytes(&listing->names, key.text, key.bytes);
    listing->count++;
}

static void list_numbers(const struct context *context, struct listing *listing,
                         const int64_t *keys, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        char digits[24];
        int bytes = listing->table.key_type == EMBTIER_KEY_UINT64
                        ? sprintf(digits, "%" PRIu64, (uint64_t)keys[i])
                        : sprintf(digits, "%" PRId64, keys[i]);
        list_id(context, listing, (struct word){digits, (size_t)bytes});
    }
}

static void list_texts(const struct context *context, struct listing *listing, struct scanned texts,
                       size_t count)
{
    for (const int64_t *at = texts.offsets; count-- > 0; at++)
        list_id(context, listing, (struct word){texts.bytes + at[0], (size_t)(at[1] - at[0])});
}

/* Call when the table being scanned is gone. If another has taken its name, as after a publish, the
 * scan starts over on that one: SCAN may repeat a key, but must not miss one that stayed. */
static void follow_name(const struct context *context, struct cursor *cursor)
{
    const char *name = cursor->names[cursor->next];
    embtier_table **table = &cursor->tables[cursor->next];
    next_table(cursor);
    if (name && embtier_table_open(context->server->store, name, table) == EMBTIER_OK)
        cursor->next--;
}

static bool list_keys(struct context *context, struct cursor *cursor, struct listing *listing,
                      int64_t *keys, size_t wanted)
{
    embtier_table_info *info = &listing->table;
    while (wanted > 0 && cursor->next < cursor->count && buffer_size(&listing->names) < JOB_BYTES) {
        embtier_table *table = cursor->tables[cursor->next];
        if (embtier_get_table_info(table, info, sizeof *info) != EMBTIER_OK) {
            follow_name(context, cursor);
            continue;
        }
        if (!may_match(&listing->filter, info->name)) {
            next_table(cursor);
            continue;
        }
        bool is_text = info->key_type == EMBTIER_KEY_TEXT;
        size_t count = is_text && wanted > TEXTS_AT_ONCE ? TEXTS_AT_ONCE : wanted;
        struct scanned texts = {0};
        embtier_status status =
            read_some(cursor, count, keys, NULL, is_text ? &texts : NULL, &count);
        if (!context_ok(context, status) &&
            embtier_get_table_info(table, info, sizeof *info) == EMBTIER_OK)
            return false; /* A table that was dropped meanwhile is no failure. */
        if (is_text)
            list_texts(context, listing, texts, count);
        else
            list_numbers(context, listing, keys, count);
        wanted -= count;
    }
    return true;
}

bool run_scan(struct context *context, const struct request *request)
{
    struct listing listing = {0};
    if (!read_filter(context, request, &listing.filter)) return false;
    size_t count =
        listing.filter.count < MAX_SCAN_KEYS ? (size_t)listing.filter.count : MAX_SCAN_KEYS;
    int64_t *keys = context_alloc(context, count * sizeof *keys);
    struct cursor *cursor = keys ? cursor_acquire(context, request_word(request, 1), NULL) : NULL;
    if (!cursor) return false;
    bool ok = list_keys(context, cursor, &listing, keys, count);
    if (ok) {
        struct buffer *reply = &request->job->reply;
        cursor_release(context, cursor, reply, 2);
        resp_number(reply, '*', listing.count);
        buffer_move(reply, &listing.names);
    } else {
        cursor_free(cursor);
    }
    buffer_free(&listing.names);
    buffer_free(&listing.key);
    return ok;
}

/* ---- EMB.SCAN and EMB.TEXTS ---- */

static void reply_texts(struct buffer *reply, const struct buffer *texts, const int64_t *offsets,
                        size_t count)
{
    resp_bytes(reply, buffer_front(texts), buffer_size(texts));
    resp_bytes(reply, offsets, (count + 1) * sizeof *offsets);
}

struct page {
    size_t capacity, count;
    int64_t *keys, *offsets; /* offsets is NULL unless the texts are wanted. */
    char *rows;
    struct buffer texts;
};

static bool read_page(struct context *context, struct cursor *cursor, const struct table *table,
                      struct page *page)
{
    if (!page->offsets)
        return context_ok(
            context, read_some(cursor, page->capacity, page->keys, page->rows, NULL, &page->count));
    page->offsets[0] = 0;
    size_t count = 1;
    for (; count > 0 && page->count < page->capacity && buffer_size(&page->texts) < JOB_BYTES;
         page->count += count) {
        int64_t *keys = page->keys + page->count;
        count = page->capacity - page->count;
        struct scanned texts = {0};
        if (!context_ok(context,
                        read_some(cursor, count < TEXTS_AT_ONCE ? count : TEXTS_AT_ONCE, keys,
                                  page->rows + page->count * table->row_bytes, &texts, &count)))
            return false;
        int64_t *offsets = page->offsets + page->count;
        for (size_t i = 1; i <= count; i++) offsets[i] = offsets[0] + texts.offsets[i];
        if (count > 0) buffer_add(&page->texts, texts.bytes, (size_t)texts.offsets[count]);
        if (page->texts.failed)
            return context_fail(context, "OOM there is no memory for the reply");
    }
    return true;
}

bool run_packed_scan(struct context *context, const struct request *request)
{
    int64_t wanted;
    bool with_texts = request->count == 5 && word_is(request_word(request, 4), "texts");
    if (request->count > 4 && !with_texts) return context_fail_syntax(context);
    if (!word_integer(request_word(request, 3), &wanted) || wanted < 1)
        return context_fail_integer(context);
    const struct table *table = context_table(context, request_word(request, 1));
    if (!table) return false;
    size_t key_bytes = (with_texts ? 2 : 1) * sizeof(int64_t) + table->row_bytes;
    size_t capacity = context->server->options.max_request_bytes / key_bytes;
    if (capacity == 0) capacity = 1;
    if ((uint64_t)wanted < capacity) capacity = (size_t)wanted;
    int64_t *keys = context_alloc(context, capacity * key_bytes + sizeof(int64_t));
    struct cursor *cursor =
        keys ? cursor_acquire(context, request_word(request, 2), table->handle) : NULL;
    if (!cursor) return false;
    struct page page = {capacity, .keys = keys, .offsets = with_texts ? keys + capacity : NULL,
                        .rows = (char *)(keys + (with_texts ? 2 * capacity + 1 : capacity))};
    bool ok = read_page(context, cursor, table, &page);
    struct buffer *reply = &request->job->reply;
    if (ok) {
        cursor_release(context, cursor, reply, with_texts ? 5 : 3);
        resp_bytes(reply, keys, page.count * sizeof *keys);
        resp_bytes(reply, page.rows, page.count * table->row_bytes);
        if (with_texts) reply_texts(reply, &page.texts, page.offsets, page.count);
    } else {
        cursor_free(cursor);
    }
    buffer_free(&page.texts);
    return ok;
}

bool run_texts(struct context *context, const struct request *request)
{
    struct packed packed;
    if (!packed_read(context, request, &packed)) return false;
    size_t count = packed.feature.key_count, done = 0;
    int64_t *offsets = context_alloc(context, (count + 1) * sizeof *offsets);
    struct buffer texts = {0};
    bool ok = offsets != NULL;
    for (; ok && done <= count; done += TEXTS_AT_ONCE)
        ok = add_texts(context, packed.feature.table, packed.feature.keys + done,
                       count - done < TEXTS_AT_ONCE ? count - done : TEXTS_AT_ONCE, &texts,
                       offsets + done) &&
             context_may_reply(context, request, buffer_size(&texts));
    if (ok) {
        resp_number(&request->job->reply, '*', 2);
        reply_texts(&request->job->reply, &texts, offsets, count);
    }
    buffer_free(&texts);
    return ok;
}
