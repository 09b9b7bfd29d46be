/* Reads the descriptions of tables. A file and a store both become JSON of one form, which is
 * merged key by key and then checked. */
#include "tables.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#define EXAMPLE "{\"items\": {\"columns\": [\"item\", \"history\"], \"dim\": 64}}"
#define MAX_ROWS 0x1p40

enum key { COLUMNS, DIM, DTYPE, OPTIMIZER, KEY_TYPE, ROWS, KEY_COUNT };
static const char *const keys[] = {"columns",  "dim",  "dtype", "optimizer",
                                   "key_type", "rows", NULL};

/* Returns the position of a name in a list, in any letter case, or that of the list's NULL. */
static int find_name(const char *const *names, const char *name)
{
    int index = 0;
    while (names[index] && (!name || strcasecmp(names[index], name) != 0)) index++;
    return index;
}

/* Returns a table's entry, without columns. The optimizer has the parameters that are not 0, since
 * some of them add to the size of a row. */
static json_t *entry_of(const struct description *description, uint64_t rows)
{
    json_t *whole = description_json(description);
    json_t *entry = json_object();
    for (enum key key = DIM; key < ROWS; key++)
        json_object_set(entry, keys[key], json_object_get(whole, keys[key]));
    if (rows) json_object_set_new(entry, keys[ROWS], cli_json_count(rows));
    json_decref(whole);
    return entry;
}

/* Returns NULL after printing the reason. */
static json_t *load_store(const char *path)
{
    static embtier_table *tables[EMBTIER_MAX_TABLES];
    embtier_store *store = NULL;
    embtier_store_options options;
    size_t count = 0;
    embtier_store_options_init(&options, sizeof options);
    options.path = path;
    options.readonly = true;
    options.create = false;
    options.max_batch = 0;
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    json_t *entries = json_object();
    bool ok = cli_engine_ok(embtier_open(&options, &store)) &&
              cli_engine_ok(embtier_table_list(store, tables, COUNT_OF(tables), &count));
    for (size_t t = 0; ok && t < count; t++) {
        embtier_table_info info;
        ok = cli_engine_ok(embtier_get_table_info(tables[t], &info, sizeof info));
        if (!ok) break;
        struct description description = description_of(&info);
        if (info.encoding != EMBTIER_ENCODING_NONE)
            cli_note("table '%s' is attached to a file; here its rows are stored as %s", info.name,
                     cli_row_type_name(info.row_type));
        ok = json_object_set_new(entries, info.name, entry_of(&description, info.rows)) == 0 ||
             REFUSE("%s: the name of table '%s' is not UTF-8; describe it in a file", path,
                    info.name);
    }
    embtier_abandon(store);
    if (ok) return entries;
    json_decref(entries);
    return NULL;
}

/* Adds the entries of one file or store to those of the earlier ones. */
static void merge(json_t *merged, json_t *entries, const char *path)
{
    const char *name, *given;
    json_t *entry, *value;
    if (json_object_size(entries) == 0)
        cli_usage_error(
            "%s describes no table; --tables takes a store, or an object such as " EXAMPLE, path);
    json_object_foreach (entries, name, entry) {
        if (!json_is_object(entry))
            cli_usage_error(
                "%s: '%.100s' must be the name of a table, with an object as in " EXAMPLE, path,
                name);
        if (!json_object_get(merged, name)) json_object_set_new(merged, name, json_object());
        bool is_given[KEY_COUNT] = {0};
        json_object_foreach (entry, given, value) {
            int key = find_name(keys, given);
            if (key == KEY_COUNT)
                cli_usage_error("%s: table '%.100s' has the key '%.100s', but a table's keys are "
                                "%s, as in " EXAMPLE,
                                path, name, given, cli_join(keys, "and").text);
            if (is_given[key])
                cli_usage_error("%s: table '%.100s' has the key '%s' twice", path, name, keys[key]);
            is_given[key] = true;
            json_object_set(json_object_get(merged, name), keys[key], value);
        }
    }
}

__attribute__((noreturn)) static void refuse_value(const char *name, enum key key,
                                                   const json_t *value, const char *expected)
{
    char text[128] = "";
    bool fits = json_dumpb(value, text, sizeof text - 1, JSON_ENCODE_ANY) < sizeof text;
    cli_usage_error("table '%.100s': %s takes %s; not %s", name, keys[key], expected,
                    fits ? text : "this long value");
}

static uint64_t read_count(const char *name, enum key key, const json_t *value, double max)
{
    double count = json_number_value(value);
    char expected[64];
    bool ok = json_is_string(value) ? cli_parse_count(json_string_value(value), &count) : true;
    if (ok && count >= 1 && count <= max && count == (double)(uint64_t)count)
        return (uint64_t)count;
    snprintf(expected, sizeof expected, "a whole number from 1 to %s",
             cli_count((uint64_t)max).text);
    refuse_value(name, key, value, expected);
}

static int read_choice(const char *name, enum key key, const json_t *value, embtier_list list)
{
    const char *const *names = embtier_names(list);
    int choice = find_name(names, json_string_value(value));
    if (!names[choice]) refuse_value(name, key, value, cli_join(names, "or").text);
    return choice;
}

/* An optimizer is a name, or an object as 'embtier info --json' prints it. */
static void read_optimizer(struct run_table *table, json_t *value)
{
    struct description *description = &table->description;
    int kind = read_choice(table->name, OPTIMIZER,
                           json_is_object(value) && json_object_get(value, "kind")
                               ? json_object_get(value, "kind")
                               : value,
                           EMBTIER_LIST_OPTIMIZERS);
    embtier_optimizer_init(&description->optimizer, sizeof description->optimizer, kind);
    const char *parameter;
    json_t *number;
    json_object_foreach (value, parameter, number)
        if (strcmp(parameter, "kind") != 0 &&
            !description_set_optimizer_parameter(description, parameter, number))
            cli_usage_error(
                "table '%.100s': an optimizer has no parameter '%.100s', or that is not "
                "a number; an example is {\"kind\": \"sgd\", \"momentum\": 0.9}",
                table->name, parameter);
}

static void read_entry(struct run_table *table, const json_t *entry)
{
    struct description *description = &table->description;
    const char *name = table->name;
    json_t *value;
    if (!*name || strlen(name) > EMBTIER_MAX_NAME_BYTES)
        cli_usage_error("a table's name has 1 to %d bytes, but '%.100s' has %zu",
                        EMBTIER_MAX_NAME_BYTES, name, strlen(name));
    if ((value = json_object_get(entry, keys[DIM])))
        description->dim = (uint32_t)read_count(name, DIM, value, EMBTIER_MAX_DIM);
    if (description->dim == 0)
        cli_usage_error("table '%.100s' has no dim; give it one, or give --dim for all such tables",
                        name);
    if ((value = json_object_get(entry, keys[ROWS])))
        table->rows = read_count(name, ROWS, value, MAX_ROWS);
    if ((value = json_object_get(entry, keys[DTYPE])))
        description->row_type = read_choice(name, DTYPE, value, EMBTIER_LIST_ROW_TYPES);
    if ((value = json_object_get(entry, keys[KEY_TYPE])))
        description->key_type = read_choice(name, KEY_TYPE, value, EMBTIER_LIST_KEY_TYPES);
    if (!run_table_is_trainable(table)) description->optimizer = description_default().optimizer;
    if ((value = json_object_get(entry, keys[OPTIMIZER]))) read_optimizer(table, value);

    embtier_table_options options = description_options(description);
    embtier_sizing sizing;
    if (embtier_get_sizing(NULL, &options, 0, &sizing, sizeof sizing) == EMBTIER_OK) return;
    const char *cause = strstr(embtier_last_error(), "': ");
    cli_usage_error("table '%.100s': %s", name, cause ? cause + 3 : embtier_last_error());
}

/* Without a value, a table's column is the one of its name. */
static void read_columns(struct columns *columns, const struct run_table *table, size_t index,
                         const json_t *value)
{
    embtier_key_type key_type = table->description.key_type;
    if (!value) {
        columns_add(columns, table->name, index, key_type);
        columns->picked[columns->count - 1].is_implied = true;
    }
    for (size_t i = 0; value && i < (json_is_array(value) ? json_array_size(value) : 1); i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        char number[32];
        snprintf(number, sizeof number, "%lld", json_integer_value(item));
        if (json_integer_value(item) < 1 && json_string_length(item) == 0)
            refuse_value(table->name, COLUMNS, value,
                         "a list of names, numbers from 1, or ranges such as \"15-40\"");
        columns_add(columns, json_is_string(item) ? json_string_value(item) : number, index,
                    key_type);
    }
}

/* A table's own values win over the flags, which may surprise someone who tries another size. */
static void note_unused_flags(const struct run_table *tables, size_t count,
                              const struct description *flagged)
{
    bool has_dim = flagged->dim == 0;
    bool has_optimizer = flagged->optimizer.kind == description_default().optimizer.kind;
    for (const struct run_table *table = tables; table < tables + count; table++) {
        has_dim |= table->description.dim == flagged->dim;
        has_optimizer |= table->description.optimizer.kind == flagged->optimizer.kind;
    }
    const char *cause = "is not used, since each table has its own; change that in its description";
    if (!has_dim) cli_note("--dim %u %s", flagged->dim, cause);
    if (!has_optimizer)
        cli_note("--optimizer %s %s", cli_optimizer_name(flagged->optimizer.kind), cause);
}

struct run_table *tables_read(const struct cli_texts *paths, const struct run_table *defaults,
                              struct columns *columns, size_t *count_out)
{
    /* These last as long as the program, and merged holds the names. */
    static json_t *merged;
    static struct run_table *tables;
    merged = json_object();
    for (const char **path = paths->items; path < paths->items + paths->count; path++) {
        struct stat file;
        json_t *entries = stat(*path, &file) == 0 && S_ISDIR(file.st_mode)
                              ? load_store(*path)
                              : cli_read_json(*path, "description of tables");
        if (!entries) exit(cli_finish(CLI_FAILED));
        merge(merged, entries, *path);
        json_decref(entries);
    }
    if (json_object_size(merged) > EMBTIER_MAX_TABLES)
        cli_usage_error("--tables describes %zu tables, and a store has at most %d",
                        json_object_size(merged), EMBTIER_MAX_TABLES);
    tables = cli_allocate(json_object_size(merged), sizeof *tables);
    const char *name;
    json_t *entry;
    size_t count = 0;
    json_object_foreach (merged, name, entry) {
        struct run_table *table = &tables[count];
        *table = *defaults;
        table->name = name;
        read_entry(table, entry);
        if (columns) read_columns(columns, table, count, json_object_get(entry, keys[COLUMNS]));
        count++;
    }
    if (columns && columns->count == 0)
        cli_usage_error("no table has a column; name those of the trace, as in " EXAMPLE);
    note_unused_flags(tables, count, &defaults->description);
    *count_out = count;
    return tables;
}

bool tables_write(const struct run_table *tables, size_t count, bool with_rows, const char *path)
{
    json_t *entries = json_object();
    for (const struct run_table *table = tables; table < tables + count; table++)
        json_object_set_new(entries, table->name,
                            entry_of(&table->description, with_rows ? table->rows : 0));
    bool ok = json_dump_file(entries, path, 0) == 0 ||
              REFUSE("cannot write '%s': %s; name another place with --dir", path, strerror(errno));
    json_decref(entries);
    return ok;
}

bool run_table_is_trainable(const struct run_table *table)
{
    return row_type_info(table->description.row_type).trained;
}

size_t run_table_call_bytes(const struct run_table *table)
{
    return (size_t)table->description.dim * row_type_info(table->description.row_type).value_bytes;
}

json_t *run_table_json(const struct run_table *table, uint64_t ids, uint64_t distinct_ids,
                       uint64_t rows)
{
    const struct description *description = &table->description;
    const struct cli_field fields[] = {
        {"dim", cli_json_count(description->dim)},
        {"dtype", json_string(cli_row_type_name(description->row_type))},
        {"optimizer", json_string(cli_optimizer_name(description->optimizer.kind))},
        {"key_type", json_string(cli_key_type_name(description->key_type))},
        {"rows", cli_json_count(rows)},
        {"ids", cli_json_count(ids)},
        {"distinct_ids", cli_json_count(distinct_ids)},
        {0}};
    return cli_json_object(fields);
}
