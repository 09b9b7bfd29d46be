/* The commands that read rows. */
#include "tools/server/commands.h"

#include <string.h>

static bool is_present(const struct key *key)
{
    return key->table && key->table->found[key->position];
}

/* ---- Lookups: consecutive requests share one engine call ---- */

/* Writes the reply to a GET or MGET. Returns the key after this request's last. */
static const struct key *reply_rows(const struct request *request, const struct key *key)
{
    struct buffer *reply = &request->job->reply;
    const struct key *end = key + keys_of(request);
    size_t bytes = 0;
    for (const struct key *each = key; each < end; each++)
        bytes += 16 + (each->table ? each->table->row_bytes : 0);
    buffer_reserve(reply, bytes + 16);
    if (!(request->command->traits & ONE_KEY)) resp_number(reply, '*', end - key);

    char head[16] = ""; /* The bulk string header, which a table's rows share. */
    size_t head_bytes = 0;
    for (const struct table *last = NULL; key < end && !reply->failed; key++) {
        const struct table *table = key->table;
        if (!is_present(key)) {
            resp_nil(reply, request->job->protocol);
            continue;
        }
        size_t row_bytes = table->row_bytes;
        if (table != last) head_bytes = (size_t)snprintf(head, sizeof head, "$%zu\r\n", row_bytes);
        last = table;
        char *at = reply->data + reply->end;
        memcpy(at, head, sizeof head);
        at = mempcpy(at + head_bytes, table->rows + key->position * row_bytes, row_bytes);
        at = mempcpy(at, "\r\n", 2);
        reply->end = (size_t)(at - reply->data);
    }
    return end;
}

/* Returns whether the engine may write rows directly into the reply, aligned to a cache line and
 * after space for their header. Only a job with one request allows that, because a reply may be
 * reallocated as it grows. */
static bool is_in_place(const struct request *request)
{
    return request->job->count == 1 && !request->job->transaction;
}

static bool alloc_packed_rows(struct context *context, const struct request *request,
                              struct packed *packed)
{
    enum { LEAD_BYTES = 32, LINE_BYTES = 64 };
    size_t bytes = packed->rows_bytes;
    if (!is_in_place(request))
        return (packed->feature.rows_out = context_alloc(context, bytes)) != NULL;
    char *space = buffer_reserve(&request->job->reply, LEAD_BYTES + LINE_BYTES + bytes);
    if (!space) return context_fail(context, "OOM there is no memory for the reply");
    packed->feature.rows_out = space + LEAD_BYTES + -(uintptr_t)(space + LEAD_BYTES) % LINE_BYTES;
    return true;
}

static void reply_packed(const struct request *request, const struct packed *packed)
{
    struct buffer *reply = &request->job->reply;
    const char *rows = packed->feature.rows_out;
    if (packed->options.found) resp_number(reply, '*', 2);
    resp_number(reply, '$', (int64_t)packed->rows_bytes);
    if (is_in_place(request)) {
        size_t lead_bytes = buffer_size(reply), at = (size_t)(rows - reply->data);
        memmove(reply->data + at - lead_bytes, buffer_front(reply), lead_bytes);
        reply->start = at - lead_bytes;
        reply->end = at + packed->rows_bytes;
    } else {
        buffer_add(reply, rows, packed->rows_bytes);
    }
    buffer_add(reply, "\r\n", 2);
    if (packed->options.found) resp_bytes(reply, packed->options.found, packed->feature.key_count);
}

/* Makes one engine call. parts has an entry for each packed request, and then one for each table's
 * share of the other requests' keys. */
static bool call_engine(struct context *context, const struct packed *parts, size_t count)
{
    embtier_feature *features = context_alloc(context, count * sizeof *features);
    if (!features) return false;
    for (size_t i = 0; i < count; i++) features[i] = parts[i].feature;
    embtier_store *store = context->server->store;
    bool done = true;
    if (!context_ok(context, context->may_wait
                                 ? embtier_lookup_many(store, features, count)
                                 : embtier_try_lookup_many(store, features, count, &done)))
        return false;
    context->server->counters.batches += done;
    context->would_wait = !done;
    return done;
}

static bool look_up(struct context *context, const struct request *requests, size_t count,
                    const struct key *keys, const struct packed *parts, size_t part_count)
{
    bool changed;
    return call_engine(context, parts, part_count) &&
           keys_try_hashes(context, requests, count, keys, &changed) &&
           (!changed || call_engine(context, parts, part_count));
}

static void make_table_feature(struct table *table, struct packed *part)
{
    embtier_call_options_init(&part->options, sizeof part->options);
    part->options.missing = EMBTIER_MISSING_ZEROS;
    part->options.found = table->found;
    part->feature =
        (embtier_feature){sizeof part->feature, table->handle,           table->keys,
                          table->key_count,     .rows_out = table->rows, .options = &part->options};
}

/* ---- Large MGETs of one table: the engine writes each row at its place in the reply ---- */

/* What comes before a row in a reply, and the distance from one row to the next. */
struct row_frame {
    char head[16];
    size_t head_bytes, stride_bytes, value_bytes;
};

static struct row_frame frame_of(const struct table *table)
{
    struct row_frame frame = {.value_bytes = table->row_bytes / table->info.dim};
    frame.head_bytes =
        (size_t)snprintf(frame.head, sizeof frame.head, "$%zu\r\n", table->row_bytes);
    frame.stride_bytes = frame.head_bytes + table->row_bytes + 2;
    return frame;
}

/* Each request then takes a feature of its own, which only many keys repay. The engine's stride is
 * in values, so the framing must be a whole number of them, as it is for 25 to 249 floats. */
static bool may_look_up_in_place(const struct context *context, const struct request *requests,
                                 size_t count)
{
    enum { MIN_KEYS = 32 };
    if (context->table_count != 1) return false;
    size_t key_count = 0;
    for (const struct request *request = requests; request < requests + count; request++) {
        if (keys_of(request) < MIN_KEYS || !is_in_place(request)) return false;
        key_count += keys_of(request);
    }
    struct row_frame frame = frame_of(context->tables);
    return key_count == context->tables->key_count && frame.stride_bytes % frame.value_bytes == 0;
}

/* Frames the rows where they lie. A nil is shorter than a row, so those after one move down. */
static void reply_in_place(const struct request *request, const struct packed *part,
                           const struct row_frame *frame)
{
    struct buffer *reply = &request->job->reply;
    const char *row = part->feature.rows_out;
    size_t count = part->feature.key_count, row_bytes = frame->stride_bytes - frame->head_bytes - 2;
    char first[24];
    size_t first_bytes = (size_t)sprintf(first, "*%zu\r\n", count);
    reply->start = (size_t)(row - reply->data) - frame->head_bytes - first_bytes;
    char *at = mempcpy(reply->data + reply->start, first, first_bytes);
    for (size_t i = 0; i < count; i++, row += frame->stride_bytes) {
        if (!part->options.found[i]) {
            const char *nil = request->job->protocol == 3 ? "_\r\n" : "$-1\r\n";
            at = mempcpy(at, nil, strlen(nil));
            continue;
        }
        for (size_t byte = 0; byte < frame->head_bytes; byte++) *at++ = frame->head[byte];
        if (at != row) memmove(at, row, row_bytes);
        at = mempcpy(at + row_bytes, "\r\n", 2);
    }
    reply->end = (size_t)(at - reply->data);
}

static bool look_up_in_place(struct context *context, const struct request *requests, size_t count,
                             const struct key *keys, struct packed *parts)
{
    struct table share = *context->tables;
    const struct row_frame frame = frame_of(&share);
    if (!context_may_reply(context, requests, share.key_count * share.row_bytes)) return false;
    for (size_t r = 0; r < count; r++) {
        share.key_count = keys_of(&requests[r]);
        make_table_feature(&share, &parts[r]);
        parts[r].options.row_stride = frame.stride_bytes / frame.value_bytes;
        parts[r].rows_bytes = share.key_count * frame.stride_bytes;
        if (!alloc_packed_rows(context, &requests[r], &parts[r])) return false;
        share.keys += share.key_count;
        share.found += share.key_count;
    }
    if (!look_up(context, requests, count, keys, parts, count)) return false;
    for (size_t r = 0; r < count; r++) reply_in_place(&requests[r], &parts[r], &frame);
    return true;
}

bool run_lookups(struct context *context, const struct request *requests, size_t count)
{
    const struct key *key = keys_gather(context, requests, count);
    if (key && may_look_up_in_place(context, requests, count)) {
        struct packed *parts = context_alloc(context, count * sizeof *parts);
        return parts && look_up_in_place(context, requests, count, key, parts);
    }
    size_t table_count = context->table_count, part_count = 0, bytes = 0;
    for (size_t r = 0; r < count; r++) part_count += (requests[r].command->traits & PACKED) != 0;
    struct packed *parts = context_alloc(context, (part_count + table_count) * sizeof *parts);
    if (!key || !parts) return false;

    struct packed *part = parts;
    for (size_t r = 0; r < count; r++) {
        if (!(requests[r].command->traits & PACKED)) continue;
        if (!packed_read(context, &requests[r], part)) return false;
        bytes += part->rows_bytes;
        if (!context_may_reply(context, requests, bytes) ||
            !alloc_packed_rows(context, &requests[r], part++))
            return false;
    }
    for (size_t t = 0; t < table_count; t++)
        bytes += context->tables[t].key_count * context->tables[t].row_bytes;
    if (!context_may_reply(context, requests, bytes) || !keys_alloc_rows(context)) return false;
    for (size_t t = 0; t < table_count; t++) make_table_feature(&context->tables[t], part++);
    if (!look_up(context, requests, count, key, parts, part_count + table_count)) return false;

    for (const struct request *request = requests; request < requests + count; request++) {
        if (request->command->traits & PACKED)
            reply_packed(request, parts++);
        else
            key = reply_rows(request, key);
    }
    return true;
}

/* ---- Other reads ---- */

static bool fill_found(struct context *context)
{
    for (struct table *table = context->tables; table < context->tables + context->table_count;
         table++)
        if (!context_ok(context, embtier_contains(table->handle, table->keys, table->key_count,
                                                  table->found, NULL)))
            return false;
    return true;
}

/* Finds which of the requests' keys have rows. Returns the keys in request order, or NULL. */
static const struct key *find_keys(struct context *context, const struct request *requests,
                                   size_t count)
{
    const struct key *keys = keys_gather(context, requests, count);
    bool changed;
    bool ok = keys && fill_found(context) &&
              keys_try_hashes(context, requests, count, keys, &changed) &&
              (!changed || fill_found(context));
    return ok ? keys : NULL;
}

bool run_exists(struct context *context, const struct request *requests, size_t count)
{
    const struct key *key = find_keys(context, requests, count);
    if (!key) return false;
    for (const struct request *request = requests; request < requests + count; request++) {
        uint64_t present = 0;
        for (const struct key *end = key + keys_of(request); key < end; key++)
            present += is_present(key);
        request->job->many_calls |= context->table_count > 1;
        reply_count(request, present);
    }
    return true;
}

bool run_types(struct context *context, const struct request *requests, size_t count)
{
    const struct key *keys = find_keys(context, requests, count);
    for (size_t r = 0; keys && r < count; r++)
        resp_status(&requests[r].job->reply, is_present(&keys[r]) ? "string" : "none");
    return keys != NULL;
}

bool run_strlens(struct context *context, const struct request *requests, size_t count)
{
    const struct key *keys = find_keys(context, requests, count);
    for (size_t r = 0; keys && r < count; r++)
        reply_count(&requests[r], is_present(&keys[r]) ? keys[r].table->row_bytes : 0);
    return keys != NULL;
}

bool run_ttls(struct context *context, const struct request *requests, size_t count)
{
    enum { NEVER_EXPIRES = -1, ABSENT = -2 };
    const struct key *keys = find_keys(context, requests, count);
    for (size_t r = 0; keys && r < count; r++)
        resp_number(&requests[r].job->reply, ':', is_present(&keys[r]) ? NEVER_EXPIRES : ABSENT);
    return keys != NULL;
}

static bool run_memory_usage(struct context *context, const struct request *request)
{
    int64_t samples;
    if (request->count != 3 &&
        (request->count != 5 || !word_is(request_word(request, 3), "samples")))
        return context_fail_syntax(context);
    if (request->count == 5 && !word_integer(request_word(request, 4), &samples))
        return context_fail_integer(context);
    /* Without its first word, the request has its key where a STRLEN has. */
    const struct request shifted = {request->text, request->spans + 1, 2,
                                    command_named((struct word){"strlen", 6}), request->job};
    const struct key *key = find_keys(context, &shifted, 1);
    if (!key) return false;
    if (is_present(key)) return reply_count(request, key->table->row_bytes);
    resp_nil(&request->job->reply, request->job->protocol);
    return true;
}

bool run_memory(struct context *context, const struct request *request)
{
    static const struct subcommand all[] = {{"memory|usage", -3, run_memory_usage}, {0}};
    return subcommand_of(context, request, all) && all->run(context, request);
}

bool run_contains(struct context *context, const struct request *request)
{
    struct packed packed;
    if (!packed_read(context, request, &packed)) return false;
    size_t count = packed.feature.key_count;
    uint8_t *found = context_alloc(context, count);
    if (!found || !context_ok(context, embtier_contains(packed.feature.table, packed.feature.keys,
                                                        count, found, NULL)))
        return false;
    resp_bytes(&request->job->reply, found, count);
    return true;
}

bool run_prefetch(struct context *context, const struct request *request)
{
    struct packed packed;
    return packed_read(context, request, &packed) &&
           context_ok(context, embtier_prefetch_many(context->server->store, &packed.feature, 1)) &&
           reply_ok(request);
}

bool run_weight_gradients(struct context *context, const struct request *request)
{
    struct packed packed;
    if (!packed_read(context, request, &packed)) return false;
    const embtier_feature *bags = &packed.feature;
    size_t count = bags->key_count;
    float *out = context_alloc(context, count * sizeof *out);
    if (!out || !context_ok(context, embtier_weight_gradients(bags->table, bags->keys, count,
                                                              bags->offsets, bags->bag_count,
                                                              bags->gradients, out, bags->options)))
        return false;
    resp_bytes(&request->job->reply, out, count * sizeof *out);
    return true;
}
