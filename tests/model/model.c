/* The reference store's maps, and the calls that set and remove rows. */
#include "model.h"

#include "arithmetic.h"
#include "rng.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *model_allocate(size_t count, size_t item_bytes)
{
    void *memory = calloc(count ? count : 1, item_bytes ? item_bytes : 1);
    if (!memory) abort();
    return memory;
}

struct model_spec model_spec(const char *name, uint32_t dim, embtier_optimizer_kind kind)
{
    struct model_spec spec = {.dim = dim, .seed = 1000 + dim, .admit_after = 1};
    (void)snprintf(spec.name, sizeof spec.name, "%s", name);
    embtier_optimizer_init(&spec.optimizer, sizeof spec.optimizer, kind);
    spec.optimizer.lr = 0.1;
    embtier_initializer_init(&spec.initializer, sizeof spec.initializer, EMBTIER_UNIFORM);
    return spec;
}

embtier_table_options model_table_options(const struct model_spec *spec)
{
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.dim = spec->dim;
    options.row_type = spec->row_type;
    options.admit_after = spec->admit_after;
    options.optimizer = &spec->optimizer;
    options.initializer = &spec->initializer;
    options.seed = spec->seed;
    options.has_seed = true;
    options.max_batch = spec->max_batch;
    options.max_rows = spec->max_rows;
    options.expire_after = spec->expire_after;
    options.key_type = spec->key_type;
    return options;
}

static size_t home_of(const struct model_table *table, int64_t key)
{
    return rng_next(&(struct rng){(uint64_t)key}) & (table->capacity - 1);
}

/* Returns the place that holds the key, or the empty place where it would go. */
static size_t place_of(const struct model_table *table, int64_t key)
{
    size_t at = home_of(table, key);
    while (table->rows[at] && table->rows[at]->key != key) at = (at + 1) & (table->capacity - 1);
    return at;
}

static void release(struct model_row *row)
{
    if (row && --row->references == 0) free(row);
}

static void grow(struct model_table *table)
{
    struct model_row **old = table->rows;
    size_t old_capacity = table->capacity;
    table->capacity = old_capacity ? old_capacity * 2 : 16;
    table->rows = model_allocate(table->capacity, sizeof(struct model_row *));
    for (size_t i = 0; i < old_capacity; i++)
        if (old[i]) table->rows[place_of(table, old[i]->key)] = old[i];
    free(old);
}

/* Returns whether the key was there. */
static bool erase(struct model_table *table, int64_t key)
{
    size_t mask = table->capacity - 1;
    size_t at = place_of(table, key);
    if (!table->rows[at]) return false;
    release(table->rows[at]);
    table->rows[at] = NULL;
    table->row_count--;
    /* The hole would hide the rest of its run, so those rows are placed again. */
    for (at = (at + 1) & mask; table->rows[at]; at = (at + 1) & mask) {
        struct model_row *row = table->rows[at];
        table->rows[at] = NULL;
        table->rows[place_of(table, row->key)] = row;
    }
    return true;
}

void model_put(struct model_table *table, struct model_row *row)
{
    if (table->waiting) erase(table->waiting, row->key);
    if (table->row_count * 2 >= table->capacity) grow(table);
    struct model_row **place = &table->rows[place_of(table, row->key)];
    table->row_count += !*place;
    release(*place);
    *place = row;
}

struct model_row *model_new_row(const struct model_table *table, int64_t key)
{
    struct model_row *row =
        model_allocate(1, sizeof *row + (table->width + table->slot_floats) * sizeof(float));
    row->key = key;
    row->timestamp = table->step;
    row->references = 1;
    fresh_slots(&table->spec, row->values + table->width);
    return row;
}

static struct model_table *new_table(const struct model_spec *spec)
{
    struct model_table *table = model_allocate(1, sizeof *table);
    table->spec = *spec;
    table->width = spec->dim * (spec->row_type >= EMBTIER_INT64 ? 2 : 1);
    table->slot_floats = slot_floats_of(spec);
    if (spec->admit_after > 1) table->waiting = new_table(&(struct model_spec){0});
    grow(table);
    return table;
}

struct model_table *model_table_clone(const struct model_table *table)
{
    struct model_table *clone = model_allocate(1, sizeof *clone);
    *clone = *table;
    if (table->waiting) clone->waiting = model_table_clone(table->waiting);
    clone->rows = model_allocate(table->capacity, sizeof(struct model_row *));
    for (size_t i = 0; i < table->capacity; i++) {
        clone->rows[i] = table->rows[i];
        if (clone->rows[i]) clone->rows[i]->references++;
    }
    return clone;
}

void model_table_free(struct model_table *table)
{
    for (size_t i = 0; i < table->capacity; i++) release(table->rows[i]);
    if (table->waiting) model_table_free(table->waiting);
    free(table->rows);
    free(table);
}

struct model *model_new(void)
{
    return model_allocate(1, sizeof(struct model));
}

static struct model_table *add_table(struct model *model, struct model_table *table)
{
    struct model_table **tables =
        realloc(model->tables, (model->table_count + 1) * sizeof(struct model_table *));
    if (!tables) abort();
    model->tables = tables;
    return tables[model->table_count++] = table;
}

void model_add_clone(struct model *model, const struct model_table *table)
{
    add_table(model, model_table_clone(table));
}

struct model *model_clone(const struct model *model)
{
    struct model *clone = model_new();
    for (size_t i = 0; i < model->table_count; i++) model_add_clone(clone, model->tables[i]);
    model_set_meta(clone, model->meta, model->meta_bytes);
    return clone;
}

void model_free(struct model *model)
{
    if (!model) return;
    for (size_t i = 0; i < model->table_count; i++) model_table_free(model->tables[i]);
    free(model->tables);
    free(model->meta);
    free(model);
}

void model_set_meta(struct model *model, const void *meta, size_t meta_bytes)
{
    void *copy = model_allocate(meta_bytes, 1);
    if (meta_bytes) memcpy(copy, meta, meta_bytes);
    free(model->meta);
    model->meta = copy;
    model->meta_bytes = meta_bytes;
}

struct model_table *model_create(struct model *model, const struct model_spec *spec)
{
    return add_table(model, new_table(spec));
}

struct model_table *model_find(const struct model *model, const char *name)
{
    for (size_t i = 0; i < model->table_count; i++)
        if (strcmp(model->tables[i]->spec.name, name) == 0) return model->tables[i];
    return NULL;
}

void model_drop(struct model *model, const char *name)
{
    struct model_table *table = model_find(model, name);
    size_t kept = 0;
    for (size_t i = 0; i < model->table_count; i++)
        if (model->tables[i] != table) model->tables[kept++] = model->tables[i];
    model->table_count = kept;
    model_table_free(table);
}

const struct model_row *model_get(const struct model_table *table, int64_t key)
{
    return table->rows[place_of(table, key)];
}

void model_lookup(const struct model_table *table, const int64_t *keys, size_t key_count,
                  float *rows_out, const embtier_call_options *options)
{
    for (size_t i = 0; i < key_count; i++) {
        const struct model_row *row = model_get(table, keys[i]);
        float *out = rows_out + i * table->width;
        if (options && options->found) options->found[i] = row != NULL;
        if (row)
            memcpy(out, row->values, table->width * sizeof *out);
        else if (options && options->missing == EMBTIER_MISSING_ZEROS)
            memset(out, 0, table->width * sizeof *out);
        else
            initial_weights(&table->spec, keys[i], out);
    }
}

static void set_row(struct model_table *table, const int64_t *keys, size_t i, const float *rows,
                    const embtier_call_options *options)
{
    size_t slot_floats = table->slot_floats;
    struct model_row *row = model_new_row(table, keys[i]);
    memcpy(row->values, rows + i * table->width, table->width * sizeof *rows);
    round_to_nearest(&table->spec, row->values);
    if (options && options->slots)
        memcpy(row->values + table->width, options->slots + i * slot_floats,
               slot_floats * sizeof *rows);
    if (options && options->counts) row->count = options->counts[i];
    if (options && options->timestamps) row->timestamp = options->timestamps[i];
    model_put(table, row);
}

void model_upsert(struct model_table *table, const int64_t *keys, size_t key_count,
                  const float *rows, const embtier_call_options *options)
{
    for (size_t i = 0; i < key_count; i++) set_row(table, keys, i, rows, options);
    model_enforce_bounds(table, false);
}

static void clear_rows(struct model_table *table)
{
    for (size_t i = 0; i < table->capacity; i++) {
        release(table->rows[i]);
        table->rows[i] = NULL;
    }
    table->row_count = 0;
}

void model_load(struct model_table *table, const int64_t *keys, size_t key_count, const float *rows,
                const embtier_call_options *options)
{
    clear_rows(table);
    if (table->waiting) clear_rows(table->waiting);
    model_upsert(table, keys, key_count, rows, options);
}

size_t model_insert(struct model_table *table, const int64_t *keys, size_t key_count,
                    const float *rows, const embtier_call_options *options)
{
    size_t before = table->row_count;
    for (size_t i = 0; options && options->found && i < key_count; i++)
        options->found[i] = model_get(table, keys[i]) != NULL;
    for (size_t i = 0; i < key_count; i++)
        if (!model_get(table, keys[i])) set_row(table, keys, i, rows, options);
    size_t inserted = table->row_count - before;
    model_enforce_bounds(table, false);
    return inserted;
}

size_t model_remove(struct model_table *table, const int64_t *keys, size_t key_count)
{
    size_t removed = 0;
    for (size_t i = 0; i < key_count; i++) {
        removed += erase(table, keys[i]);
        if (table->waiting) erase(table->waiting, keys[i]);
    }
    return removed;
}

struct ranked {
    uint64_t score;
    int64_t key;
};

static int best_first(const void *left, const void *right)
{
    const struct ranked *a = left, *b = right;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    return (a->key > b->key) - (a->key < b->key);
}

size_t model_restrict(struct model_table *table, uint64_t rows, embtier_ranking by)
{
    struct ranked *all = model_allocate(table->row_count, sizeof *all);
    size_t count = 0;
    for (size_t i = 0; i < table->capacity; i++) {
        const struct model_row *row = table->rows[i];
        if (row)
            all[count++] =
                (struct ranked){by == EMBTIER_BY_FREQUENCY ? row->count : row->timestamp, row->key};
    }
    qsort(all, count, sizeof *all, best_first);
    for (uint64_t i = rows; i < count; i++) erase(table, all[i].key);
    free(all);
    return count - table->row_count;
}

/* An erased row's place is looked at again, since a later row may move there. */
static size_t erase_before(struct model_table *table, uint64_t timestamp)
{
    size_t before = table->row_count;
    for (size_t i = 0; i < table->capacity; i++)
        while (table->rows[i] && table->rows[i]->timestamp < timestamp)
            erase(table, table->rows[i]->key);
    return before - table->row_count;
}

size_t model_remove_small(struct model_table *table, double min_norm)
{
    size_t before = table->row_count;
    for (size_t i = 0; i < table->capacity; i++)
        while (table->rows[i] &&
               sqrt(dot(table->rows[i]->values, table->rows[i]->values, table->width)) < min_norm)
            erase(table, table->rows[i]->key);
    return before - table->row_count;
}

size_t model_expire(struct model_table *table, uint64_t older_than)
{
    if (older_than >= table->step) return 0;
    if (table->waiting) erase_before(table->waiting, table->step - older_than);
    return erase_before(table, table->step - older_than);
}

void model_enforce_bounds(struct model_table *table, bool stepped)
{
    uint64_t most = table->spec.max_rows, life = table->spec.expire_after;
    if (stepped && life && (life < 16 || table->step % (life / 8) == 0)) model_expire(table, life);
    for (struct model_table *part = table; most && part; part = part->waiting)
        if (part->row_count > most) model_restrict(part, most - most / 10, EMBTIER_BY_TIMESTAMP);
}

struct model_table *model_create_from(struct model *model, const struct model_spec *spec,
                                      const struct model_table *source)
{
    struct model_table *table = model_create(model, spec);
    bool with_state = keep_same_slots(&spec->optimizer, &source->spec.optimizer);
    if (with_state) table->step = source->step;
    for (size_t i = 0; i < source->capacity; i++) {
        const struct model_row *old = source->rows[i];
        if (!old) continue;
        struct model_row *row = model_new_row(table, old->key);
        memcpy(row->values, old->values,
               (table->width + (with_state ? table->slot_floats : 0)) * sizeof(float));
        if (spec->row_type != source->spec.row_type) round_to_nearest(spec, row->values);
        row->count = old->count;
        if (with_state) row->timestamp = old->timestamp;
        model_put(table, row);
    }
    model_enforce_bounds(table, false);
    return table;
}
