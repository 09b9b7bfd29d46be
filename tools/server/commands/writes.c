/* The commands that change rows. They run one at a time on the write worker, with write_lock and
 * change_lock held. */
#include "tools/server/commands.h"

#include <string.h>

/* Marks the store as needing a commit if the write changed it. Returns true. */
static bool note_change(struct context *context, bool changed)
{
    context->server->unsaved |= changed;
    return true;
}

/* A removal may also clear the counts of keys that await admission, which the engine does not
 * report, so it then counts as a change. */
static bool note_removal(struct context *context, const struct table *table, uint64_t removed)
{
    return note_change(context, removed > 0 || table->info.waiting_keys > 0);
}

static embtier_call_options options_with_texts(const struct table *table)
{
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.texts = table->texts;
    options.text_offsets = table->text_offsets;
    options.text_count = table->texts ? table->key_count : 0;
    return options;
}

/* Returns a feature for each of the context's tables, or NULL. One engine call then writes to all
 * of them, so that a failure leaves none changed. */
static embtier_feature *gathered_features(struct context *context)
{
    size_t count = context->table_count;
    embtier_feature *features = context_alloc(context, count * sizeof *features);
    embtier_call_options *options = context_alloc(context, count * sizeof *options);
    if (!features || !options) return NULL;
    for (size_t t = 0; t < count; t++) {
        const struct table *table = &context->tables[t];
        options[t] = options_with_texts(table);
        features[t] = (embtier_feature){sizeof *features, table->handle, table->keys,
                                        table->key_count, .options = &options[t]};
    }
    return features;
}

/* ---- SET, SETNX and MSET ---- */

static struct word value_of(const struct request *request, size_t index)
{
    return request_word(request, 2 + 2 * index);
}

/* Copies the ids of the requests' keys into the context's text tables. */
static bool gather_texts(struct context *context, const struct request *requests, size_t count,
                         const struct key *first)
{
    bool has_texts = false;
    struct table *end = context->tables + context->table_count;
    for (struct table *table = context->tables; table < end; table++) {
        if (table->info.key_type != EMBTIER_KEY_TEXT) continue;
        has_texts = true;
        table->text_offsets = context_alloc(context, (table->key_count + 1) * sizeof(int64_t));
        if (!table->text_offsets) return false;
        table->text_offsets[0] = 0;
    }
    /* The first pass measures the ids, and the second copies them. */
    for (int pass = 0; has_texts && pass < 2; pass++) {
        const struct key *key = first;
        for (const struct request *request = requests; request < requests + count; request++) {
            for (size_t i = 0; i < keys_of(request); i++, key++) {
                struct table *table = key->table;
                if (!table->text_offsets) continue;
                struct word id = key_id(table, request_word(request, 1 + 2 * i));
                int64_t *offset = table->text_offsets + key->position;
                offset[1] = offset[0] + (int64_t)id.bytes;
                if (pass == 0) continue;
                if (!table->texts)
                    table->texts =
                        context_alloc(context, (size_t)table->text_offsets[table->key_count]);
                if (!table->texts) return false;
                memcpy(table->texts + *offset, id.text, id.bytes);
            }
        }
    }
    return true;
}

/* Copies the requests' keys, ids and rows into the context's tables. Returns the keys, or NULL on
 * an error. */
static const struct key *gather_rows(struct context *context, const struct request *requests,
                                     size_t count)
{
    const struct key *first = keys_gather_to_write(context, requests, count), *key = first;
    if (!first) return NULL;
    for (const struct request *request = requests; request < requests + count; request++) {
        for (size_t i = 0; i < keys_of(request); i++, key++) {
            const struct table *table = key->table;
            if (!table) return NULL;
            if (value_of(request, i).bytes == table->row_bytes) continue;
            context_fail(context,
                         "ERR the value has %zu bytes, but a row of table '%s' has %zu: %u "
                         "little-endian values of %zu bytes",
                         value_of(request, i).bytes, table->info.name, table->row_bytes,
                         table->info.dim, table->row_bytes / table->info.dim);
            return NULL;
        }
    }
    if (!keys_alloc_rows(context) || !gather_texts(context, requests, count, first)) return NULL;
    key = first;
    for (const struct request *request = requests; request < requests + count; request++)
        for (size_t i = 0; i < keys_of(request); i++, key++)
            memcpy(key->table->rows + key->position * key->table->row_bytes,
                   value_of(request, i).text, key->table->row_bytes);
    return first;
}

static bool upsert_gathered(struct context *context)
{
    const embtier_feature *features = gathered_features(context);
    const void **rows = context_alloc(context, context->table_count * sizeof *rows);
    if (!features || !rows) return false;
    for (size_t t = 0; t < context->table_count; t++) rows[t] = context->tables[t].rows;
    return context_ok(context, embtier_upsert_many(context->server->store, features,
                                                   context->table_count, rows)) &&
           note_change(context, true);
}

bool run_set_if(struct context *context, const struct request *request)
{
    bool setnx = request->count == 3, if_absent = setnx, if_present = false;
    for (size_t i = 3; i < request->count; i++) {
        struct word option = request_word(request, i);
        if (word_is(option, "nx") && !if_present)
            if_absent = true;
        else if (word_is(option, "xx") && !if_absent)
            if_present = true;
        else if (word_is(option, "ex") || word_is(option, "px") || word_is(option, "exat") ||
                 word_is(option, "pxat") || word_is(option, "keepttl") || word_is(option, "get"))
            return context_fail(context, "ERR SET takes NX or XX here, not %.*s",
                                WORD_SHOWN(option));
        else
            return context_fail_syntax(context);
    }
    const struct table *table = context->tables;
    if (!gather_rows(context, request, 1)) return false;
    size_t wanted = 0;
    if (if_absent) {
        /* An insert also reports an id whose hash belongs to another. */
        embtier_call_options options = options_with_texts(table);
        if (!context_ok(context, embtier_insert(table->handle, table->keys, 1, table->rows, &wanted,
                                                &options)))
            return false;
        note_change(context, wanted > 0);
    } else {
        if (!context_ok(context,
                        embtier_contains(table->handle, table->keys, 1, table->found, NULL)))
            return false;
        wanted = *table->found;
        if (wanted && !upsert_gathered(context)) return false;
    }
    if (setnx) return reply_count(request, wanted);
    if (wanted) return reply_ok(request);
    resp_nil(&request->job->reply, request->job->protocol);
    return true;
}

bool run_sets(struct context *context, const struct request *requests, size_t count)
{
    for (const struct request *request = requests; request < requests + count; request++) {
        unsigned traits = request->command->traits;
        if (traits & PAIRS && request->count % 2 == 0) return context_fail_arity(context, "mset");
        if (traits & ONE_KEY && request->count > 3)
            return count == 1 && run_set_if(context, request);
    }
    if (!gather_rows(context, requests, count) || !upsert_gathered(context)) return false;
    for (size_t r = 0; r < count; r++) reply_ok(&requests[r]);
    return true;
}

/* ---- Other writes ---- */

bool run_del(struct context *context, const struct request *request)
{
    size_t removed = 0;
    const embtier_feature *features =
        keys_gather_to_write(context, request, 1) ? gathered_features(context) : NULL;
    if (!features || !context_ok(context, embtier_remove_many(context->server->store, features,
                                                              context->table_count, &removed)))
        return false;
    for (size_t t = 0; t < context->table_count; t++)
        note_removal(context, &context->tables[t], removed);
    return reply_count(request, removed);
}

/* SAVE does nothing here. jobs_commit commits before the reply is sent, without change_lock, so
 * that no lookup waits. */
bool run_save(struct context *context, const struct request *request)
{
    (void)context;
    return reply_ok(request);
}

bool run_apply(struct context *context, const struct request *request)
{
    struct packed packed;
    return packed_read(context, request, &packed) &&
           context_ok(context, embtier_apply_many(context->server->store, &packed.feature, 1)) &&
           note_change(context, true) && reply_count(request, packed.table->info.step + 1);
}

/* Each step is a count of words, and then that many arguments of EMB.APPLY. */
bool run_apply_many(struct context *context, const struct request *request)
{
    size_t count = 0, most = request->count / 4;
    if (most > EMBTIER_MAX_TABLES) most = EMBTIER_MAX_TABLES;
    struct packed *steps = context_alloc(context, most * sizeof *steps);
    embtier_feature *features = context_alloc(context, most * sizeof *features);
    if (!steps || !features) return false;
    struct request step = {request->text, .command = command_named((struct word){"emb.apply", 9}),
                           .job = request->job};
    for (size_t at = 1; at < request->count; at += step.count, count++) {
        int64_t words;
        if (!word_integer(request_word(request, at), &words) || words < 3 ||
            (size_t)words >= request->count - at || count == most)
            return context_fail_syntax(context);
        step.spans = request->spans + at;
        step.count = (size_t)words + 1;
        if (!packed_read(context, &step, &steps[count])) return false;
        features[count] = steps[count].feature;
    }
    return context_ok(context, embtier_apply_many(context->server->store, features, count)) &&
           note_change(context, true) && reply_ok(request);
}

bool run_upsert(struct context *context, const struct request *request)
{
    struct packed packed;
    const embtier_feature *rows = &packed.feature;
    return packed_read(context, request, &packed) &&
           context_ok(context, embtier_upsert(rows->table, rows->keys, rows->key_count,
                                              rows->gradients, rows->options)) &&
           note_change(context, rows->key_count > 0) && reply_ok(request);
}

bool run_insert(struct context *context, const struct request *request)
{
    size_t count = 0;
    struct packed packed;
    const embtier_feature *rows = &packed.feature;
    if (!packed_read(context, request, &packed) ||
        !context_ok(context, embtier_insert(rows->table, rows->keys, rows->key_count,
                                            rows->gradients, &count, rows->options)))
        return false;
    note_change(context, count > 0);
    struct buffer *reply = &request->job->reply;
    if (packed.options.found) resp_number(reply, '*', 2);
    reply_count(request, count);
    if (packed.options.found) resp_bytes(reply, packed.options.found, rows->key_count);
    return true;
}

bool run_remove(struct context *context, const struct request *request)
{
    size_t count = 0;
    struct packed packed;
    const embtier_feature *keys = &packed.feature;
    return packed_read(context, request, &packed) &&
           context_ok(context,
                      embtier_remove(keys->table, keys->keys, keys->key_count, &count, NULL)) &&
           note_removal(context, packed.table, count) && reply_count(request, count);
}

/* Parses a pruning command's table and its non-negative integer. */
static const struct table *read_pruning(struct context *context, const struct request *request,
                                        uint64_t *number_out)
{
    int64_t number = 0;
    bool whole = word_integer(request_word(request, 2), &number) && number >= 0;
    if (!whole) context_fail_integer(context);
    *number_out = (uint64_t)number;
    return whole ? context_table(context, request_word(request, 1)) : NULL;
}

bool run_restrict(struct context *context, const struct request *request)
{
    uint64_t rows, removed;
    unsigned by = 0;
    if (!context_choice(context, request_word(request, 3), "frequency timestamp", &by))
        return false;
    const struct table *table = read_pruning(context, request, &rows);
    return table &&
           context_ok(context,
                      embtier_restrict(table->handle, rows, (embtier_ranking)by, &removed)) &&
           note_removal(context, table, removed) && reply_count(request, removed);
}

bool run_expire(struct context *context, const struct request *request)
{
    uint64_t older_than, removed;
    const struct table *table = read_pruning(context, request, &older_than);
    return table && context_ok(context, embtier_expire(table->handle, older_than, &removed)) &&
           note_removal(context, table, removed) && reply_count(request, removed);
}

bool run_remove_small(struct context *context, const struct request *request)
{
    double min_norm;
    uint64_t removed;
    if (!word_real(request_word(request, 2), &min_norm))
        return context_fail(context, "ERR value is not a valid float");
    const struct table *table = context_table(context, request_word(request, 1));
    return table && context_ok(context, embtier_remove_small(table->handle, min_norm, &removed)) &&
           note_removal(context, table, removed) && reply_count(request, removed);
}
