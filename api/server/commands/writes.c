/* The commands that change rows. They run one at a time, on the writing worker. */
#include "commands.h"

#include <math.h>
#include <string.h>

/* ---- SET, SETNX and MSET ---- */

/* The engine would refuse these too, but by then an MSET might have changed another table. */
static bool check_narrowing(struct work *work, const struct table *table)
{
    embtier_row_type type = table->info.row_type;
    if (type != EMBTIER_FLOAT16 && type != EMBTIER_BFLOAT16 && type != EMBTIER_INT8) return true;
    const float *values = (const float *)table->rows,
                limit = type == EMBTIER_FLOAT16 ? 65504 : 1e38F;
    for (size_t i = 0; i < table->key_count * table->info.dim; i++)
        if (!(fabsf(values[i]) <= limit))
            return work_fail(work, "ERR table '%s' holds values from -%g to %g, not %g",
                             table->info.name, limit, limit, values[i]);
    return true;
}

static struct word value_of(const struct request *request, size_t index)
{
    return request_word(request, 2 + 2 * index);
}

/* Give each of the work's tables its keys and rows. */
static bool gather_rows(struct work *work, const struct request *requests, size_t count)
{
    const struct key *first = keys_gather(work, requests, count), *key = first;
    if (!first) return false;
    for (const struct request *request = requests; request < requests + count; request++) {
        for (size_t i = 0; i < keys_of(request); i++, key++) {
            const struct table *table = key->table;
            if (!table) return false;
            if (value_of(request, i).bytes != table->row_bytes)
                return work_fail(work,
                                 "ERR the value has %zu bytes, but a row of table '%s' has %zu: %u "
                                 "little-endian values of %zu bytes",
                                 value_of(request, i).bytes, table->info.name, table->row_bytes,
                                 table->info.dim, table->row_bytes / table->info.dim);
        }
    }
    if (!keys_lend_rows(work)) return false;
    key = first;
    for (const struct request *request = requests; request < requests + count; request++)
        for (size_t i = 0; i < keys_of(request); i++, key++)
            memcpy(key->table->rows + key->place * key->table->row_bytes, value_of(request, i).text,
                   key->table->row_bytes);
    for (size_t t = 0; t < work->table_count; t++)
        if (!check_narrowing(work, &work->tables[t])) return false;
    return true;
}

static bool upsert_gathered(struct work *work)
{
    for (struct table *table = work->tables; table < work->tables + work->table_count; table++)
        if (!work_ok(work, embtier_upsert(table->handle, table->keys, table->key_count, table->rows,
                                          NULL)))
            return false;
    return true;
}

bool run_set_if(struct work *work, const struct request *request)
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
            return work_fail(work, "ERR SET takes NX or XX here, not %.*s", WORD_SHOWN(option));
        else
            return work_fail_syntax(work);
    }
    const struct table *table = work->tables;
    if (!gather_rows(work, request, 1) ||
        !work_ok(work, embtier_contains(table->handle, table->keys, 1, table->found, NULL)))
        return false;
    bool wanted = *table->found == if_present;
    if (wanted && !upsert_gathered(work)) return false;
    if (setnx) return reply_count(request, wanted);
    if (wanted) return reply_ok(request);
    resp_nil(&request->job->reply, request->job->protocol);
    return true;
}

bool run_sets(struct work *work, const struct request *requests, size_t count)
{
    for (const struct request *request = requests; request < requests + count; request++) {
        unsigned traits = request->command->traits;
        if (traits & PAIRS && request->count % 2 == 0) return work_fail_arity(work, "mset");
        if (traits & ONE_KEY && request->count > 3) return count == 1 && run_set_if(work, request);
    }
    if (!gather_rows(work, requests, count) || !upsert_gathered(work)) return false;
    for (size_t r = 0; r < count; r++) reply_ok(&requests[r]);
    return true;
}

/* ---- The others ---- */

bool run_del(struct work *work, const struct request *request)
{
    size_t total = 0, removed = 0;
    if (!keys_gather(work, request, 1)) return false;
    for (struct table *table = work->tables; table < work->tables + work->table_count; table++) {
        if (!work_ok(work,
                     embtier_remove(table->handle, table->keys, table->key_count, &removed, NULL)))
            return false;
        total += removed;
    }
    return reply_count(request, total);
}

bool run_save(struct work *work, const struct request *request)
{
    return work_ok(work, server_commit(work->server)) && reply_ok(request);
}

bool run_apply(struct work *work, const struct request *request)
{
    struct packed packed;
    return packed_read(work, request, &packed) &&
           work_ok(work, embtier_apply_many(work->server->store, &packed.feature, 1)) &&
           reply_count(request, packed.table->info.step + 1);
}

bool run_upsert(struct work *work, const struct request *request)
{
    struct packed packed;
    const embtier_feature *rows = &packed.feature;
    return packed_read(work, request, &packed) &&
           work_ok(work, embtier_upsert(rows->table, rows->keys, rows->key_count, rows->gradients,
                                        NULL)) &&
           reply_ok(request);
}

bool run_insert(struct work *work, const struct request *request)
{
    size_t count = 0;
    struct packed packed;
    const embtier_feature *rows = &packed.feature;
    if (!packed_read(work, request, &packed) ||
        !work_ok(work, embtier_insert(rows->table, rows->keys, rows->key_count, rows->gradients,
                                      &count, rows->options)))
        return false;
    struct buffer *reply = &request->job->reply;
    if (packed.options.found) resp_number(reply, '*', 2);
    reply_count(request, count);
    if (packed.options.found) resp_bytes(reply, packed.options.found, rows->key_count);
    return true;
}

bool run_remove(struct work *work, const struct request *request)
{
    size_t count = 0;
    struct packed packed;
    const embtier_feature *keys = &packed.feature;
    return packed_read(work, request, &packed) &&
           work_ok(work, embtier_remove(keys->table, keys->keys, keys->key_count, &count, NULL)) &&
           reply_count(request, count);
}

/* The arguments of a pruning command: a table, then a whole number. */
static embtier_table *read_pruning(struct work *work, const struct request *request,
                                   uint64_t *number_out)
{
    int64_t number = 0;
    bool whole = word_integer(request_word(request, 2), &number) && number >= 0;
    if (!whole) work_fail_integer(work);
    const struct table *table = whole ? work_table(work, request_word(request, 1)) : NULL;
    *number_out = (uint64_t)number;
    return table ? table->handle : NULL;
}

bool run_restrict(struct work *work, const struct request *request)
{
    uint64_t rows, removed;
    unsigned by = 0;
    if (!work_choice(work, request_word(request, 3), "frequency timestamp", &by)) return false;
    embtier_table *table = read_pruning(work, request, &rows);
    return table && work_ok(work, embtier_restrict(table, rows, (embtier_ranking)by, &removed)) &&
           reply_count(request, removed);
}

bool run_expire(struct work *work, const struct request *request)
{
    uint64_t older_than, removed;
    embtier_table *table = read_pruning(work, request, &older_than);
    return table && work_ok(work, embtier_expire(table, older_than, &removed)) &&
           reply_count(request, removed);
}

bool run_remove_small(struct work *work, const struct request *request)
{
    double min_norm;
    uint64_t removed;
    if (!word_real(request_word(request, 2), &min_norm))
        return work_fail(work, "ERR value is not a valid float");
    const struct table *table = work_table(work, request_word(request, 1));
    return table && work_ok(work, embtier_remove_small(table->handle, min_norm, &removed)) &&
           reply_count(request, removed);
}
