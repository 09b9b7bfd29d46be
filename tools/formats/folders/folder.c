/* Finds a table's shards in a folder, and checks their sizes against one another. */
#include "folder.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A SavedModel has the files two folders down, and a DynamicEmb dump one. */
enum { SEARCH_DEPTH = 2 };

bool parse_numbered(const char **text, const char *mark, unsigned long *number_out)
{
    size_t length = strlen(mark);
    if (strncmp(*text, mark, length) != 0 || !isdigit((unsigned char)(*text)[length])) return false;
    char *end;
    *number_out = strtoul(*text + length, &end, 10);
    *text = end;
    return *number_out < 1UL << 31;
}

static bool is_shard_of(const struct format *format, const char *file, struct shard *shard)
{
    *shard = (struct shard){.format = format, .index = 1, .count = 1, .ranks = 1};
    return format->parse_name && format->parse_name(file, shard) && shard->index >= 1 &&
           shard->index <= shard->count && shard->rank < shard->ranks;
}

/* Returns whether the file belongs to a shard of the wanted format. NULL accepts any format. */
static bool parse_name(const char *file, const struct format *wanted, struct shard *shard)
{
    for (const struct format *const *format = formats; *format; format++)
        if ((!wanted || wanted == *format) && is_shard_of(*format, file, shard)) return true;
    return false;
}

/* Returns whether the name is a shard's key file without its format's keys_suffix. */
static bool parse_prefix(struct input *input, const char *prefix, struct shard *shard)
{
    for (const struct format *const *format = formats; *format; format++)
        if ((*format)->keys_suffix &&
            parse_name(input_text(input, "%s%s", prefix, (*format)->keys_suffix), input->format,
                       shard))
            return true;
    return false;
}

static int compare_shards(const void *left, const void *right)
{
    const struct shard *a = left, *b = right;
    const long differences[] = {format_index(a->format) - format_index(b->format),
                                strcmp(a->table, b->table),
                                (long)(a->ranks - b->ranks),
                                (long)(a->count - b->count),
                                (long)(a->rank - b->rank),
                                (long)(a->index - b->index),
                                a->names_rank - b->names_rank};
    for (size_t i = 0; i < COUNT_OF(differences); i++)
        if (differences[i] != 0) return differences[i] < 0 ? -1 : 1;
    return 0;
}

struct folder folder_list(struct input *input, const char *path, const struct format *format)
{
    struct folder folder = {.path = path};
    struct dirent **entries = NULL;
    struct shard shard;
    int entry_count = scandir(path, &entries, NULL, NULL);
    if (entry_count < 0 && errno != ENOENT && errno != ENOTDIR) folder.error = errno;
    size_t count = 0;
    for (int i = 0; i < entry_count; i++) count += parse_name(entries[i]->d_name, format, &shard);
    folder.shards = input_allocate(input, count, sizeof shard);
    for (int i = 0, next = 0; i < entry_count; i++) {
        if (parse_name(entries[i]->d_name, format, &shard)) folder.shards[next++] = shard;
        free(entries[i]);
    }
    free(entries);
    qsort(folder.shards, count, sizeof shard, compare_shards);
    for (size_t i = 0; i < count; i++)
        if (i == 0 || compare_shards(&folder.shards[folder.count - 1], &folder.shards[i]) != 0)
            folder.shards[folder.count++] = folder.shards[i];
    return folder;
}

bool folder_was_read(const struct folder *folder)
{
    return !folder->error ||
           REFUSE("%s: cannot open it: %s", folder->path, strerror(folder->error));
}

static bool has_table(const struct folder *folder, const char *name)
{
    for (size_t i = 0; i < folder->count; i++)
        if (strcmp(folder->shards[i].table, name) == 0) return true;
    return false;
}

static void search(struct input *input, const char *path, int depth, struct folder *found,
                   struct name_list *paths)
{
    struct folder folder = folder_list(input, path, input->format);
    const char *name = input->request->name;
    if (folder.count > 0) {
        if (depth > 0 && name && !has_table(&folder, name)) return;
        *found = folder;
        name_list_add(paths, path);
        return;
    }
    if (folder.error && paths->count == 0) *found = folder;
    DIR *directory = depth < SEARCH_DEPTH ? opendir(path) : NULL;
    if (!directory) return;
    for (const struct dirent *entry; (entry = readdir(directory));)
        if (entry->d_name[0] != '.' && entry->d_type != DT_REG)
            search(input, input_text(input, "%s/%s", path, entry->d_name), depth + 1, found, paths);
    closedir(directory);
}

bool folder_holds_tables(struct input *input, const char *path)
{
    struct folder folder = {0};
    struct name_list paths = {0};
    search(input, path, 0, &folder, &paths);
    return paths.count > 0;
}

static bool find_in_directory(struct input *input, const char *path, struct folder *folder)
{
    struct name_list paths = {0};
    search(input, path, 0, folder, &paths);
    if (!folder_was_read(folder)) return false;
    if (paths.count > 1)
        return REFUSE("%s: several folders in it hold tables; name one: %s", path, paths.text);
    return paths.count == 1 ||
           REFUSE("%s: the folder holds no %s files%s, and no parts such as *.csv; name the files "
                  "themselves",
                  path, input->format ? input->format->name : format_folder_systems().text,
                  input->request->name ? " of that --name" : "");
}

/* Lists the folder that contains path, where path is one of a table's files or the prefix of their
 * names. */
static void find_beside(struct input *input, const char *path, struct folder *folder)
{
    const char *file = basename(input_text(input, "%s", path));
    struct shard shard;
    bool is_shard = parse_name(file, input->format, &shard) || parse_prefix(input, file, &shard);
    if (!is_shard && access(path, F_OK) == 0) return;
    *folder = folder_list(input, dirname(input_text(input, "%s", path)),
                          is_shard ? shard.format : input->format);
    folder->table = is_shard ? input_text(input, "%s", shard.table) : file;
    if (!has_table(folder, folder->table)) folder->count = 0;
}

bool folder_open(struct input *input, bool *found_out)
{
    const char *path = input->request->path;
    struct folder folder = {0};
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISDIR(status.st_mode))
        find_beside(input, path, &folder);
    else if (!find_in_directory(input, path, &folder))
        return false;
    if (folder.count == 0)
        return !input->format ||
               (folder_was_read(&folder) &&
                REFUSE("%s: %s; name the folder that holds the %s files", path,
                       access(path, F_OK) == 0 ? "it has no name of that format" : strerror(errno),
                       input->format->name));

    *found_out = true;
    input->format = folder.shards[0].format;
    const struct format *last = folder.shards[folder.count - 1].format;
    if (last != input->format)
        return REFUSE("%s: it holds both %s and %s files; choose with --format", folder.path,
                      input->format->name, last->name);
    return input->format->open_folder(input, &folder);
}

const char *folder_pick(struct input *input, const struct folder *folder,
                        bool (*is_table)(const struct folder *, const char *name))
{
    const char *given = input->request->name ? input->request->name : folder->table, *last = NULL;
    char *wanted = input_text(input, "%s", given ? given : input->request->table);
    /* TFRA's file names replace slashes with underscores, and its Keras layers append "-parameter"
     * to the layer's name. */
    for (char *slash; (slash = strchr(wanted, '/'));) *slash = '_';
    if (!has_table(folder, wanted)) wanted = input_text(input, "%s-parameter", wanted);
    if (has_table(folder, wanted)) return wanted;

    struct name_list names = {0};
    for (size_t i = 0; i < folder->count; i++) {
        const char *name = folder->shards[i].table;
        if (i > 0 && strcmp(name, folder->shards[i - 1].table) == 0) continue;
        if (!is_table || is_table(folder, name)) name_list_add(&names, last = name);
    }
    if (!given && names.count == 1) return last;
    if (given)
        cli_fail("%s: it has no table '%s', but has %s", folder->path, given, names.text);
    else
        cli_fail("%s: it holds %zu tables; choose one with --name: %s", folder->path, names.count,
                 names.text);
    return NULL;
}

bool folder_shards(struct input *input, const struct folder *folder, const char *table,
                   struct shard **shards_out, size_t *count_out)
{
    struct shard *shards = folder->shards;
    size_t count = 0;
    while (strcmp(shards->table, table) != 0) shards++;
    while (shards + count < folder->shards + folder->count &&
           strcmp(shards[count].table, table) == 0) {
        if (shards[count].count != shards->count || shards[count].ranks != shards->ranks ||
            shards[count].names_rank != shards->names_rank)
            return REFUSE("%s: the files of '%s' are from two saves, one of %lu shards and one of "
                          "%lu; move the older files away",
                          folder->path, table, shards->count * shards->ranks,
                          shards[count].count * shards[count].ranks);
        count++;
    }
    for (size_t i = 0; i < shards->count * shards->ranks; i++) {
        unsigned long rank = i / shards->count, index = i % shards->count + 1;
        if (i < count && shards[i].rank == rank && shards[i].index == index) continue;
        struct shard missing = {.index = index, .count = shards->count, .rank = rank};
        return REFUSE("%s: shard %s of '%s' is missing, for only %zu of %lu are there; copy the "
                      "files of every rank into one folder",
                      folder->path, input->format->shard_label(input, &missing), table, count,
                      shards->count * shards->ranks);
    }
    *shards_out = shards;
    *count_out = count;
    return true;
}

bool folder_add_part(struct input *input, struct parts *parts, const char *keys_path,
                     const char *rows_path, enum value_type type)
{
    enum value_type key_type = input->request->key_type;
    if (key_type == VALUE_OTHER) key_type = VALUE_INT64;
    uint64_t key_bytes, row_bytes, dim = input->description.dim;
    if (!file_size(keys_path, &key_bytes) || !file_size(rows_path, &row_bytes)) return false;
    if (key_bytes % value_bytes(key_type) != 0)
        return REFUSE("%s: its %s bytes are not a whole number of %s keys; it is cut short, or "
                      "needs --key-type",
                      keys_path, cli_count(key_bytes).text, value_names[key_type]);

    uint64_t rows = key_bytes / value_bytes(key_type), bytes_per_dim = rows * value_bytes(type);
    bool divides = rows ? row_bytes > 0 && row_bytes % bytes_per_dim == 0 : row_bytes == 0;
    if (!divides || (rows && dim && row_bytes / bytes_per_dim != dim)) {
        const char *found =
            divides ? input_text(input, "are %s %s values for each of",
                                 cli_count(row_bytes / bytes_per_dim).text, value_names[type])
                    : input_text(input, "are not whole rows of %s for", value_names[type]);
        return REFUSE("%s: its %s bytes %s the %s %s keys%s; a file is cut short, or --dim, "
                      "--key-type or --value-type is wrong",
                      rows_path, cli_count(row_bytes).text, found, cli_count(rows).text,
                      value_names[key_type],
                      dim ? input_text(input, ", where the dim is %u", (unsigned)dim) : "");
    }
    if (rows == 0) return true;
    input->guessed_dim |= dim == 0;
    if (!input_set_dim(input, rows_path, row_bytes / bytes_per_dim)) return false;
    parts->items[parts->count++] = (struct part){
        .keys = column_packed(keys_path, key_type, 0, (struct shape){1, rows, 1}),
        .rows = column_packed(rows_path, type, 0, (struct shape){2, rows, input->description.dim})};
    parts->rows += rows;
    return true;
}

bool folder_read_json(const char *path, json_t **json_out)
{
    enum { MAX_JSON_BYTES = 1 << 20 };
    json_error_t error = {.text = "it is not an object of at most 1 MiB"};
    uint64_t bytes;
    *json_out = NULL;
    if (file_is_absent(path)) return true;
    if (!file_size(path, &bytes)) return false;
    json_t *json = bytes <= MAX_JSON_BYTES ? json_load_file(path, 0, &error) : NULL;
    if (!json && json_error_code(&error) == json_error_cannot_open_file)
        return REFUSE("%s", error.text);
    if (!json) return REFUSE("%s: its JSON is cut short or damaged: %s", path, error.text);
    *json_out = json;
    return true;
}

bool folder_describe(struct input *input, const char *path, enum value_type *type_out)
{
    json_t *json;
    if (!folder_read_json(path, &json)) return false;
    *type_out = input->request->value_type;
    if (*type_out == VALUE_OTHER)
        *type_out =
            json ? name_index(value_names, json_string_value(json_object_get(json, "value_type")))
                 : VALUE_FLOAT32;
    bool ok =
        (!json || input_describe(input, json, path)) && input_set_type(input, path, *type_out);
    json_decref(json);
    return ok;
}
