/* embtier import: loads a table from another system's files, in one commit. A new store is staged
 * beside its path, and renamed into place. */
#include "commands.h"
#include "tools/formats/batch.h"
#include "tools/formats/input.h"

#include <signal.h>
#include <strings.h>

struct import {
    const char *store;
    struct input_request request;
    const char *initializer;
    int row_type;
    double lr;
    uint64_t step, seed, max_batch, admit_after, max_rows, expire_after;
    embtier_key_type key_type;
    bool has_key_type, has_max_rows, has_expire_after;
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
           import->has_lr || import->has_seed || import->has_max_batch || import->has_admit_after ||
           import->has_max_rows || import->has_expire_after;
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
    /* Other systems' files do not say what an absent key reads as, and a random row would pass for
     * a trained one. */
    if (!description->has_initializer) description_set_initializer(description, "constant");
    if (import->has_key_type) description->key_type = import->key_type;
    if (import->has_max_rows) description->max_rows = import->max_rows;
    if (import->has_expire_after) description->expire_after = import->expire_after;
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
    if (import->has_key_type &&
        import->request.wants_text != (info->key_type == EMBTIER_KEY_TEXT) &&
        !import->request.has_hashes)
        return REFUSE("table '%s' exists, and has %s keys; give --replace for one with %s keys",
                      info->name, cli_key_type_name(info->key_type),
                      cli_key_type_name(import->key_type));
    return info->dim == import->description.dim ||
           REFUSE("table '%s' has a dim of %u, but the rows of %s have %u values", info->name,
                  info->dim, import->request.path, import->description.dim);
}

static bool fill(struct import *import, embtier_store *store)
{
    const char *name = import->request.table;
    embtier_table *table;
    embtier_table_info info = {0};
    bool exists = embtier_table_open(store, name, &table) == EMBTIER_OK;
    import->uses_existing = exists && !import->replaces;
    import->replaced = exists && import->replaces;
    if (exists && !cli_engine_ok(embtier_get_table_info(table, &info, sizeof info))) return false;
    embtier_table_info old = info;
    bool *guesses = &import->input.guesses_key_type;
    *guesses &= !import->uses_existing && !import->has_key_type;
    if (import->uses_existing) {
        bool has_integers = import->input.parts.count && !import->input.read_ids &&
                            import->description.key_type != EMBTIER_KEY_TEXT;
        if (has_integers && info.key_type == EMBTIER_KEY_TEXT && !import->has_key_type)
            cli_note("the table has text keys, so each integer is read as its digits; if they are "
                     "from hash_strings, give --key-type int64");
        import->request.has_hashes =
            has_integers && import->has_key_type && import->key_type != EMBTIER_KEY_TEXT;
        if (!check_existing(import, &info)) return false;
    } else {
        /* A text table's replacement stays one, even on a night when all its ids are digits. */
        if (*guesses && info.key_type == EMBTIER_KEY_TEXT)
            import->description.key_type = info.key_type;
        embtier_table_options options = description_options(&import->description);
        if ((exists && !drop_table(store, table)) ||
            !cli_engine_ok(embtier_table_create(store, name, &options, &table)))
            return false;
    }

    bool merges = import->uses_existing && info.rows > 0;
    if (merges && import->has_step && !cli_engine_ok(embtier_set_step(table, import->step)))
        return false;
    if (!(merges ? input_merge(&import->input, store, table, &import->loaded, &import->keys)
                 : input_load(&import->input, store, &table, &import->loaded)) ||
        !cli_engine_ok(embtier_get_table_info(table, &info, sizeof info)))
        return false;
    /* Words have the same keys in a table of either type, so that change is no mistake. */
    if (import->input.has_real_word && info.key_type == EMBTIER_KEY_TEXT)
        old.key_type = info.key_type;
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
    if (input->text_id_is_odd && table->key_type == EMBTIER_KEY_TEXT)
        cli_note("the keys are text, because the id '%s' is not a plain int64; look rows up by "
                 "strings, or give --key-type int64",
                 input->first_text_id);
    if (input->has_text_id && table->key_type == EMBTIER_KEY_INT64 && !import->has_key_type)
        cli_note("the table has int64 keys, so ids such as '%s' are not kept as they are written; "
                 "--replace --force --key-type text makes a table that keeps them",
                 input->first_text_id);
    if (input->has_large_key && table->key_type == EMBTIER_KEY_INT64 && !import->has_key_type)
        cli_note("the table has int64 keys, so ids from 2^63 up come back as the negative numbers "
                 "with the same bits; --replace makes a uint64 table");
    if (input->has_words && !input->has_real_word && loaded->rows_read > 0 &&
        !import->has_key_type && !import->uses_existing)
        cli_note("every word is an integer, and is kept as text; --integer-words would make each "
                 "its own key");
    if (input->words_not_utf8 > 0)
        cli_note("%s of the words are not UTF-8, and are found only by their bytes; save the file "
                 "as UTF-8 if it has another encoding",
                 cli_count(input->words_not_utf8).text);
    if (loaded->rows_read > import->keys)
        cli_note("%s of the rows repeated a %s row was kept",
                 cli_count(loaded->rows_read - import->keys).text,
                 input->has_words ? "word, whose first" : "key, whose last");
    if (import->pruned_rows > 0)
        cli_note("%s rows were pruned, because the table's max_rows is %s",
                 cli_count(import->pruned_rows).text, cli_count(table->max_rows).text);
    if (loaded->nonfinite_rows > 0)
        cli_note("NaN or infinity is in %s of the rows, first in that of key %s",
                 cli_count(loaded->nonfinite_rows).text, loaded->first_nonfinite_id);
}

static int report(const struct import *import)
{
    const struct description *table = &import->description;
    explain(import);
    if (cli_json) {
        const struct cli_field fields[] = {
            {"store", cli_json_text(import->store)},
            {"table", cli_json_text(import->request.table)},
            {"file", cli_json_text(import->request.paths[0])},
            {"files", cli_json_count(import->input.files.count)},
            {"format", json_string(import->input.format->name)},
            {"rows", cli_json_count(import->keys)},
            {"table_rows", cli_json_count(import->rows)},
            {"duplicates", cli_json_count(import->loaded.rows_read - import->keys)},
            {"nonfinite_rows", cli_json_count(import->loaded.nonfinite_rows)},
            {"kept_version", cli_json_text(import->replaced ? PREVIOUS_VERSION : NULL)},
            {"dim", cli_json_count(table->dim)},
            {"dtype", json_string(cli_row_type_name(table->row_type))},
            {"key_type", json_string(cli_key_type_name(table->key_type))},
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
    if (import->input.is_numbered)
        printf(", keyed by row number");
    else if (table->key_type == EMBTIER_KEY_TEXT)
        printf(", keyed by text");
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

/* --key-type names the table's key type, or the type of the integers in raw files. */
static void take_key_type(struct import *import, const char *name)
{
    struct input_request *request = &import->request;
    import->has_key_type = name || request->has_integer_words;
    if (!name) return;
    request->wants_text = strcasecmp(name, "text") == 0;
    if (request->wants_text) import->key_type = EMBTIER_KEY_TEXT;
    for (int type = 0; value_names[type]; type++)
        if (value_is_integer(type) && strcasecmp(name, value_names[type]) == 0)
            request->key_type = type;
    if (request->key_type == VALUE_UINT64) import->key_type = EMBTIER_KEY_UINT64;
    if (import->key_type != EMBTIER_KEY_TEXT && request->key_type == VALUE_OTHER)
        cli_usage_error("--key-type is text or an integer type, such as int32 or int64");
    if (import->key_type == EMBTIER_KEY_TEXT && request->has_integer_words)
        cli_usage_error("give --integer-words or --key-type text, not both");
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
    struct description unused = description_default();
    if (request->optimizer) description_set_optimizer(&unused, request->optimizer);
    if (import->initializer) description_set_initializer(&unused, import->initializer);
}

int import_main(int argc, char **argv)
{
    struct import import = {.request = {.key_type = VALUE_OTHER, .value_type = VALUE_OTHER}};
    struct input_request *request = &import.request;
    int format = -1;
    const char *key_type = NULL;
    const struct cli_flag flags[] = {
        {"format", "F", "{list} (default: as found)", .choices = format_names(), .choice = &format,
         .listed = format_import_labels()},
        {"dim", "D", "refuse rows of any other length", .count = &request->dim, .min = 1,
         .max = EMBTIER_MAX_DIM},
        {"name", "NAME",
         "the variable, tensor or column of vectors, where there are\nseveral; in CSV also "
         "FIRST:LAST",
         .text = &request->name},
        {"keys", "NAME|FILE", "the column, array or .npy file of keys", .text = &request->keys},
        {"words", "FILE", "text ids, one a line for each row", .text = &request->words},
        {"dense", NULL, "key rows by number, ignoring any keys", .on = &request->is_dense},
        {"header", "H", "whether a CSV, a TSV or --words has one: {list}",
         .choices = (const char *const[]){"auto", "yes", "no", NULL}, .choice = &request->header,
         .listed_default = "auto"},
        {"integer-words", NULL, "each word is an integer, and is itself the key",
         .on = &request->has_integer_words},
        {"key-type", "T",
         "the table's: text, int64 or uint64 (default: as the ids\nare); of raw files also int32 "
         "or uint32",
         .text = &key_type},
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
         .listed_default = "constant"},
        {"seed", "N", "the initializer's (default: from the table's name)", .count = &import.seed,
         .given = &import.has_seed},
        {"max-batch", "N", "the most keys in a training step", .count = &import.max_batch,
         .given = &import.has_max_batch},
        {"admit-after", "N", "the applies before an absent key gets a row",
         .count = &import.admit_after, .min = 1, .max = UINT32_MAX,
         .given = &import.has_admit_after},
        {"max-rows", "N", "the most rows that the table keeps", .count = &import.max_rows,
         .given = &import.has_max_rows},
        {"expire-after", "N", "the steps after which an untrained row is erased",
         .count = &import.expire_after, .given = &import.has_expire_after},
        {"replace", NULL,
         "put the import in the place of a table of that name,\nwhich is kept in the version "
         "'" PREVIOUS_VERSION "'",
         .on = &import.replaces},
        FORCE_FLAG(&import.forces),
        {"merge", NULL, "add to such a table, overwriting rows of the same keys",
         .on = &import.merges},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "STORE TABLE FILE... [--format F] [--dim D]",
        .about =
            "Brings a table in from another system's files or folder, whole or not at all. STORE\n"
            "is made if it is absent. Text ids make a table with text keys. Text files may be\n"
            "gzip data, and - reads one from standard input.",
        .examples =
            "  embtier import /data/model words glove.840B.300d.txt.gz\n"
            "  embtier import /data/model skus parts/ --keys sku --name embedding\n"
            "  embtier import /data/model users ckpt/ --dim 64 --lr 0.01 --step 52000\n"
            "  embtier import /data/model items 0_sparse_2000.model --format hugectr --dim 16\n"
            "  embtier import /data/model items rows.npy --keys keys.npy --optimizer adagrad\n"
            "  embtier import /data/model tokens model.safetensors --name wte.weight\n",
        .flags = flags,
        .operand_count = 3,
        .repeats_last = true,
        .list_columns = 56};
    char **operands = cli_parse(&usage, argc, argv);
    request->store = import.store = operands[0];
    request->table = operands[1];
    request->paths = (const char *const *)operands + 2;
    take_key_type(&import, key_type);
    if (format >= 0) request->format = formats[format];
    check_usage(&import);
    signal(SIGXFSZ, SIG_IGN); /* A file size limit then fails the write, as a full disk does. */
    int status = run(&import) ? report(&import) : CLI_FAILED;
    input_close(&import.input);
    return status;
}
