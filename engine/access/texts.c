/* Reading and changing the buckets of texts. Both sort their texts by hash, and so by bucket, and
 * work through them in passes of a bounded number of buckets. */
#include "engine/access/texts.h"

#include <stdlib.h>
#include <string.h>

#include "base/text_key.h"
#include "engine/access/access.h"
#include "engine/core/locks.h"

enum { PASS_BUCKETS = 2048, SHOWN_BYTES = 100 };

/* What a call wants for one hash. */
struct request {
    struct text text;
    enum { READ, STORE, REMOVE, REWRITE_BUCKET } action;
    uint32_t position;
};

struct text_bucket {
    uint64_t number;
    uint8_t *pages;
    size_t page_count;  /* Those that it has, up to the first that a repair has removed. */
    size_t pages_named; /* Those that its first page says it has. */
    struct request *requests, *requests_end;
    struct text *texts;
    size_t text_count;
};

struct pass {
    embtier_table *table;
    struct scratch *scratch;
    uint64_t old_count, new_count; /* The table's buckets before and after. */
    struct text_bucket *buckets;
    size_t bucket_count;
};

static struct text hashed(struct text text, uint64_t seed)
{
    text.hash = key_to_hash(key_of_text(text.bytes, text.length), seed);
    return text;
}

static bool is_same_text(const struct text *a, const struct text *b)
{
    return a->length == b->length && memcmp(a->bytes, b->bytes, a->length) == 0;
}

/* Returns the start of a text as a string for a message, with '?' for each control character. */
static const char *shown(const struct text *text, char out[SHOWN_BYTES + 1])
{
    size_t length = min_u64(text->length, SHOWN_BYTES);
    for (size_t i = 0; i < length; i++)
        out[i] = (char)((uint8_t)text->bytes[i] < ' ' ? '?' : text->bytes[i]);
    out[length] = '\0';
    return out;
}

embtier_status text_of_call(const embtier_table *table, const embtier_call_options *options,
                            size_t i, uint64_t seed, struct text *text_out)
{
    const int64_t *offsets = options->text_offsets + i;
    const struct text text = {.bytes = options->texts ? options->texts + offsets[0] : "",
                              .length = (size_t)(offsets[1] - offsets[0])};
    if (text.length > EMBTIER_MAX_TEXT_BYTES)
        return fail(EMBTIER_INVALID,
                    "table '%s': the id '%s...' has %zu bytes, but the most is %d; shorten it",
                    table->definition.name, shown(&text, (char[SHOWN_BYTES + 1]){0}), text.length,
                    EMBTIER_MAX_TEXT_BYTES);
    *text_out = hashed(text, seed);
    return EMBTIER_OK;
}

embtier_status texts_check_same(const embtier_table *table, const struct text *a,
                                const struct text *b)
{
    if (is_same_text(a, b)) return EMBTIER_OK;
    char first[SHOWN_BYTES + 1], second[SHOWN_BYTES + 1];
    return fail(EMBTIER_EXISTS,
                "table '%s': the ids '%s' and '%s' have the same 64-bit hash, and would share a "
                "row, so no row changed; rename one of them",
                table->definition.name, shown(a, first), shown(b, second));
}

/* ---- Reading buckets ---- */

/* Sorts requests by hash. The hashes are spread evenly, so a counting sort on their top bits leaves
 * little to compare. */
static struct request *sorted(struct scratch *scratch, const struct request *requests, size_t count)
{
    uint32_t shift = 63 - log2_of(count);
    size_t parts = (size_t)(UINT64_MAX >> shift) + 1;
    struct request *out = scratch_alloc(scratch, count * sizeof *out);
    size_t *ends = scratch_alloc(scratch, (parts + 1) * sizeof *ends);
    if (!ends) return NULL;
    memset(ends, 0, (parts + 1) * sizeof *ends);
    for (size_t i = 0; i < count; i++) ends[(requests[i].text.hash >> shift) + 1]++;
    for (size_t part = 0; part < parts; part++) ends[part + 1] += ends[part];
    for (size_t i = 0; i < count; i++) out[ends[requests[i].text.hash >> shift]++] = requests[i];
    for (size_t part = 0, begin = 0; part < parts; begin = ends[part++]) {
        size_t i = begin + 1;
        while (i < ends[part] && out[i - 1].text.hash <= out[i].text.hash) i++;
        if (i < ends[part]) qsort(out + begin, ends[part] - begin, sizeof *out, compare_u64);
    }
    return out;
}

static embtier_status look_up_pages(const struct pass *pass, const int64_t *keys, size_t count,
                                    uint8_t **pages_out, uint8_t **found_out)
{
    embtier_table *texts = pass->table->texts;
    *pages_out = scratch_alloc(pass->scratch, count * TEXT_PAGE_BYTES);
    *found_out = scratch_alloc(pass->scratch, count);
    if (scratch_failed(pass->scratch)) return fail_memory();
    const struct feature feature = {.table = texts,
                                    .keys = keys,
                                    .count = count,
                                    .out = *pages_out,
                                    .options = {.found = *found_out,
                                                .row_stride = texts->definition.dim,
                                                .max_norm = __builtin_inf()}};
    embtier_status status = store_lookup(texts->store, &feature, 1, CALL_LOOKUP);
    if (status != EMBTIER_CORRUPT) return status;
    return fail(status,
                "table '%s': the stored texts of some ids are damaged, though their rows may be "
                "sound; put back the file that 'embtier verify' names, or give those texts up with "
                "'embtier repair'",
                texts->definition.name);
}

/* Reads the buckets that have several pages again, whole. */
static embtier_status read_long_buckets(const struct pass *pass, size_t page_count)
{
    struct text_bucket *end = pass->buckets + pass->bucket_count;
    int64_t *keys = scratch_alloc(pass->scratch, page_count * sizeof *keys);
    if (!keys) return fail_memory();
    size_t count = 0;
    for (const struct text_bucket *bucket = pass->buckets; bucket < end; bucket++)
        for (size_t page = 0; bucket->pages_named > 1 && page < bucket->pages_named; page++)
            keys[count++] = text_page_key(bucket->number, page);
    uint8_t *pages, *found;
    embtier_status status = look_up_pages(pass, keys, count, &pages, &found);
    for (struct text_bucket *bucket = pass->buckets; bucket < end && status == EMBTIER_OK;
         bucket++) {
        if (bucket->pages_named <= 1) continue;
        const uint8_t *gap = memchr(found, 0, bucket->pages_named);
        bucket->pages = pages;
        bucket->page_count = gap ? (size_t)(gap - found) : bucket->pages_named;
        pages += bucket->pages_named * TEXT_PAGE_BYTES;
        found += bucket->pages_named;
    }
    return status;
}

static embtier_status read_pages(const struct pass *pass)
{
    int64_t *keys = scratch_alloc(pass->scratch, pass->bucket_count * sizeof *keys);
    if (!keys) return fail_memory();
    for (size_t b = 0; b < pass->bucket_count; b++)
        keys[b] = text_page_key(pass->buckets[b].number, 0);
    uint8_t *pages, *found;
    embtier_status status = look_up_pages(pass, keys, pass->bucket_count, &pages, &found);
    if (status != EMBTIER_OK) return status;
    size_t long_pages = 0;
    for (size_t b = 0; b < pass->bucket_count; b++) {
        struct text_bucket *bucket = &pass->buckets[b];
        bucket->pages = pages + b * TEXT_PAGE_BYTES;
        bucket->page_count = found[b];
        bucket->pages_named =
            found[b] ? min_u64(text_page_count(bucket->pages), pass->table->texts->rows) : 0;
        if (bucket->pages_named > 1) long_pages += bucket->pages_named;
    }
    return long_pages ? read_long_buckets(pass, long_pages) : EMBTIER_OK;
}

/* Starts a pass, and reads the buckets of as many requests as it takes. *next moves past those.
 * Return the pass's scratch even if this fails. */
static embtier_status begin_pass(struct pass *pass, embtier_table *table, struct request **next,
                                 const struct request *end)
{
    uint64_t count = table->texts->step + 1;
    *pass = (struct pass){table, scratch_borrow(&table->store->scratch), count, count, NULL, 0};
    pass->buckets = scratch_alloc(pass->scratch, min_u64((size_t)(end - *next), PASS_BUCKETS) *
                                                     sizeof *pass->buckets);
    if (!pass->buckets) return fail_memory();
    for (struct text_bucket *last = NULL; *next < end; last->requests_end = ++*next) {
        uint64_t number = text_bucket((*next)->text.hash, count);
        if (last && last->number == number) continue;
        if (pass->bucket_count == PASS_BUCKETS) break;
        last = &pass->buckets[pass->bucket_count++];
        *last = (struct text_bucket){.number = number, .requests = *next};
    }
    return read_pages(pass);
}

static struct text_cursor cursor_of(const struct text_bucket *bucket)
{
    return text_cursor_of(bucket->pages, bucket->page_count);
}

/* Points the bucket's requests at their texts, and returns the bytes of those. */
static size_t find_texts(const struct text_bucket *bucket, uint64_t seed)
{
    struct text_cursor cursor = cursor_of(bucket);
    struct request *request = bucket->requests;
    size_t bytes = 0;
    for (struct text text; request < bucket->requests_end && text_cursor_next(&cursor, &text);)
        for (text = hashed(text, seed);
             request < bucket->requests_end && request->text.hash <= text.hash; request++) {
            if (request->text.hash < text.hash) continue;
            request->text = text;
            bytes += text.length;
        }
    return bytes;
}

static embtier_status read_texts(embtier_table *table, const int64_t *keys, size_t count,
                                 struct scratch *scratch, struct text *texts_out)
{
    uint64_t seed = table->texts->hash_seed;
    struct request *next = scratch_alloc(scratch, count * sizeof *next);
    for (uint32_t i = 0; next && i < count; i++)
        next[i] = (struct request){{.hash = key_to_hash(keys[i], seed)}, READ, i};
    if (!next || !(next = sorted(scratch, next, count))) return fail_memory();
    embtier_status status = EMBTIER_OK;
    for (const struct request *end = next + count; next < end && status == EMBTIER_OK;) {
        const struct request *request = next;
        struct pass pass;
        status = begin_pass(&pass, table, &next, end);
        size_t bytes = 1;
        for (size_t b = 0; b < pass.bucket_count && status == EMBTIER_OK; b++)
            bytes += find_texts(&pass.buckets[b], seed);
        char *copy = scratch_alloc(scratch, bytes);
        if (!copy && status == EMBTIER_OK) status = fail_memory();
        for (; request < next && status == EMBTIER_OK; request++) {
            struct text *text = &texts_out[request->position];
            *text = request->text;
            if (text->bytes) text->bytes = memcpy(copy, text->bytes, text->length);
            copy += text->length;
        }
        scratch_return(&table->store->scratch, pass.scratch);
    }
    return status;
}

embtier_status texts_read(embtier_table *table, const int64_t *keys, size_t count,
                          struct scratch *scratch, struct text **texts_out)
{
    struct text *texts = *texts_out = scratch_alloc(scratch, (count + 1) * sizeof *texts);
    if (!texts) return fail_memory();
    memset(texts, 0, count * sizeof *texts);
    embtier_status status = table_lock_moving(table);
    if (status != EMBTIER_OK) return status;
    if (table->texts && count) status = read_texts(table, keys, count, scratch, texts);
    table_unlock_moving(table);
    return status;
}

static embtier_status read_scanned(embtier_table *table, const int64_t *keys, size_t count,
                                   struct scratch *scratch, struct text *texts_out,
                                   uint8_t *kept_out, uint64_t *damaged)
{
    int64_t *unnamed = scratch_alloc(scratch, count * sizeof *unnamed);
    uint8_t *found = scratch_alloc(scratch, count);
    embtier_status status =
        found ? read_texts(table, keys, count, scratch, texts_out) : fail_memory();
    size_t unnamed_count = 0;
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++)
        if (!texts_out[i].bytes) unnamed[unnamed_count++] = keys[i];
    if (unnamed_count) status = table_contains(table, unnamed, unnamed_count, found);
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++)
        kept_out[i] = texts_out[i].bytes ? 1 : *found++;
    if (!damaged || (status != EMBTIER_CORRUPT && status != EMBTIER_IO)) return status;
    if (count == 1) {
        *kept_out = 0;
        ++*damaged;
        return EMBTIER_OK;
    }
    /* A read does not say which page failed, so halving the keys finds those that need it. */
    size_t half = count / 2;
    status = read_scanned(table, keys, half, scratch, texts_out, kept_out, damaged);
    if (status != EMBTIER_OK) return status;
    return read_scanned(table, keys + half, count - half, scratch, texts_out + half,
                        kept_out + half, damaged);
}

embtier_status texts_read_scanned(embtier_table *table, const int64_t *keys, size_t count,
                                  struct scratch *scratch, struct text **texts_out,
                                  uint8_t *kept_out, uint64_t *damaged)
{
    *texts_out = scratch_alloc(scratch, count * sizeof **texts_out);
    embtier_status status = *texts_out ? table_lock_moving(table) : fail_memory();
    if (status != EMBTIER_OK) return status;
    status = read_scanned(table, keys, count, scratch, *texts_out, kept_out, damaged);
    table_unlock_moving(table);
    return status;
}

size_t texts_lay_out(const struct text *texts, const int64_t *keys, size_t count, char *bytes_out,
                     size_t capacity, int64_t *offsets_out)
{
    size_t bytes = 0, unnamed = 0;
    *offsets_out = 0;
    for (size_t i = 0; i < count; i++) {
        char stand_in[sizeof *keys];
        struct text text = texts[i];
        if (!text.bytes) {
            text_of_key(keys[i], stand_in);
            text = (struct text){.bytes = stand_in, .length = sizeof stand_in};
            unnamed++;
        }
        if (text.length && bytes + text.length <= capacity)
            memcpy(bytes_out + bytes, text.bytes, text.length);
        offsets_out[i + 1] = (int64_t)(bytes += text.length);
    }
    return unnamed;
}

/* ---- Changing buckets ---- */

/* Returns whether the bucket has all that its requests ask for, as it does in most steps. It needs
 * no hashes, since the requests are in the order of the bucket's texts. */
static bool is_up_to_date(const struct text_bucket *bucket)
{
    struct text_cursor cursor = cursor_of(bucket);
    const struct request *request = bucket->requests;
    for (struct text text; request < bucket->requests_end && text_cursor_next(&cursor, &text);)
        while (request < bucket->requests_end && request->action == STORE &&
               is_same_text(&request->text, &text))
            request++;
    return request == bucket->requests_end;
}

/* Another text gives way only if its key has no row (X1). */
static embtier_status check_replaces(embtier_table *table, const struct text *stored,
                                     const struct text *text)
{
    if (is_same_text(stored, text)) return EMBTIER_OK;
    uint8_t found = 0;
    embtier_status status =
        table_contains(table, &(int64_t){key_of_text(text->bytes, text->length)}, 1, &found);
    return status == EMBTIER_OK && found ? texts_check_same(table, stored, text) : status;
}

/* Sets the bucket's texts to its stored ones, changed as its requests say. */
static embtier_status merge_requests(const struct pass *pass, struct text_bucket *bucket)
{
    size_t capacity = (size_t)(bucket->requests_end - bucket->requests);
    struct text stored;
    for (struct text_cursor all = cursor_of(bucket); text_cursor_next(&all, &stored);) capacity++;
    struct text *texts = bucket->texts = scratch_alloc(pass->scratch, capacity * sizeof *texts);
    if (!texts) return fail_memory();
    struct text_cursor cursor = cursor_of(bucket);
    const struct request *request = bucket->requests;
    embtier_status status = EMBTIER_OK;
    size_t count = 0;
    for (bool more = true; more && status == EMBTIER_OK;) {
        more = text_cursor_next(&cursor, &stored);
        if (more) stored = hashed(stored, pass->table->texts->hash_seed);
        bool stays = more;
        for (; request < bucket->requests_end && (!more || request->text.hash <= stored.hash) &&
               status == EMBTIER_OK;
             request++) {
            const struct text *text = &request->text;
            if (request->action == REWRITE_BUCKET) continue;
            if (stays && text->hash == stored.hash) {
                if (request->action == STORE) status = check_replaces(pass->table, &stored, text);
                stays = false;
            }
            if (request->action == STORE && (count == 0 || texts[count - 1].hash != text->hash))
                texts[count++] = *text;
        }
        if (stays) texts[count++] = stored;
    }
    bucket->text_count = count;
    return status;
}

static embtier_status drop_unused(const struct pass *pass)
{
    struct text_bucket *end = pass->buckets + pass->bucket_count;
    size_t count = 0;
    for (const struct text_bucket *bucket = pass->buckets; bucket < end; bucket++)
        count += bucket->text_count;
    int64_t *keys = scratch_alloc(pass->scratch, (count + 1) * sizeof *keys), *key = keys;
    uint8_t *found = scratch_alloc(pass->scratch, count + 1);
    if (!found) return fail_memory();
    for (const struct text_bucket *bucket = pass->buckets; bucket < end; bucket++)
        for (size_t i = 0; i < bucket->text_count; i++)
            *key++ = hash_to_key(bucket->texts[i].hash, pass->table->texts->hash_seed);
    embtier_status status = table_contains(pass->table, keys, count, found);
    for (struct text_bucket *bucket = pass->buckets; bucket < end && status == EMBTIER_OK;
         bucket++) {
        size_t kept = 0;
        for (size_t i = 0; i < bucket->text_count; i++)
            if (*found++) bucket->texts[kept++] = bucket->texts[i];
        bucket->text_count = kept;
    }
    return status;
}

/* Lays out a bucket, and those that are split from it, unless it is unchanged. Its own first page
 * is written even if it is now empty, so that one upsert makes the whole change. */
static embtier_status lay_out(const struct pass *pass, struct text_bucket *bucket,
                              struct text_writer *writer)
{
    size_t first = writer->page_count, own_pages = 1;
    embtier_status status = text_writer_begin(writer, bucket->number);
    for (size_t i = 0; i < bucket->text_count && status == EMBTIER_OK; i++) {
        uint64_t number = text_bucket(bucket->texts[i].hash, pass->new_count);
        if (number != writer->bucket) status = text_writer_begin(writer, number);
        if (status == EMBTIER_OK) status = text_writer_add(writer, &bucket->texts[i]);
        if (number == bucket->number) own_pages = writer->page_count - first;
    }
    if (status != EMBTIER_OK) return status;
    if ((bucket->page_count == 0 && bucket->text_count == 0) ||
        (writer->page_count - first == bucket->page_count && own_pages == bucket->page_count &&
         memcmp(writer->pages + first * TEXT_PAGE_BYTES, bucket->pages,
                own_pages * TEXT_PAGE_BYTES) == 0))
        writer->page_count = first;
    bucket->page_count = bucket->text_count ? own_pages : 0;
    return EMBTIER_OK;
}

/* Removes the pages that the buckets no longer need. A page that stays by a failure is not read. */
static void remove_spare_pages(const struct pass *pass)
{
    const struct text_bucket *end = pass->buckets + pass->bucket_count;
    size_t count = 0;
    for (const struct text_bucket *bucket = pass->buckets; bucket < end; bucket++)
        count += bucket->pages_named;
    int64_t *keys = scratch_alloc(pass->scratch, (count + 1) * sizeof *keys);
    count = 0;
    for (const struct text_bucket *bucket = pass->buckets; keys && bucket < end; bucket++)
        for (size_t page = bucket->page_count; bucket->texts && page < bucket->pages_named; page++)
            keys[count++] = text_page_key(bucket->number, page);
    if (count) table_remove(pass->table->texts, keys, count, &(size_t){0});
}

static embtier_status change_buckets(const struct pass *pass, bool drops_unused)
{
    struct text_bucket *end = pass->buckets + pass->bucket_count;
    struct text_writer writer = {0};
    embtier_status status = EMBTIER_OK;
    for (struct text_bucket *bucket = pass->buckets; bucket < end && status == EMBTIER_OK; bucket++)
        if (!is_up_to_date(bucket)) status = merge_requests(pass, bucket);
    if (status == EMBTIER_OK && drops_unused) status = drop_unused(pass);
    for (struct text_bucket *bucket = pass->buckets; bucket < end && status == EMBTIER_OK; bucket++)
        if (bucket->texts) status = lay_out(pass, bucket, &writer);
    if (status == EMBTIER_OK)
        status = table_upsert(pass->table->texts, writer.keys, writer.page_count, writer.pages,
                              &(embtier_call_options){.stored_rows = true});
    text_writer_free(&writer);
    if (status != EMBTIER_OK) return status;
    if (pass->new_count != pass->old_count) table_set_step(pass->table->texts, pass->new_count - 1);
    remove_spare_pages(pass);
    return EMBTIER_OK;
}

/* Rewrites the present buckets that hold the hashes of buckets first to end - 1, at most
 * PASS_BUCKETS. If those do not exist yet, it makes them by splitting. Otherwise it drops the texts
 * that have no row. */
static embtier_status rewrite_buckets(embtier_table *table, uint64_t first, uint64_t end)
{
    struct scratch *scratch = scratch_borrow(&table->store->scratch);
    struct request *next = scratch_alloc(scratch, (end - first) * sizeof *next);
    for (uint64_t b = first; next && b < end; b++)
        next[b - first] = (struct request){{.hash = text_bucket_first_hash(b)}, REWRITE_BUCKET, 0};
    if (next) next = sorted(scratch, next, end - first);
    struct pass pass = {0};
    embtier_status status =
        next ? begin_pass(&pass, table, &next, next + (end - first)) : fail_memory();
    pass.new_count = max_u64(pass.old_count, end);
    if (status == EMBTIER_OK) status = change_buckets(&pass, end <= pass.old_count);
    scratch_return(&table->store->scratch, pass.scratch);
    scratch_return(&table->store->scratch, scratch);
    return status;
}

/* Splits buckets until there are that many. */
static embtier_status grow_to(embtier_table *table, uint64_t wanted)
{
    embtier_status status = EMBTIER_OK;
    for (uint64_t count; status == EMBTIER_OK && (count = table->texts->step + 1) < wanted;)
        status = rewrite_buckets(table, count, min_u64(wanted, count + PASS_BUCKETS));
    return status;
}

/* Carries out requests to store or to remove texts. Two of one hash must not differ. */
static embtier_status change_texts(embtier_table *table, struct scratch *scratch,
                                   const struct request *requests, size_t count)
{
    if (count == 0) return EMBTIER_OK;
    struct request *next = sorted(scratch, requests, count);
    if (!next) return fail_memory();
    const struct request *end = next + count;
    embtier_status status = EMBTIER_OK;
    uint64_t bytes = 0;
    for (const struct request *r = next; r < end && r->action == STORE && status == EMBTIER_OK; r++)
        if (r > next && r[-1].text.hash == r->text.hash)
            status = texts_check_same(table, &r[-1].text, &r->text);
        else
            bytes += r->text.length + 1;
    /* A call that is large beside the table would otherwise make long buckets, and split them. */
    if (status == EMBTIER_OK) status = grow_to(table, bytes / TEXT_PAGE_BYTES);
    while (next < end && status == EMBTIER_OK) {
        struct pass pass;
        status = begin_pass(&pass, table, &next, end);
        if (status == EMBTIER_OK) status = change_buckets(&pass, false);
        scratch_return(&table->store->scratch, pass.scratch);
    }
    /* Keep the buckets that need a second page to about one in seven. */
    return status == EMBTIER_OK ? grow_to(table, table->texts->rows / 8 * 7) : status;
}

embtier_status texts_store_features(const struct feature *features, size_t count)
{
    embtier_table *table = features->table;
    size_t total = 0;
    for (size_t f = 0; table->texts && f < count; f++) total += features[f].options.text_count;
    if (total == 0) return EMBTIER_OK;
    struct scratch *scratch = scratch_borrow(&table->store->scratch);
    struct request *requests = scratch_alloc(scratch, total * sizeof *requests), *next = requests;
    embtier_status status = requests ? EMBTIER_OK : fail_memory();
    for (const struct feature *feature = features; feature < features + count; feature++)
        for (size_t i = 0; i < feature->options.text_count && status == EMBTIER_OK; i++, next++) {
            *next = (struct request){.action = STORE};
            status =
                text_of_call(table, &feature->options, i, table->texts->hash_seed, &next->text);
        }
    if (status == EMBTIER_OK) status = change_texts(table, scratch, requests, total);
    scratch_return(&table->store->scratch, scratch);
    return status;
}

embtier_status texts_store(embtier_table *table, const struct text *texts, size_t count)
{
    if (!table->texts || count == 0) return EMBTIER_OK;
    struct scratch *scratch = scratch_borrow(&table->store->scratch);
    struct request *requests = scratch_alloc(scratch, count * sizeof *requests);
    size_t named = 0;
    for (size_t i = 0; requests && i < count; i++)
        if (texts[i].bytes)
            requests[named++] =
                (struct request){hashed(texts[i], table->texts->hash_seed), STORE, 0};
    embtier_status status =
        requests ? change_texts(table, scratch, requests, named) : fail_memory();
    scratch_return(&table->store->scratch, scratch);
    return status;
}

void texts_remove(embtier_table *table, const int64_t *keys, size_t count)
{
    if (!table->texts || count == 0) return;
    struct scratch *scratch = scratch_borrow(&table->store->scratch);
    struct request *requests = scratch_alloc(scratch, count * sizeof *requests);
    for (size_t i = 0; requests && i < count; i++)
        requests[i] = (struct request){{.hash = table_hash(table->texts, keys[i])}, REMOVE, 0};
    if (requests) change_texts(table, scratch, requests, count);
    scratch_return(&table->store->scratch, scratch);
}

void texts_remove_unused(embtier_table *table)
{
    uint64_t count = table->texts ? table->texts->step + 1 : 0;
    for (uint64_t first = 0; first < count; first += PASS_BUCKETS)
        if (rewrite_buckets(table, first, min_u64(count, first + PASS_BUCKETS)) != EMBTIER_OK)
            return;
}
