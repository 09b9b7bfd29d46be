/* embtier import: loads a table from another system's files, in one commit. A new store is staged
 * beside its path, and renamed into place. */
#include "commands.h"
#include "tools/formats/batch.h"
#include "tools/formats/input.h"

#include <inttypes.h>
#include <signal.h>

struct import {
    const char *store;
    struct input_request request;
    const char *initializer;
    int row_type;
    double lr;
    uint64_t step, seed, max_batch, admit_after;
    bool has_row_type, has_lr, has_step, has_seed, has_max_batch, has_admit_after;
    bool replaces, merges, forces;

    struct input input;
    struct description description; /* The target table's description. */
    bool uses_existing, replaced;
    struct load_result loaded;
    uint64_t keys, rows, pruned_rows;
};

static bool has_table_flags(const struct import *import)
{
    return import->request.optimizer || import->initializer || import->has_row_type ||
           import->has_lr || import->has_seed || import->has_max_batch || import->has_admit_after;
}

/* Applies the flags on top of the description that the files provide. */
static bool describe(const struct import *import, struct description *description)
{
    if (import->has_row_type) {
        /* Rows of this type cannot be trained, so optimizer state would only waste space. */
        if (!row_type_info(import->row_type).trained &&
            import->row_type != (int)description->row_type)
            description_drop_state(description);
        if (!description_set_row_type(description, import->row_type)) return false;
    }
    if (import->request.optimizer)
        description_set_optimizer(description, import->request.optimizer);
    if (import->initializer) description_set_initializer(description, import->initializer);
    if (import->has_lr) description->optimizer.lr = import->lr;
    if (import->has_seed) description->seed = import->seed;
    if (import->has_max_batch) description->max_batch = import->max_batch;
    if (import->has_admit_after) description->admit_after = (uint32_t)import->admit_after;
    description->has_seed |= import->has_seed;
    return true;
}

static bool check_existing(const struct import *import, const embtier_table_info *info)
{
    if (info->rows > 0 && !import->merges)
        return REFUSE("table '%s' exists, with %s rows; give --replace to put the import in its "
                      "place, or --merge to add to it",
                      info->name, cli_count(info->rows).text);
    if (has_table_flags(import))
        return REFUSE("table '%s' exists, and keeps its options; leave them out, or give --replace",
                      info->name);
    return info->dim == import->description.dim ||
           REFUSE("table '%s' has a dim of %u, but the rows of %s have %u values", info->name,
                  info->dim, import->request.path, import->description.dim);
}

static bool fill(struct import *import, embtier_store *store)
{
    const char *name = import->request.table;
    embtier_table *table;
    embtier_table_info info = {0}, old = {0};
    bool exists = embtier_table_open(store, name, &table) == EMBTIER_OK;
    import->uses_existing = exists && !import->replaces;
    import->replaced = exists && import->replaces;
    if (import->replaced && !cli_engine_ok(embtier_get_table_info(table, &old, sizeof old)))
        return false;
    if (import->uses_existing) {
        if (!cli_engine_ok(embtier_get_table_info(table, &info, sizeof info)) ||
            !check_existing(import, &info))
            return false;
    } else {
        embtier_table_options options = description_options(&import->description);
        if ((exists && !drop_table(store, table)) ||
            !cli_engine_ok(embtier_table_create(store, name, &options, &table)))
            return false;
    }

    bool merges = info.rows > 0;
    if (merges && import->has_step && !cli_engine_ok(embtier_set_step(table, import->step)))
        return false;
    if (!(merges ? input_merge(&import->input, store, table, &import->loaded, &import->keys)
                 : input_load(&import->input, store, table, &import->loaded)) ||
        !cli_engine_ok(embtier_get_table_info(table, &info, sizeof info)))
        return false;
    if (import->replaced && !import->forces &&
        !cli_engine_ok(embtier_check_replacement(&old, &info, import->loaded.nonfinite_rows,
                                                 import->loaded.first_nonfinite_key)))
        return false;
    import->description = description_of(&info);
    import->rows = info.rows;
    embtier_stats stats;
    if (!cli_engine_ok(embtier_get_stats(store, &stats, sizeof stats))) return false;
    import->pruned_rows = stats.pruned_rows;
    if (!merges) import->keys = info.rows + stats.pruned_rows;
    return true;
}

/* Commits, and keeps the store as it was before as a version. */
static bool commit_replacement(embtier_store *store)
{
    embtier_tag_options options;
    embtier_tag_options_init(&options, sizeof options);
    options.before = true;
    cli_progress_wait("Committing");
    return cli_engine_ok(embtier_tag(store, PREVIOUS_VERSION, &options));
}

static bool run(struct import *import)
{
    if (!input_open(&import->input, &import->request)) return false;
    import->description = import->input.description;
    import->input.step_is_given = import->has_step;
    if (import->has_step) import->input.description.step = import->step;

    embtier_store_options options;
    embtier_store *store;
    bool is_new = cli_is_absent_or_empty(import->store);
    if (!describe(import, &import->description) ||
        !transfer_store_options(import->store, &import->description, &options) ||
        (is_new && !(options.path = cli_stage(import->store))))
        return false;
    cli_progress_wait("Opening");
    if (!cli_engine_ok(embtier_open(&options, &store))) return false;
    if (!fill(import, store) || (import->replaced && !commit_replacement(store))) {
        embtier_abandon(store);
        return false;
    }
    cli_progress_wait("Committing");
    return cli_engine_ok(embtier_close(store)) &&
           (!is_new || cli_publish(/*replaces=*/false, NULL));
}

/* Prints notes on guesses and losses that could otherwise degrade the model silently. */
static void explain(const struct import *import)
{
    const struct input *input = &import->input;
    const struct load_result *loaded = &import->loaded;
    const struct description *table = &import->description;
    const char *optimizer = cli_optimizer_name(table->optimizer.kind);
    const struct part *part = input->parts.count ? input->parts.items : NULL;
    if (part && input->guessed_dim)
        cli_note(
            "the files record no dim or types; as %s keys and %s values their sizes give a dim of "
            "%u, which --dim would check",
            value_names[part->keys.type], value_names[part->rows.type], table->dim);
    if (part && part->rows.type == VALUE_FLOAT64 && table->row_type != EMBTIER_FLOAT64 &&
        !import->has_row_type)
        cli_note("float64 values were rounded to %s; --dtype float64 keeps them, in a table that "
                 "cannot be trained",
                 cli_row_type_name(table->row_type));
    if (input->has_slots && !loaded->has_slots)
        cli_note("the files' %s state was left out, for the table's optimizer is %s",
                 cli_optimizer_name(input->description.optimizer.kind), optimizer);
    if (loaded->has_slots && input->guessed_optimizer && !import->uses_existing &&
        !import->request.optimizer && !import->has_lr)
        cli_note(
            "the slots are those of %s, whose options the files lack, so lr is %g and the rest are "
            "Keras's defaults; --optimizer %s,lr=... sets them",
            optimizer, table->optimizer.lr, optimizer);
    if (loaded->has_slots && table->step == 0 && input->guessed_optimizer && !import->has_step &&
        optimizers_share_slots(table->optimizer.kind, EMBTIER_ADAM))
        cli_note("the files lack the step, which Adam's bias correction needs; give "
                 "optimizer.iterations as --step");
    if (loaded->rows_read > import->keys)
        cli_note("%s of the rows repeated a %s row was kept",
                 cli_count(loaded->rows_read - import->keys).text,
                 input->words ? "word, whose first" : "key, whose last");
    if (import->pruned_rows > 0)
        cli_note("%s rows were pruned, because the table's max_rows is %s",
                 cli_count(import->pruned_rows).text, cli_count(table->max_rows).text);
    if (loaded->nonfinite_rows > 0)
        cli_note("NaN or infinity is in %s of the rows, first in that of key %" PRId64,
                 cli_count(loaded->nonfinite_rows).text, loaded->first_nonfinite_key);
}

static int report(const struct import *import)
{
    const struct description *table = &import->description;
    explain(import);
    if (cli_json) {
        const struct cli_field fields[] = {
            {"store", cli_json_text(import->store)},
            {"table", cli_json_text(import->request.table)},
            {"file", cli_json_text(import->request.path)},
            {"format", json_string(import->input.format->name)},
            {"rows", cli_json_count(import->keys)},
            {"table_rows", cli_json_count(import->rows)},
            {"duplicates", cli_json_count(import->loaded.rows_read - import->keys)},
            {"nonfinite_rows", cli_json_count(import->loaded.nonfinite_rows)},
            {"kept_version", cli_json_text(import->replaced ? PREVIOUS_VERSION : NULL)},
            {"dim", cli_json_count(table->dim)},
            {"dtype", json_string(cli_row_type_name(table->row_type))},
            {"optimizer", json_string(cli_optimizer_name(table->optimizer.kind))},
            {"slots", json_boolean(import->loaded.has_slots)},
            {"step", cli_json_count(table->step)},
            {0}};
        return cli_print_json(cli_json_object(fields));
    }
    cli_progress_end();
    printf("Imported %s row%s of %u %s from %s", cli_count(import->keys).text,
           import->keys == 1 ? "" : "s", table->dim, cli_row_type_name(table->row_type),
           import->input.format->name);
    const struct input *input = &import->input;
    if (input->parts.count && !input->parts.items->keys.path && !input->words)
        printf(", keyed by row number");
    if (import->loaded.has_slots)
        printf(", with %s state at step %s", cli_optimizer_name(table->optimizer.kind),
               cli_count(table->step).text);
    putchar('\n');
    if (import->replaced)
        printf("The old table is kept in the version '" PREVIOUS_VERSION "'.\n"
               "  To bring it back:   embtier rollback STORE --table TABLE\n"
               "  To free its space:  embtier tag STORE " PREVIOUS_VERSION " --delete\n");
    return CLI_OK;
}

static void check_usage(const struct import *import)
{
    const struct input_request *request = &import->request;
    if (request->format && request->format->traits & FORMAT_STORE)
        cli_usage_error(
            "a store is not imported; export its table as safetensors, and import that");
    if (import->replaces && import->merges) cli_usage_error("give --replace or --merge, not both");
    if (!!request->keys + !!request->words + request->is_dense > 1)
        cli_usage_error("give only one of --keys, --words and --dense");
    if (value_is_float(request->key_type))
        cli_usage_error("--key-type is an integer type, such as int32 or int64");
    struct description unused = description_default();
    if (request->optimizer) description_set_optimizer(&unused, request->optimizer);
    if (import->initializer) description_set_initializer(&unused, import->initializer);
}

int import_main(int argc, char **argv)
{
    struct import import = {.request = {.key_type = VALUE_OTHER, .value_type = VALUE_OTHER}};
    struct input_request *request = &import.request;
    int format = -1;
    const struct cli_flag flags[] = {
        {"format", "F", "{list} (default: as found)", .choices = format_names(), .choice = &format,
         .listed = format_import_labels()},
        {"dim", "D", "refuse rows of any other length", .count = &request->dim, .min = 1,
         .max = EMBTIER_MAX_DIM},
        {"name", "NAME", "the variable or tensor, where there are several", .text = &request->name},
        {"keys", "NAME|FILE", "npy, safetensors: the array or .npy file of keys",
         .text = &request->keys},
        {"words", "FILE", "npy, safetensors: text ids, one a line for each row",
         .text = &request->words},
        {"dense", NULL, "npy, safetensors: key rows by number, ignoring any keys",
         .on = &request->is_dense},
        {"integer-words", NULL, "each word is an integer, and is itself the key",
         .on = &request->has_integer_words},
        {"key-type", "T", "of raw files: int64 (default), int32, uint32", .choices = value_names,
         .choice = &request->key_type},
        {"value-type", "T",
         "of raw files: float32 (default), float16, bfloat16,\nfloat64, int32, int64",
         .choices = value_names, .choice = &request->value_type},
        {"no-state", NULL, "leave out the optimizer, its slots and the step",
         .on = &request->drops_state},
        {"dtype", "T",
         "the table's: float32, float16, bfloat16, int8, int64,\nfloat64 (default: the file's; "
         "float32 for float64)",
         .choices = embtier_names(EMBTIER_LIST_ROW_TYPES), .choice = &import.row_type,
         .given = &import.has_row_type},
        {"optimizer", "O",
         "{list}, with any options: adam,lr=0.01,eps=1e-7,amsgrad\n"
         "(default: the one whose state the files hold, or sgd)",
         .text = &request->optimizer, .listed = embtier_names(EMBTIER_LIST_OPTIMIZERS)},
        {"lr", "X", "the optimizer's learning rate", .real = &import.lr, .given = &import.has_lr},
        {"step", "N", "the steps taken so far", .count = &import.step, .given = &import.has_step},
        {"initializer", "I", "for absent keys: {list}, with any options: normal,std=0.05",
         .text = &import.initializer, .listed = embtier_names(EMBTIER_LIST_INITIALIZERS),
         .listed_default = "normal"},
        {"seed", "N", "the initializer's (default: from the table's name)", .count = &import.seed,
         .given = &import.has_seed},
        {"max-batch", "N", "the most keys in a training step", .count = &import.max_batch,
         .given = &import.has_max_batch},
        {"admit-after", "N", "the applies before an absent key gets a row",
         .count = &import.admit_after, .min = 1, .max = UINT32_MAX,
         .given = &import.has_admit_after},
        {"replace", NULL,
         "put the import in the place of a table of that name,\nwhich is kept in the version "
         "'" PREVIOUS_VERSION "'",
         .on = &import.replaces},
        FORCE_FLAG(&import.forces),
        {"merge", NULL, "add to such a table, overwriting rows of the same keys",
         .on = &import.merges},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "STORE TABLE FILE [--format F] [--dim D]",
        .about =
            "Brings a table in from another system's file or folder, whole or not at all. STORE\n"
            "is made if it is absent. Words become keys as by embtier.hash_strings. Word\n"
            "vectors may be gzip data, and - reads them from standard input.",
        .examples =
            "  embtier import /data/model words glove.840B.300d.txt.gz\n"
            "  embtier import /data/model users ckpt/ --dim 64 --lr 0.01 --step 52000\n"
            "  embtier import /data/model items 0_sparse_2000.model --format hugectr --dim 16\n"
            "  embtier import /data/model items rows.npy --keys keys.npy --optimizer adagrad\n"
            "  embtier import /data/model tokens model.safetensors --name wte.weight\n",
        .flags = flags,
        .operand_count = 3,
        .list_columns = 56};
    char **operands = cli_parse(&usage, argc, argv);
    import.store = operands[0];
    request->table = operands[1];
    request->path = operands[2];
    if (format >= 0) request->format = formats[format];
    check_usage(&import);
    signal(SIGXFSZ, SIG_IGN); /* A file size limit then fails the write, as a full disk does. */
    int status = run(&import) ? report(&import) : CLI_FAILED;
    input_close(&import.input);
    return status;
}
