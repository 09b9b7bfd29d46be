/* Streams an input's rows, with their state, into a table's packed files. */
#include "keys.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

struct load {
    struct input *input;
    struct batch batch;
    embtier_loader *loader;
    struct load_result *loaded;
    uint64_t done, total;
    bool keeps_usage; /* Whether the counts and timestamps are imported. */
    struct slots slots;
    /* For each of the table's slots, the input's slot of that name, or -1. */
    int sources[MAX_SLOTS];
    embtier_table *keyed_slots[MAX_SLOTS];
    /* needs_text says that the batch waits for the table to become a text table, and numbered holds
     * the rows that were loaded before it. */
    bool needs_text;
    embtier_table *numbered;
    uint8_t *quantized; /* A batch of int8 rows, as they are stored. */
};

static size_t next_count(const struct batch *batch, const struct part *part, uint64_t first)
{
    uint64_t left = part->rows.shape.rows - first;
    return left < batch->capacity ? left : batch->capacity;
}

/* Reads one value per row. If the part lacks the column, the values are left unchanged. */
static bool read_list(const struct column *column, uint64_t first, size_t count, void *values,
                      enum value_type type)
{
    return !column->path ||
           column_read(column, first, count, (struct matrix){values, type, value_bytes(type)});
}

static void advance(struct load *load, size_t count)
{
    cli_progress("Importing", load->done += count, load->total);
}

/* Loads a slot that has its own keys into a scratch table, which read_slot then joins with the rows
 * by key. A missing key reads as the slot's initial value. */
static bool load_keyed_slot(struct load *load, embtier_store *store, size_t slot)
{
    const struct parts *parts = &load->input->keyed_slots[load->sources[slot]];
    struct description description = description_default();
    description.dim = (uint32_t)load->slots.width;
    description.has_initializer = true;
    embtier_initializer_init(&description.initializer, sizeof description.initializer,
                             EMBTIER_CONSTANT);
    description.initializer.value = slot == 0 ? load->slots.first_value : 0;
    embtier_table_options options = description_options(&description);

    struct batch batch = {0};
    bool ok = scratch_table(store, &options, slot, &load->keyed_slots[slot]) &&
              batch_init(&batch, load->keyed_slots[slot]);
    for (const struct part *part = parts->items; ok && part < parts->items + parts->count; part++) {
        for (uint64_t first = 0; ok && (batch.count = next_count(&batch, part, first));
             first += batch.count) {
            ok = read_list(&part->keys, first, batch.count, batch.keys, VALUE_INT64) &&
                 column_read(&part->rows, first, batch.count, batch.rows) &&
                 cli_engine_ok(
                     embtier_upsert(batch.table, batch.keys, batch.count, batch.rows.values, NULL));
            advance(load, batch.count);
        }
    }
    batch_free(&batch);
    return ok;
}

static bool read_slot(struct load *load, const struct part *part, uint64_t first, size_t slot)
{
    const struct batch *batch = &load->batch;
    size_t width = load->slots.width, stride = load->slots.floats;
    float *values = batch->state.slots + slot * width;
    if (load->sources[slot] < 0) {
        for (size_t i = 0; i < batch->count * width; i++)
            values[i / width * stride + i % width] = slot == 0 ? load->slots.first_value : 0;
        return true;
    }
    if (!load->keyed_slots[slot])
        return column_read(&part->slots[load->sources[slot]], first, batch->count,
                           (struct matrix){values, VALUE_FLOAT32, stride * sizeof(float)});

    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.row_stride = stride;
    if (!cli_engine_ok(
            embtier_lookup(load->keyed_slots[slot], batch->keys, batch->count, values, &options)))
        return false;
    if (!load->input->momentum_factor || strcmp(load->slots.names[slot], "momentum") != 0)
        return true;
    float factor = load->input->momentum_factor(batch->info.optimizer);
    for (size_t row = 0; row < batch->count; row++)
        for (size_t i = 0; i < width; i++) values[row * stride + i] /= factor;
    return true;
}

/* Reads int8 rows into load->quantized in their stored layout (see docs/reference/rows.md), and
 * their dequantized values into the batch. */
static bool read_int8(struct load *load, const struct part *part, uint64_t first)
{
    const struct batch *batch = &load->batch;
    size_t dim = batch->info.dim, scale_at = (dim + 3) / 4 * 4,
           bytes = scale_at + 2 * sizeof(float);
    if (!load->quantized) load->quantized = cli_allocate(batch->capacity, bytes);
    uint8_t *stored = load->quantized;
    if (!column_read(&part->rows, first, batch->count,
                     (struct matrix){stored, VALUE_UINT8, bytes}) ||
        !column_read(&part->scale, first, batch->count,
                     (struct matrix){stored + scale_at, VALUE_FLOAT32, bytes}) ||
        !column_read(&part->bias, first, batch->count,
                     (struct matrix){stored + scale_at + 4, VALUE_FLOAT32, bytes}))
        return false;
    for (size_t row = 0; row < batch->count; row++, stored += bytes) {
        float line[2];
        memcpy(line, stored + scale_at, sizeof line);
        for (size_t i = 0; i < dim; i++)
            matrix_put(batch->rows, row, i, stored[i] * line[0] + line[1]);
    }
    return true;
}

static void count_nonfinite(struct load *load)
{
    const struct batch *batch = &load->batch;
    size_t dim = batch->info.dim;
    const float *floats = batch->rows.values;
    const double *doubles = batch->rows.values;
    for (size_t row = 0; value_is_float(batch->rows.type) && row < batch->count; row++) {
        int is_finite = 1;
        for (size_t i = row * dim; i < (row + 1) * dim; i++)
            is_finite &= batch->rows.type == VALUE_FLOAT64 ? fabs(doubles[i]) < INFINITY
                                                           : fabsf(floats[i]) < INFINITY;
        if (is_finite || load->loaded->nonfinite_rows++ > 0) continue;
        load->loaded->first_nonfinite_key = batch->keys[row];
        char *key = load->loaded->first_nonfinite_id;
        size_t capacity = sizeof load->loaded->first_nonfinite_id, bytes = 0;
        const char *id = load->input->ids.count ? ids_at(&load->input->ids, row, &bytes) : NULL;
        if (id)
            snprintf(key, capacity, "%.*s", (int)bytes, id);
        else
            snprintf(key, capacity, "%" PRId64, batch->keys[row]);
    }
}

static bool write_batch(struct load *load, const void *rows, embtier_call_options options)
{
    struct batch *batch = &load->batch;
    count_nonfinite(load);
    load->loaded->rows_read += batch->count;
    advance(load, batch->count);
    load->loaded->has_ids |= load->input->ids.count > 0;
    if (batch->info.key_type == EMBTIER_KEY_TEXT) ids_pass(&load->input->ids, &options);
    return cli_engine_ok(
        embtier_loader_add(load->loader, batch->keys, batch->count, rows, &options));
}

/* Keys the batch by row number. The numbers run on from one file to the next. */
static void number_rows(struct load *load)
{
    for (size_t i = 0; i < load->batch.count; i++)
        load->batch.keys[i] = (int64_t)(load->loaded->rows_read + i);
}

static bool load_part(struct load *load, const struct part *part)
{
    struct batch *batch = &load->batch;
    struct input *input = load->input;
    bool is_int8 = part->scale.path, ok = true;
    embtier_call_options options = batch->state;
    options.stored_rows = is_int8 && batch->info.row_type == EMBTIER_INT8;
    if (!load->loaded->has_slots) options.slots = NULL;
    if (!load->keeps_usage || !part->counts.path) options.counts = NULL;
    if (!load->keeps_usage || !part->timestamps.path) options.timestamps = NULL;

    for (uint64_t first = 0; ok && (batch->count = next_count(batch, part, first));
         first += batch->count) {
        number_rows(load);
        input->ids.count = 0;
        ok = (input->read_ids
                  ? input->read_ids(input, part, first, batch->count)
                  : read_list(&part->keys, first, batch->count, batch->keys, VALUE_INT64)) &&
             (is_int8 ? read_int8(load, part, first)
                      : column_read(&part->rows, first, batch->count, batch->rows)) &&
             read_list(&part->counts, first, batch->count, batch->state.counts, VALUE_UINT32) &&
             read_list(&part->timestamps, first, batch->count, batch->state.timestamps,
                       VALUE_UINT64);
        for (size_t slot = 0; ok && options.slots && slot < load->slots.count; slot++)
            ok = read_slot(load, part, first, slot);
        ok = ok && keys_resolve(input, batch, &load->needs_text) &&
             write_batch(load, options.stored_rows ? load->quantized : batch->rows.values, options);
    }
    return ok;
}

/* Loads the rest of a file that has no parts, or stops at a batch that needs a text table. */
static bool load_stream(struct load *load)
{
    struct input *input = load->input;
    struct batch *batch = &load->batch;
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    for (;;) {
        if (!load->needs_text) {
            input->ids.count = 0;
            if (!input->format->read_rows(input, batch->capacity, batch->keys, batch->rows,
                                          &batch->count))
                return false;
        }
        load->needs_text = false;
        if (batch->count == 0) return true;
        if (input->is_numbered) number_rows(load);
        if (!keys_resolve(input, batch, &load->needs_text)) return false;
        if (load->needs_text) return true;
        if (!write_batch(load, batch->rows.values, options)) return false;
    }
}

static bool load_refilled(struct load *load, struct part *part)
{
    while (load->input->format->refill(load->input, part)) {
        if (part->rows.shape.rows == 0) return true;
        if (!load_part(load, part)) return false;
    }
    return false;
}

static bool add_rows(void *context, embtier_loader *loader)
{
    struct load *load = context;
    struct input *input = load->input;
    load->loader = loader;
    if (load->numbered && !keys_add_as_text(load->numbered, loader)) return false;
    for (;;) {
        if (input->format->read_rows && !load_stream(load)) return false;
        if (input->format->refill && !load_refilled(load, input->parts.items)) return false;
        for (size_t i = 0; i < input->parts.count; i++)
            if (!load_part(load, &input->parts.items[i])) return false;
        if (load->needs_text || input->files_opened == input->files.count) return true;
        load->total = 0;
        if (!input_open_next(input)) return false;
    }
}

static bool load_rows(struct load *load, embtier_store *store)
{
    const struct parts *parts = &load->input->parts;
    /* For a repeated word the first row wins, as in gensim. For a repeated key the last row wins,
     * as in the other systems. */
    struct producer producer = {add_rows, load, .has_slots = load->loaded->has_slots,
                                .keeps_first = load->input->has_words};
    for (size_t i = 0; load->keeps_usage && i < parts->count; i++)
        producer.has_usage |= parts->items[i].counts.path || parts->items[i].timestamps.path;
    if (!load_packed(load->batch.table, producer)) return false;
    load->input->text_id_is_odd |= load->needs_text && load->loaded->rows_read > 0;
    return !load->needs_text ||
           (keys_become_text(store, &load->batch, &load->numbered) &&
            load_packed(load->batch.table, producer) && drop_table(store, load->numbered));
}

static void match_slots(struct load *load)
{
    const struct input *input = load->input;
    struct description description = description_of(&load->batch.info);
    struct slots offered = description_slots(&input->description);
    bool shares = input->has_slots && optimizers_share_slots(input->description.optimizer.kind,
                                                             description.optimizer.kind);
    load->slots = description_slots(&description);
    for (size_t slot = 0; slot < load->slots.count; slot++) {
        int source = name_index(offered.names, load->slots.names[slot]);
        load->sources[slot] = shares && offered.names[source] ? source : -1;
        if (shares && load->sources[slot] < 0)
            cli_note("the files lack the slot '%s', so it starts afresh", load->slots.names[slot]);
        if (load->sources[slot] < 0) continue;
        load->loaded->has_slots = true;
        load->total += input->keyed_slots[source].rows;
    }
    for (size_t slot = 0; load->loaded->has_slots && slot < offered.count; slot++)
        if (!load->slots.names[name_index(load->slots.names, offered.names[slot])])
            cli_note("the slot '%s' is left out, for the table's optimizer has none",
                     offered.names[slot]);
}

/* Imports the step only together with the slots. Otherwise Adam would skip the bias correction of
 * new moments. */
static bool take_step(struct load *load, bool keeps_step)
{
    const struct input *input = load->input;
    bool is_stateless = load->slots.count == 0 && description_slots(&input->description).count == 0;
    load->keeps_usage = !keeps_step && (load->loaded->has_slots || is_stateless);
    if (!load->keeps_usage && !(input->step_is_given && !keeps_step)) return true;
    const embtier_optimizer *optimizer = load->batch.info.optimizer;
    if (input->step_is_stale && !input->step_is_given && !input->guessed_optimizer &&
        (optimizers_share_slots(optimizer->kind, EMBTIER_ADAM) || optimizer->lr_decay != 0))
        return REFUSE("%s: the rows were saved again since their export at step %s, and the "
                      "optimizer needs the true step; give optimizer.iterations as --step",
                      input->request->path, cli_count(input->description.step).text);
    return cli_engine_ok(embtier_set_step(load->batch.table, input->description.step));
}

static bool load_table(struct input *input, embtier_store *store, embtier_table **table,
                       bool keeps_step, struct load_result *loaded)
{
    struct load load = {
        .input = input, .loaded = loaded, .total = input->parts.rows + input->word_count};
    *loaded = (struct load_result){0};
    bool ok = batch_init(&load.batch, *table);
    /* This rejects impossible conversions, such as floats into a table of integers. */
    struct description converted = input->description;
    ok = ok && description_set_row_type(&converted, load.batch.info.row_type);
    if (ok) match_slots(&load);
    ok = ok && take_step(&load, keeps_step);
    for (size_t slot = 0; ok && slot < load.slots.count; slot++)
        if (load.sources[slot] >= 0 && input->keyed_slots[load.sources[slot]].items)
            ok = load_keyed_slot(&load, store, slot);
    ok = ok && load_rows(&load, store);
    *table = load.batch.table;
    for (size_t slot = 0; ok && slot < MAX_SLOTS; slot++)
        ok = drop_table(store, load.keyed_slots[slot]);
    batch_free(&load.batch);
    free(load.quantized);
    return ok;
}

bool input_load(struct input *input, embtier_store *store, embtier_table **table,
                struct load_result *loaded_out)
{
    return load_table(input, store, table, false, loaded_out);
}

/* Loads into a scratch table first, which resolves the repeated keys within the input. */
bool input_merge(struct input *input, embtier_store *store, embtier_table *table,
                 struct load_result *loaded_out, uint64_t *keys_out)
{
    struct batch batch;
    embtier_table *fresh = NULL;
    embtier_scan *scan = NULL;
    bool ok = batch_init(&batch, table);
    if (ok) {
        struct description description = description_of(&batch.info);
        description.max_batch = description.max_rows = 0;
        description.admit_after = 1;
        embtier_table_options options = description_options(&description);
        ok = scratch_table(store, &options, MAX_SLOTS, &fresh) &&
             cli_engine_ok(embtier_set_step(fresh, batch.info.step)) &&
             load_table(input, store, &fresh, true, loaded_out) &&
             cli_engine_ok(embtier_scan_open(fresh, &scan));
    }
    batch.state.stored_rows = true;
    struct ids *ids =
        batch.info.key_type == EMBTIER_KEY_TEXT && loaded_out->has_ids ? &input->ids : NULL;
    for (*keys_out = 0; ok; *keys_out += batch.count) {
        cli_progress("Merging", *keys_out, loaded_out->rows_read);
        ok = cli_engine_ok(ids_scan(ids, scan, batch.capacity, batch.keys, batch.rows.values,
                                    &batch.count, &batch.state));
        if (!ok || batch.count == 0) break;
        embtier_call_options options = batch.state;
        if (ids) ids_pass(ids, &options);
        ok = cli_engine_ok(
            embtier_upsert(table, batch.keys, batch.count, batch.rows.values, &options));
    }
    embtier_scan_close(scan);
    batch_free(&batch);
    return ok && drop_table(store, fresh);
}
