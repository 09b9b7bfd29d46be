/* Comparing a real store with a model. */
#include "compare.h"

#include "rng.h"
#include "scan_check.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH_FLOATS = 16384, STRANGE_KEYS = 8 };

const char *model_differs(const char *format, ...)
{
    static _Thread_local char message[1200];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return message;
}

static const char *failed(const char *call)
{
    return model_differs("%s failed: %s", call, embtier_last_error());
}

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

const char *model_compare_lookup(const struct model_table *model, const int64_t *keys,
                                 size_t key_count, const float *rows,
                                 const embtier_call_options *options)
{
    const char *name = model->spec.name;
    size_t dim = model->width;
    float *expected = model_allocate(dim, sizeof *expected);
    uint8_t found = 0;
    embtier_call_options one = {.found = &found};
    if (options) one.missing = options->missing;

    const char *wrong = NULL;
    for (size_t i = 0; i < key_count && !wrong; i++) {
        model_lookup(model, &keys[i], 1, expected, &one);
        if (options && options->found && options->found[i] != found)
            wrong = model_differs("table '%s', key %" PRId64 ": lookup gave found = %d, not %d",
                                  name, keys[i], options->found[i], found);
        if (memcmp(rows + i * dim, expected, dim * sizeof *rows) == 0) continue;
        for (size_t j = 0; j < dim && !wrong; j++)
            if (bits_of(rows[i * dim + j]) != bits_of(expected[j]))
                wrong = model_differs("table '%s', %s key %" PRId64 " at position %zu of %zu, "
                                      "column %zu: lookup gave %.9g, not %.9g",
                                      name, found ? "present" : "absent", keys[i], i, key_count, j,
                                      rows[i * dim + j], expected[j]);
    }
    free(expected);
    return wrong;
}

static const char *compare_batch(const struct model_table *model, embtier_table *table,
                                 const int64_t *keys, size_t key_count)
{
    float *rows = model_allocate(key_count * model->width, sizeof *rows);
    uint8_t *contained = model_allocate(key_count, 1);
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.found = model_allocate(key_count, 1);

    const char *wrong;
    if (embtier_contains(table, keys, key_count, contained, NULL) != EMBTIER_OK)
        wrong = failed("contains");
    else if (embtier_lookup(table, keys, key_count, rows, &options) != EMBTIER_OK)
        wrong = failed("lookup");
    else
        wrong = model_compare_lookup(model, keys, key_count, rows, &options);
    for (size_t i = 0; i < key_count && !wrong; i++)
        if (contained[i] != options.found[i])
            wrong = model_differs("table '%s', key %" PRId64 ": contains gave %d", model->spec.name,
                                  keys[i], contained[i]);
    free(rows);
    free(contained);
    free(options.found);
    return wrong;
}

/* Every row of a text table must have its stored text. */
static const char *compare_texts(const struct model_table *model, embtier_table *table,
                                 const int64_t *keys, size_t count)
{
    char *texts = model_allocate(count, 8);
    int64_t *offsets = model_allocate(count + 1, sizeof *offsets);
    size_t unnamed = 0;
    const char *wrong = NULL;
    if (embtier_get_texts(table, keys, count, texts, 8 * count, offsets, &unnamed) != EMBTIER_OK)
        wrong = failed("get_texts");
    for (size_t i = 0; i < count && !wrong; i++)
        if (unnamed || offsets[i + 1] != 8 * ((int64_t)i + 1) ||
            embtier_hash_text(texts + 8 * i, 8) != keys[i])
            wrong =
                model_differs("table '%s': %zu texts are lost, or that of key %" PRId64 " is wrong",
                              model->spec.name, unnamed, keys[i]);
    free(texts);
    free(offsets);
    return wrong;
}

/* Looks up every key of the model, and a few keys that the model is unlikely to have. */
static const char *compare_lookups(const struct model_table *model, embtier_table *table)
{
    int64_t *keys = model_allocate(model->row_count + STRANGE_KEYS, sizeof *keys);
    size_t count = 0;
    struct rng rng = {model->step};
    while (count < STRANGE_KEYS) keys[count++] = (int64_t)rng_next(&rng);
    for (size_t i = 0; i < model->capacity; i++)
        if (model->rows[i]) keys[count++] = model->rows[i]->key;

    size_t batch = 1 + BATCH_FLOATS / model->width;
    const char *wrong = NULL;
    for (size_t at = 0; at < count && !wrong; at += batch)
        wrong = compare_batch(model, table, keys + at, count - at < batch ? count - at : batch);
    if (!wrong && model->spec.key_type == EMBTIER_KEY_TEXT)
        wrong = compare_texts(model, table, keys + STRANGE_KEYS, count - STRANGE_KEYS);
    free(keys);
    return wrong;
}

static const char *compare_scan(const struct model_table *model, embtier_table *table)
{
    struct scan_check *check;
    if (scan_check_open(model, table, &check) != EMBTIER_OK) return failed("scan_open");
    const char *wrong = NULL;
    bool ended = false;
    while (!ended && !wrong)
        if (scan_check_next(check, 1 + BATCH_FLOATS / model->width, &ended, &wrong) != EMBTIER_OK)
            wrong = failed("scan_next");
    scan_check_close(check);
    return wrong;
}

static bool same_optimizer(const embtier_optimizer *a, const embtier_optimizer *b)
{
    size_t bytes = sizeof *a - offsetof(embtier_optimizer, lr);
    return a->kind == b->kind && a->nesterov == b->nesterov && a->amsgrad == b->amsgrad &&
           a->centered == b->centered && memcmp(&a->lr, &b->lr, bytes) == 0;
}

static bool same_initializer(const embtier_initializer *a, const embtier_initializer *b)
{
    if (a->kind != b->kind) return false;
    if (a->kind == EMBTIER_CONSTANT) return a->value == b->value;
    if (a->kind == EMBTIER_UNIFORM) return a->low == b->low && a->high == b->high;
    return a->mean == b->mean && a->std == b->std;
}

bool model_same_options(const struct model_spec *a, const struct model_spec *b)
{
    return a->dim == b->dim && a->row_type == b->row_type && a->admit_after == b->admit_after &&
           a->key_type == b->key_type && a->seed == b->seed && a->max_rows == b->max_rows &&
           a->expire_after == b->expire_after && same_optimizer(&a->optimizer, &b->optimizer) &&
           same_initializer(&a->initializer, &b->initializer);
}

static const char *compare_info(const struct model_table *model, embtier_table *table)
{
    const struct model_spec *spec = &model->spec;
    embtier_table_info info;
    if (embtier_get_table_info(table, &info, sizeof info) != EMBTIER_OK) return failed("info");
    if (strcmp(info.name, spec->name) != 0)
        return model_differs("table '%s' is listed in place of '%s'", info.name, spec->name);
    if (info.dim != spec->dim || info.slot_floats != model->slot_floats ||
        info.row_type != spec->row_type || info.admit_after != spec->admit_after ||
        info.key_type != spec->key_type || info.seed != spec->seed ||
        info.max_batch != spec->max_batch || info.max_rows != spec->max_rows ||
        info.expire_after != spec->expire_after ||
        !same_optimizer(info.optimizer, &spec->optimizer) ||
        !same_initializer(info.initializer, &spec->initializer))
        return model_differs("table '%s' has other options", spec->name);
    if (info.step != model->step || info.rows != model->row_count)
        return model_differs("table '%s' has %" PRIu64 " rows at step %" PRIu64
                             ", not %zu at step %" PRIu64,
                             spec->name, info.rows, info.step, model->row_count, model->step);
    size_t waiting = model->waiting ? model->waiting->row_count : 0;
    if (info.waiting_keys != waiting)
        return model_differs("table '%s' has %" PRIu64 " keys waiting, not %zu", spec->name,
                             info.waiting_keys, waiting);
    return NULL;
}

const char *model_compare_table(const struct model_table *model, embtier_table *table)
{
    const char *wrong = compare_info(model, table);
    if (!wrong) wrong = compare_scan(model, table);
    return wrong ? wrong : compare_lookups(model, table);
}

static const char *compare_meta(const struct model *model, embtier_store *store)
{
    void *meta = model_allocate(model->meta_bytes, 1);
    size_t bytes;
    const char *wrong = NULL;
    if (embtier_get_meta(store, meta, model->meta_bytes, &bytes) != EMBTIER_OK)
        wrong = failed("get_meta");
    else if (bytes != model->meta_bytes || (bytes && memcmp(meta, model->meta, bytes) != 0))
        wrong = model_differs("the meta differs: %zu bytes for %zu", bytes, model->meta_bytes);
    free(meta);
    return wrong;
}

const char *model_compare(const struct model *model, embtier_store *store)
{
    embtier_table **tables = model_allocate(model->table_count, sizeof(embtier_table *));
    size_t count = 0;
    const char *wrong = compare_meta(model, store);
    if (!wrong && embtier_table_list(store, tables, model->table_count, &count) != EMBTIER_OK)
        wrong = failed("table_list");
    if (!wrong && count != model->table_count)
        wrong = model_differs("the store has %zu tables, not %zu", count, model->table_count);
    for (size_t i = 0; i < count && !wrong; i++)
        wrong = model_compare_table(model->tables[i], tables[i]);
    free(tables);
    return wrong;
}
