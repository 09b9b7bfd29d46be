/* Turns the ids or integers that an input delivers into the keys of the table that they go to. */
#include "keys.h"

#include <ctype.h>

bool keys_resolve(struct input *input, struct batch *batch, bool *needs_text_out)
{
    struct ids *ids = &input->ids;
    bool is_text = batch->info.key_type == EMBTIER_KEY_TEXT;
    bool is_unsigned = input->description.key_type == EMBTIER_KEY_UINT64 ||
                       (input->parts.count && input->parts.items->keys.type == VALUE_UINT64);
    /* The integers of a text table's export are hashes already. */
    if (ids->count == 0 && is_text && input->description.key_type != EMBTIER_KEY_TEXT &&
        !input->request->has_hashes)
        ids_spell(ids, batch->keys, batch->count, is_unsigned);
    for (size_t i = 0; is_unsigned && i < batch->count; i++)
        input->has_large_key |= batch->keys[i] < 0;
    if (ids->count == 0) return true;
    if (!cli_engine_ok(embtier_keys_of_ids(batch->info.key_type, ids->bytes, ids->offsets,
                                           ids->count, batch->keys)))
        return false;
    if (is_text) return true;

    size_t first_text = ids_first_text(ids, batch->keys), bytes;
    if (first_text == ids->count) return true;
    const char *id = ids_at(ids, first_text, &bytes);
    if (!input->has_text_id)
        snprintf(input->first_text_id, sizeof input->first_text_id, "%.*s", (int)bytes, id);
    input->has_text_id = true;
    input->text_id_is_odd |= first_text > 0 || isdigit((unsigned char)*input->first_text_id);
    *needs_text_out = input->guesses_key_type;
    return true;
}

struct copy {
    embtier_table *from;
    bool spells_keys;
};

static bool copy_rows(void *context, embtier_loader *loader)
{
    const struct copy *copy = context;
    struct batch batch;
    struct ids ids = {0};
    embtier_scan *scan = NULL;
    embtier_call_options reading;
    embtier_call_options_init(&reading, sizeof reading);
    reading.stored_rows = true;
    bool ok = batch_init(&batch, copy->from) && cli_engine_ok(embtier_scan_open(copy->from, &scan));
    while (ok &&
           (ok = cli_engine_ok(embtier_scan_next(scan, batch.capacity, batch.keys,
                                                 batch.rows.values, &batch.count, &reading))) &&
           batch.count > 0) {
        embtier_call_options writing = reading;
        if (copy->spells_keys) ids_spell(&ids, batch.keys, batch.count, false);
        ids_pass(&ids, &writing);
        ok = cli_engine_ok(embtier_loader_add(loader, copy->spells_keys ? NULL : batch.keys,
                                              batch.count, batch.rows.values, &writing));
    }
    embtier_scan_close(scan);
    ids_free(&ids);
    batch_free(&batch);
    return ok;
}

bool keys_become_text(embtier_store *store, struct batch *batch, embtier_table **numbered_out)
{
    char name[EMBTIER_MAX_NAME_BYTES + 1];
    snprintf(name, sizeof name, "%s", batch->info.name);
    embtier_table_info *info = &batch->info;
    if (!cli_engine_ok(embtier_get_table_info(batch->table, info, sizeof *info))) return false;
    struct description description = description_of(info), aside = description;
    description_drop_state(&aside);
    description.key_type = EMBTIER_KEY_TEXT;
    embtier_table_options options = description_options(&description),
                          aside_options = description_options(&aside);
    struct copy copy = {batch->table, .spells_keys = false};
    return (info->rows == 0 ||
            (scratch_table(store, &aside_options, MAX_SLOTS, numbered_out) &&
             load_packed(*numbered_out, (struct producer){copy_rows, .context = &copy}))) &&
           drop_table(store, batch->table) &&
           cli_engine_ok(embtier_table_create(store, name, &options, &batch->table)) &&
           cli_engine_ok(embtier_set_step(batch->table, description.step)) &&
           cli_engine_ok(embtier_get_table_info(batch->table, info, sizeof *info));
}

bool keys_add_as_text(embtier_table *numbered, embtier_loader *loader)
{
    return copy_rows(&(struct copy){numbered, .spells_keys = true}, loader);
}
