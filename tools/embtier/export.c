/* embtier export: writes a table's last commit in another format. The result is staged beside its
 * path, and renamed into place. */
#include "commands.h"
#include "tools/formats/batch.h"
#include "tools/formats/output.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct export
{
    const char *store_path, *table_name, *version, *tensor;
    int row_type;
    bool has_row_type, drops_state, has_dense_rows, skips_damaged, only_changed;
    uint64_t dense_rows, damaged_rows, unnamed_keys;

    struct output output;
    embtier_store *store;
    embtier_scan *scan;
    struct batch batch;
    /* The target store of an export to a store. For other formats, an in-memory store that converts
     * the rows' type, if that is needed. */
    embtier_store *other_store;
    struct batch other;
    /* The files get rows in their stored type, rather than as calls return them. */
    bool writes_stored;
    uint8_t *named; /* Whether each key of the batch has a stored text. */
    char *rows;     /* The batch's converted rows, if other_store converts them. */
};

/* Decides the exported row type, and whether the format can hold the optimizer's state. */
static bool describe(struct export *export)
{
    struct description *description = &export->output.description;
    *description = description_of(&export->batch.info);
    const struct format *format = export->output.format;
    embtier_row_type old = description->row_type,
                     type = export->has_row_type ? (embtier_row_type) export->row_type : old;
    if (row_type_is_plain(type) != row_type_is_plain(old) ||
        (row_type_is_plain(old) && type != old))
        return REFUSE("table '%s' is %s, which an export cannot turn into %s", export->table_name,
                      cli_row_type_name(old), cli_row_type_name(type));
    if (row_type_is_plain(type) && format->traits & FORMAT_NO_PLAIN_ROWS)
        return REFUSE("%s holds no rows of %s; use safetensors or npy", format->name,
                      cli_row_type_name(type));
    description->row_type = type;

    bool is_text = description->key_type == EMBTIER_KEY_TEXT;
    if (is_text && export->output.is_dense)
        return REFUSE("table '%s' has text keys, which are no row numbers; leave --dense out",
                      export->table_name);
    export->output.has_ids = is_text && format->traits & FORMAT_HOLDS_IDS;
    if (is_text && !export->output.has_ids)
        cli_note("%s has only integer keys, so it gets the ids' hashes, as embtier.hash_strings "
                 "gives them; safetensors keeps the ids",
                 format->name);

    bool is_folder = format->traits & FORMAT_FOLDER;
    /* The systems that load folders expect float32, unless the user gives --dtype. */
    export->writes_stored =
        is_folder ? export->has_row_type
                  : !(format->traits & FORMAT_TEXT) &&
                        !(format->traits & FORMAT_WIDENS_BFLOAT16 && type == EMBTIER_BFLOAT16);
    bool holds_slots = !format->holds_state || format->holds_state(&description->optimizer);
    /* Folder formats store slots in the rows' type, and only float32 slots can be exported. */
    if (is_folder && export->writes_stored && type != EMBTIER_FLOAT32) holds_slots = false;
    export->drops_state |= export->output.is_dense || (type == EMBTIER_INT8 && old != EMBTIER_INT8);
    if (!export->drops_state && !holds_slots && export->batch.info.slot_floats > 0) {
        cli_note("%s has no place for this %s state, which is left out; safetensors keeps it",
                 format->name, cli_optimizer_name(description->optimizer.kind));
        export->drops_state = true;
    }
    if (export->drops_state) description_drop_state(description);
    return true;
}

/* Sizes a dense matrix. It has a row for every key from 0, so this refuses keys that look like
 * hashes, which would fill the disk. */
static bool count_dense_rows(struct export *export)
{
    enum { MAX_GAP_FACTOR = 100, FREE_ROWS = 1 << 20 };
    struct batch *batch = &export->batch;
    uint64_t done = 0, rows = export->dense_rows;
    uint64_t limit = export->has_dense_rows ? rows : batch->info.rows * MAX_GAP_FACTOR + FREE_ROWS;
    do {
        cli_progress("Reading keys", done, batch->info.rows);
        if (!cli_engine_ok(embtier_scan_next(export->scan, batch->capacity, batch->keys, NULL,
                                             &batch->count, NULL)))
            return false;
        for (size_t i = 0; i < batch->count; i++, done++) {
            uint64_t key = (uint64_t)batch->keys[i];
            if (key >= limit)
                return REFUSE("key %" PRId64
                              " is no row number for a matrix of up to %s rows; leave "
                              "--dense out to export keys, or set the size with --rows",
                              batch->keys[i], cli_count(limit).text);
            if (key >= rows) rows = key + 1;
        }
    } while (batch->count > 0);
    if (rows > done)
        cli_note("%s of the matrix's rows are of absent keys, and hold their initial values",
                 cli_count(rows - done).text);
    export->output.row_count = rows;
    return true;
}

/* Reads the next batch of a scan, and its ids if the format holds them. */
static bool scan_batch(struct export *export, embtier_scan *scan, void *rows,
                       embtier_call_options options)
{
    struct batch *batch = &export->batch;
    struct ids *ids = export->output.has_ids ? &export->output.ids : NULL;
    options.found = export->named;
    embtier_status status =
        ids_scan(ids, scan, batch->capacity, batch->keys, rows, &batch->count, &options);
    for (size_t i = 0; ids && rows && i < batch->count; i++)
        export->unnamed_keys += !export->named[i];
    if (status != EMBTIER_CORRUPT) return cli_engine_ok(status);
    return REFUSE("%s; --skip-damaged exports the other rows", embtier_last_error());
}

/* Counts the rows in advance if some are left out, because a file's header states their number. */
static bool count_rows(struct export *export)
{
    struct batch *batch = &export->batch;
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    if (export->skips_damaged) options.damaged_rows = &export->damaged_rows;
    options.only_changed = export->only_changed;
    uint64_t done = 0;
    embtier_scan *scan = NULL;
    bool ok = cli_engine_ok(embtier_scan_open(batch->table, &scan));
    for (bool more = true; more && ok; done += batch->count) {
        cli_progress("Checking", done, batch->info.rows);
        ok = scan_batch(export, scan, NULL, options);
        more = batch->count > 0;
    }
    embtier_scan_close(scan);
    export->output.row_count = done;
    if (ok && export->damaged_rows)
        cli_note("damaged rows left out: %s; 'embtier verify' says more",
                 cli_count(export->damaged_rows).text);
    return ok;
}

static bool open_other(struct export *export, const char *path)
{
    struct description description = export->output.description;
    if (!path) description_drop_state(&description);
    if (!path) description.key_type = EMBTIER_KEY_INT64;
    embtier_table_options table_options = description_options(&description);
    embtier_store_options options;
    embtier_table *table;
    return transfer_store_options(path, &description, &options) &&
           cli_engine_ok(embtier_open(&options, &export->other_store)) &&
           cli_engine_ok(embtier_table_create(export->other_store,
                                              path ? export->output.name : export->table_name,
                                              &table_options, &table)) &&
           cli_engine_ok(embtier_set_step(table, description.step)) &&
           batch_init(&export->other, table);
}

static void add_field(struct output *output, struct output_field field)
{
    output->fields[output->field_count++] = field;
}

static void list_fields(struct export *export)
{
    struct output *output = &export->output;
    const struct batch *batch = &export->batch;
    const embtier_table_info *info = export->other_store ? &export->other.info : &batch->info;
    bool is_int8 = export->writes_stored && info->row_type == EMBTIER_INT8;
    size_t dim = info->dim,
           row_bytes = export->writes_stored ? info->stored_bytes : batch->rows.row_bytes;
    size_t slot_floats = export->drops_state ? 0 : batch->info.slot_floats;
    enum value_type type =
        is_int8 ? VALUE_UINT8
        : export->writes_stored
            ? (enum value_type)name_index(value_names, cli_row_type_name(info->row_type))
            : batch->rows.type;
    if (export->other_store) export->rows = cli_allocate(batch->capacity, row_bytes);
    const char *rows = export->rows ? export->rows : batch->rows.values;
    output->keys = (struct output_field){
        "keys", batch->info.key_type == EMBTIER_KEY_UINT64 ? VALUE_UINT64 : VALUE_INT64,
        0,      (char *)batch->keys,
        8,      0};
    output->rows = (struct output_field){"rows", type, dim, rows, row_bytes, 0};
    output->slots = (struct output_field){
        "slots", VALUE_FLOAT32, slot_floats, (char *)batch->state.slots, 4 * slot_floats, 0};
    /* Timestamps are exported as signed, because PyTorch barely supports unsigned types. They are
     * below 2^56. */
    output->timestamps =
        (struct output_field){"timestamps", VALUE_INT64, 0, (char *)batch->state.timestamps, 8, 0};

    if (!output->is_dense) add_field(output, output->keys);
    if (output->has_ids && output->format->traits & FORMAT_ARRAYS) {
        output->id_ends = cli_allocate(batch->capacity, sizeof *output->id_ends);
        add_field(output,
                  (struct output_field){"id_ends", VALUE_INT64, 0, (char *)output->id_ends, 8, 0});
    }
    if (export->tensor) output->rows.name = export->tensor;
    add_field(output, output->rows);
    if (is_int8)
        add_field(output, (struct output_field){"scale", VALUE_FLOAT32, 0, rows + row_bytes - 8,
                                                row_bytes, 0});
    if (is_int8)
        add_field(output, (struct output_field){"bias", VALUE_FLOAT32, 0, rows + row_bytes - 4,
                                                row_bytes, 0});
    if (export->drops_state) return;
    if (slot_floats > 0) add_field(output, output->slots);
    add_field(output,
              (struct output_field){"counts", VALUE_UINT32, 0, (char *)batch->state.counts, 4, 0});
    add_field(output, output->timestamps);
}

/* Converts a batch by passing it through an in-memory table of the new type, so that the rounding
 * is the engine's own. A row's key there is its position in the batch. */
static bool convert(struct export *export)
{
    const struct batch *batch = &export->batch;
    struct batch *other = &export->other;
    size_t row_bytes = export->output.rows.row_bytes;
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.stored_rows = export->writes_stored;
    for (size_t first = 0, count; first < batch->count; first += count) {
        count = batch->count - first < other->capacity ? batch->count - first : other->capacity;
        const char *rows = (char *)batch->rows.values + first * batch->rows.row_bytes;
        embtier_scan *scan = NULL;
        for (size_t i = 0; i < count; i++) other->keys[i] = (int64_t)i;
        embtier_status status = embtier_upsert(other->table, other->keys, count, rows, NULL);
        /* Repeat the failing call with the true keys, so that its message names the right row. */
        if (status == EMBTIER_INVALID)
            embtier_upsert(other->table, batch->keys + first, count, rows, NULL);
        if (status == EMBTIER_OK) status = embtier_scan_open(other->table, &scan);
        if (status == EMBTIER_OK)
            status = embtier_scan_next(scan, other->capacity, other->keys, other->rows.values,
                                       &other->count, &options);
        embtier_scan_close(scan);
        if (!cli_engine_ok(status)) return false;
        for (size_t i = 0; i < other->count; i++)
            if ((size_t)other->keys[i] < count)
                memcpy(export->rows + (first + (size_t)other->keys[i]) * row_bytes,
                       (char *)other->rows.values + i * row_bytes, row_bytes);
    }
    return true;
}

static bool read_batch(struct export *export, uint64_t done, const embtier_call_options *options)
{
    struct batch *batch = &export->batch;
    if (!export->output.is_dense)
        return scan_batch(export, export->scan, batch->rows.values, *options);
    for (batch->count = 0; batch->count < batch->capacity && done < export->output.row_count;)
        batch->keys[batch->count++] = (int64_t)done++;
    return cli_engine_ok(
        embtier_lookup(batch->table, batch->keys, batch->count, batch->rows.values, NULL));
}

/* Writes the rows to the loader of a store, or to the files if that is NULL. */
static bool write_rows(struct export *export, bool converts, embtier_loader *loader)
{
    const struct batch *batch = &export->batch;
    embtier_call_options options = batch->state;
    options.stored_rows = export->writes_stored && !converts;
    options.only_changed = export->only_changed;
    if (export->drops_state) options.slots = NULL, options.counts = NULL, options.timestamps = NULL;
    uint64_t done = 0, damaged_rows = 0;
    if (export->skips_damaged) options.damaged_rows = &damaged_rows;
    bool ok;
    while ((ok = read_batch(export, done, &options)) && batch->count > 0) {
        embtier_call_options writing = options;
        ids_pass(&export->output.ids, &writing);
        ok = loader ? cli_engine_ok(embtier_loader_add(loader, batch->keys, batch->count,
                                                       batch->rows.values, &writing))
                    : (!converts || convert(export)) && output_write(&export->output, batch->count);
        if (!ok) break;
        cli_progress("Exporting", done += batch->count, export->output.row_count);
    }
    cli_progress_wait("Syncing");
    return ok && (done == export->output.row_count ||
                  REFUSE("the table gave %s of its %s rows; run 'embtier verify'",
                         cli_count(done).text, cli_count(export->output.row_count).text));
}

static bool add_rows(void *context, embtier_loader *loader)
{
    struct export *export = context;
    return write_rows(export, export->other.info.row_type != export->batch.info.row_type, loader);
}

static bool write_store(struct export *export)
{
    struct producer producer = {add_rows, export, .has_slots = !export->drops_state,
                                .has_usage = !export->drops_state};
    if (!open_other(export, export->output.staged) || !load_packed(export->other.table, producer))
        return false;
    embtier_store *store = export->other_store;
    export->other_store = NULL;
    cli_progress_wait("Committing");
    return cli_engine_ok(embtier_close(store));
}

static bool write_all(struct export *export)
{
    struct output *output = &export->output;
    const struct format *format = output->format;
    embtier_row_type type = output->description.row_type;
    bool is_narrow = type != EMBTIER_FLOAT32 && !row_type_is_plain(type);
    bool converts = type != export->batch.info.row_type ||
                    (output->is_dense && is_narrow && export->writes_stored);
    if (format->traits & FORMAT_STORE) return write_store(export);
    if (converts && !open_other(export, NULL)) return false;
    list_fields(export);
    return output_close(output, format->begin_export(output) &&
                                    write_rows(export, converts, NULL) &&
                                    (!format->end_export || format->end_export(output)));
}

static bool check_target(const struct export *export)
{
    const struct format *format = export->output.format;
    const char *path = export->output.target;
    struct stat status;
    if (format->traits & FORMAT_STORE)
        return cli_is_absent_or_empty(path) ||
               (stat(path, &status) == 0
                    ? REFUSE("'%s' exists; a new store needs a new or empty folder", path)
                    : REFUSE("cannot write '%s': %s", path, strerror(errno)));
    bool is_folder = format->traits & FORMAT_FOLDER;
    return stat(path, &status) != 0 ||
           (is_folder ? S_ISDIR(status.st_mode) : S_ISREG(status.st_mode)) ||
           REFUSE("'%s' exists and is not a %s, which %s needs", path,
                  is_folder ? "folder" : "regular file", format->name);
}

static bool run(struct export *export)
{
    struct output *output = &export->output;
    embtier_store_options options;
    embtier_table *table;
    if (!check_target(export) || !transfer_store_options(export->store_path, NULL, &options))
        return false;
    options.readonly = true;
    options.version = export->version;
    cli_progress_wait("Opening");
    if (!cli_engine_ok(embtier_open(&options, &export->store)) ||
        !cli_engine_ok(embtier_check_unattached(export->store, output->target)) ||
        !cli_engine_ok(embtier_table_open(export->store, export->table_name, &table)) ||
        !batch_init(&export->batch, table) || !describe(export) ||
        !cli_engine_ok(embtier_scan_open(table, &export->scan)))
        return false;
    output->row_count = export->batch.info.rows;
    export->named = cli_allocate(export->batch.capacity, 1);
    return (!(export->skips_damaged || export->only_changed) || count_rows(export)) &&
           (!output->is_dense || count_dense_rows(export)) &&
           (output->staged = cli_stage(output->target)) && write_all(export) &&
           cli_publish(/*replaces=*/!(output->format->traits & FORMAT_STORE),
                       output->format->traits & FORMAT_FOLDER ? output->names[KEYS_FILE] : NULL);
}

static int report(const struct export *export)
{
    const struct output *output = &export->output;
    const struct description *table = &output->description;
    bool has_slots = description_slots(table).count > 0;
    const char *type =
        export->writes_stored ? cli_row_type_name(table->row_type) : value_names[output->rows.type];
    if (export->unnamed_keys > 0)
        cli_note("%s of the keys were stored as hashes, without their ids; each is exported as 8 "
                 "bytes that have that hash",
                 cli_count(export->unnamed_keys).text);
    if (cli_json) {
        const struct cli_field fields[] = {
            {"store", cli_json_text(export->store_path)},
            {"table", cli_json_text(export->table_name)},
            {"file", cli_json_text(output->target)},
            {"format", json_string(output->format->name)},
            {"rows", cli_json_count(output->row_count)},
            {"damaged_rows", cli_json_count(export->damaged_rows)},
            {"dim", cli_json_count(table->dim)},
            {"dtype", json_string(type)},
            {"key_type", json_string(cli_key_type_name(table->key_type))},
            {"ids", json_boolean(output->has_ids)},
            {"optimizer", json_string(cli_optimizer_name(table->optimizer.kind))},
            {"slots", json_boolean(has_slots)},
            {"step", cli_json_count(table->step)},
            {0}};
        return cli_print_json(cli_json_object(fields));
    }
    cli_progress_end();
    printf("Exported %s row%s of %u %s as %s", cli_count(output->row_count).text,
           output->row_count == 1 ? "" : "s", table->dim, type, output->format->name);
    if (has_slots)
        printf(", with %s state at step %s", cli_optimizer_name(table->optimizer.kind),
               cli_count(table->step).text);
    putchar('\n');
    return CLI_OK;
}

static void check_usage(struct export *export)
{
    const char *path = export->output.target, *slash = strrchr(path, '/'),
               *file = slash ? slash + 1 : path;
    if (strcmp(path, "-") == 0)
        cli_usage_error("an export is not written in order, so it needs a file, not -");
    const struct format *format = export->output.format;
    if (!format)
        format =
            *file && !strchr(file, '.') ? format_named("safetensors") : format_of_extension(file);
    export->output.format = format;
    if (!format || !(format->begin_export || format->traits & FORMAT_STORE))
        cli_usage_error(
            "name the file .safetensors, .npy, .parquet, .csv, .tsv or .jsonl, or give --format");
    export->output.is_dense |= export->has_dense_rows;
    if (export->output.is_dense && !(format->traits & FORMAT_ARRAYS))
        cli_usage_error("a dense matrix is written as %s",
                        format_names_with(FORMAT_ARRAYS, "or").text);
    if (export->output.is_dense && export->skips_damaged)
        cli_usage_error("a dense matrix has no way to leave a row out; run 'embtier repair' first");
    if (export->output.is_dense && export->only_changed)
        cli_usage_error("a dense matrix has every row; give --dense or --only-changed, not both");
    if (export->tensor && !(export->output.is_dense && format == format_named("safetensors")))
        cli_usage_error("--tensor is for a dense matrix in safetensors");
    if (export->output.slot_prefix && !(format->traits & FORMAT_NAMES_SLOTS))
        cli_usage_error("--slot-prefix is for %s",
                        format_names_with(FORMAT_NAMES_SLOTS, "and").text);
    if (export->output.name && !(format->traits & FORMAT_NAMES_TABLE))
        cli_usage_error("--name is for %s", format_names_with(FORMAT_NAMES_TABLE, "and").text);
    if (export->has_row_type && format->refused_row_types >> export->row_type & 1)
        cli_usage_error("%s holds no rows of %s; use safetensors, npy or embtier", format->name,
                        cli_row_type_name(export->row_type));
}

int export_main(int argc, char **argv)
{
    static struct export export;
    int format = -1;
    struct output *output = &export.output;
    const struct cli_flag flags[] = {
        {"format", "F",
         "safetensors, npy, parquet, csv, tsv, jsonl, word2vec,\n"
         "word2vec-binary or glove, a file; tfra, hugectr or\n"
         "dynamicemb, a folder; or embtier, a new store (default: by\n"
         "FILE's ending, and with none safetensors)",
         .choices = format_names(), .choice = &format},
        VERSION_FLAG(&export.version),
        {"no-state", NULL,
         "leave out the optimizer, its slots, the step, and each\nrow's count and timestamp",
         .on = &export.drops_state},
        {"dtype", "T", "float32, float16, bfloat16, or int8, which has no state",
         .choices = embtier_names(EMBTIER_LIST_ROW_TYPES), .choice = &export.row_type,
         .given = &export.has_row_type},
        {"dense", NULL, "a matrix with key i in row i, and no keys or state",
         .on = &output->is_dense},
        {"rows", "N", "such a matrix of N rows (default: to the largest key)",
         .count = &export.dense_rows, .max = 1e12, .given = &export.has_dense_rows},
        {"tensor", "NAME", "that matrix's name in safetensors (default: rows)",
         .text = &export.tensor},
        {"only-changed", NULL, "of an attached table, only the rows that were written",
         .on = &export.only_changed},
        {"skip-damaged", NULL, "leave out the rows that are damaged, and say how many",
         .on = &export.skips_damaged},
        {"name", "NAME", "of the variable or table there (default: TABLE)", .text = &output->name},
        {"slot-prefix", "P",
         "tfra: a slot's variable is P_SLOT (default: as TFRA's\nKeras layer has it for NAME "
         "LAYER-parameter, else NAME)",
         .text = &output->slot_prefix},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "STORE TABLE FILE [--format F]",
        .about =
            "Writes a table's last commit in another format, with as much of its state as that\n"
            "holds. FILE appears whole or not at all. It may run beside the writer.",
        .examples =
            "  embtier export /data/model users users.safetensors\n"
            "  embtier export /data/model tokens tokens.npy --dense\n"
            "  embtier export /data/model users ckpt/ --format tfra --name users-parameter\n"
            "  embtier export /data/model users /data/serving --format embtier --dtype int8\n",
        .flags = flags,
        .operand_count = 3};
    char **operands = cli_parse(&usage, argc, argv);
    export.store_path = operands[0];
    export.table_name = operands[1];
    output->target = operands[2];
    if (format >= 0) output->format = formats[format];
    check_usage(&export);
    if (!output->name) output->name = export.table_name;
    signal(SIGXFSZ, SIG_IGN); /* A file size limit then fails the write, as a full disk does. */

    int status = run(&export) ? report(&export) : CLI_FAILED;
    batch_free(&export.batch);
    batch_free(&export.other);
    free(export.named);
    free(export.rows);
    free(output->id_ends);
    ids_free(&output->ids);
    embtier_abandon(export.other_store);
    embtier_abandon(export.store);
    return status;
}
