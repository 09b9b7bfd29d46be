/* Lists the files of an import or a trace. A folder of parts, as Spark, Dask and Hive write one,
 * stands for the parts in it. */
#include "tools/formats/folders/folder.h"

#include <dirent.h>
#include <errno.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

/* Partitioned data sets have a folder for each column that they are partitioned by. */
enum { MAX_DEPTH = 8 };

static void add_file(struct files *files, const char *path)
{
    if (files->count == files->capacity) {
        files->capacity = 2 * files->capacity + 16;
        files->paths = cli_reallocate(files->paths, files->capacity, sizeof *files->paths);
    }
    char *copy = cli_allocate(strlen(path) + 1, 1);
    files->paths[files->count++] = memcpy(copy, path, strlen(path) + 1);
}

void files_free(struct files *files)
{
    for (size_t i = 0; i < files->count; i++) free(files->paths[i]);
    free(files->paths);
    free(files->of_ids);
    *files = (struct files){0};
}

static bool is_folder(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

/* Writers keep their markers and checksums under such names as _SUCCESS and .part-0.crc. */
static int is_data(const struct dirent *entry)
{
    return entry->d_name[0] != '.' && (entry->d_name[0] != '_' || strchr(entry->d_name, '='));
}

static bool holds(struct input *input, const char *folder, const char *name)
{
    return !file_is_absent(input_text(input, "%s/%s", folder, name));
}

/* Refuses a folder whose files are not simply the rows of a table. */
static bool check_markers(struct input *input, const char *folder)
{
    if (holds(input, folder, "_temporary") && !holds(input, folder, "_SUCCESS"))
        return REFUSE("%s: it has _temporary and no _SUCCESS, so the job that writes it has not "
                      "finished; wait for it, or run it again",
                      folder);
    glob_t iceberg = {0};
    bool is_iceberg =
        holds(input, folder, "metadata") &&
        glob(input_text(input, "%s/metadata/*.metadata.json", folder), 0, NULL, &iceberg) == 0;
    globfree(&iceberg);
    return !(is_iceberg || holds(input, folder, "_delta_log") || holds(input, folder, ".hoodie")) ||
           REFUSE("%s: it is a Delta Lake, Hudi or Iceberg table, whose files may hold old and "
                  "deleted rows; write its present rows to a new folder as Parquet",
                  folder);
}

static bool walk(struct input *input, const char *folder, int depth, struct files *found)
{
    if (!check_markers(input, folder)) return false;
    struct dirent **entries;
    int count = scandir(folder, &entries, is_data, versionsort);
    if (count < 0) return REFUSE("%s: cannot open it: %s", folder, strerror(errno));
    bool ok = true;
    for (int i = 0; i < count; i++) {
        const char *path = input_text(input, "%s/%s", folder, entries[i]->d_name);
        if (!is_folder(path))
            add_file(found, path);
        else if (ok)
            ok = depth < MAX_DEPTH
                     ? walk(input, path, depth + 1, found)
                     : REFUSE("%s: it is over %d folders down; name the parts", path, MAX_DEPTH);
        free(entries[i]);
    }
    free(entries);
    return ok;
}

static const char *name_of(const char *path)
{
    return strrchr(path, '/') + 1;
}

static size_t depth_of(const char *path)
{
    size_t depth = 0;
    for (; *path; path++) depth += *path == '/';
    return depth;
}

/* Returns the format of a part, or NULL for some other file. Hadoop's parts have no extension. */
static const struct format *format_of_part(const struct input *input, const char *path)
{
    const struct format *format = format_of_extension(path);
    const char *name = name_of(path);
    bool is_hadoop = strncmp(name, "part-", 5) == 0;
    char start[FORMAT_MAGIC_BYTES];
    struct stat status;
    if (!format && (is_hadoop || !strchr(name, '.')) && stat(path, &status) == 0 &&
        S_ISREG(status.st_mode) && status.st_size >= (off_t)sizeof start &&
        file_read(path, 0, start, sizeof start))
        format = format_of_file(path, start);
    if (!format && is_hadoop) format = input->request->format;
    return format && format->traits & FORMAT_PARTS ? format : NULL;
}

/* Finds the file that stands for a model's folder. One in a subfolder counts only if there is none
 * above it. main_out is left NULL if there is no such file. */
static bool find_main_file(const struct format *format, const struct files *found,
                           const char **main_out)
{
    const char *rival = NULL;
    for (size_t i = 0; format && format->is_main_file && i < found->count; i++) {
        const char *path = found->paths[i];
        if (!format->is_main_file(name_of(path))) continue;
        if (!*main_out || depth_of(path) < depth_of(*main_out))
            *main_out = path, rival = NULL;
        else if (depth_of(path) == depth_of(*main_out))
            rival = path;
    }
    return !rival || REFUSE("'%s' and '%s' may each be the model; name one", *main_out, rival);
}

/* Returns the folder that a job wrote the part to, which has _SUCCESS, or NULL. A partition is no
 * data set of its own, even if a job of its own wrote it. */
static const char *data_set_of(struct input *input, const char *folder, const char *part)
{
    char *path = input_text(input, "%s", part);
    for (char *slash; (slash = strrchr(path + strlen(folder), '/'));) {
        *slash = '\0';
        if (!strchr(path + strlen(folder), '=') && holds(input, path, "_SUCCESS")) return path;
    }
    return NULL;
}

/* Returns the 8 of a name such as train-00003-of-00008.parquet, or 0. */
static unsigned long stated_count(const char *path)
{
    const char *mark = strstr(name_of(path), "-of-");
    unsigned long count = 0;
    return mark && parse_numbered(&mark, "-of-", &count) ? count : 0;
}

/* Checks that a folder's parts are all the parts of one table. */
static bool check_parts(struct input *input, const char *folder, char *const *parts, size_t count)
{
    const char *first = data_set_of(input, folder, *parts);
    for (size_t i = 0; i < count; i++) {
        const char *data_set = data_set_of(input, folder, parts[i]);
        if (first && data_set && strcmp(first, data_set) != 0)
            return REFUSE("%s: it holds several data sets, such as '%s' and '%s'; name each one "
                          "that the table is made of",
                          folder, first, data_set);
        if (stated_count(parts[i]) > count)
            return REFUSE("%s: it has only %zu of the %lu parts that '%s' is one of; copy the "
                          "others, or name the files to read only those",
                          folder, count, stated_count(parts[i]), name_of(parts[i]));
    }
    return true;
}

/* Adds a folder's parts, or the folder itself if it has none. Where formats are mixed, as when a
 * model's JSON files lie beside its tensors, the one that is listed first in format.c is taken. */
static bool add_parts(struct input *input, const char *folder)
{
    struct files found = {0};
    bool ok = walk(input, folder, 0, &found);
    const struct format *taken = input->request->format;
    for (size_t i = 0; !input->request->format && i < found.count; i++) {
        const struct format *format = format_of_part(input, found.paths[i]);
        if (format && (!taken || format_index(format) < format_index(taken))) taken = format;
    }
    size_t count_before = input->files.count;
    struct name_list others = {0};
    const char *main_file = NULL;
    ok = ok && find_main_file(taken, &found, &main_file);
    if (main_file) add_file(&input->files, main_file);
    for (size_t i = 0; taken && !main_file && i < found.count; i++) {
        if (format_of_part(input, found.paths[i]) == taken)
            add_file(&input->files, found.paths[i]);
        else
            name_list_add(&others, found.paths[i] + strlen(folder) + 1);
    }
    size_t added = input->files.count - count_before;
    ok = ok && (added == 0 || check_parts(input, folder, input->files.paths + count_before, added));
    if (added == 0)
        add_file(&input->files, folder);
    else if (ok && others.count > 0)
        cli_note("%s: its %s files are read, and these are not: %s", folder, taken->name,
                 others.text);
    files_free(&found);
    return ok;
}

bool files_list(struct input *input)
{
    const struct format *format = input->request->format;
    for (const char *const *path = input->request->paths; *path; path++) {
        if (!is_folder(*path) || (format && !(format->traits & FORMAT_PARTS)) ||
            folder_holds_tables(input, *path))
            add_file(&input->files, *path);
        else if (!add_parts(input, *path))
            return false;
    }
    return true;
}

/* Logs may have any name. Beside files that are named as tables, the others are taken for notes. */
static int rank_as_log(const char *path)
{
    const char *name = name_of(path);
    if (strncasecmp(name, "readme", 6) == 0 || strncasecmp(name, "license", 7) == 0) return 0;
    const struct format *format = format_of_extension(path);
    const char *ending = strrchr(name, '.');
    bool is_note = ending && (strcmp(ending, ".json") == 0 || strcmp(ending, ".txt") == 0);
    return format && format->traits & FORMAT_COLUMNS && !is_note ? 2 : 1;
}

/* Refuses a log that is there twice: converted, compressed, or under a link such as latest.csv.
 * Each of its ids would come again, which looks like a high hit rate. */
static bool check_copies(struct input *input, char *const *logs, size_t count)
{
    json_t *seen = json_object();
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        struct stat status;
        if (stat(logs[i], &status) != 0 || status.st_size == 0) continue;
        char *stem = input_text(input, "%s", logs[i]), *ending = strrchr(name_of(stem), '.');
        if (ending && strcasecmp(ending, ".gz") == 0) *ending = '\0';
        if (format_of_extension(stem) && (ending = strrchr(name_of(stem), '.'))) *ending = '\0';
        const char *keys[] = {
            stem, input_text(input, "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino)};
        for (size_t k = 0; ok && k < COUNT_OF(keys); k++) {
            const json_t *earlier = json_object_get(seen, keys[k]);
            ok = !earlier || REFUSE("'%s' and '%s' seem to be the same log; remove one, or name "
                                    "the files to read",
                                    logs[json_integer_value(earlier)], logs[i]);
            json_object_set_new_nocheck(seen, keys[k], cli_json_count(i));
        }
    }
    json_decref(seen);
    return ok;
}

bool files_add_logs(struct files *files, const char *path)
{
    if (strcmp(path, "-") == 0 || !is_folder(path)) {
        add_file(files, path);
        return true;
    }
    struct input input = {0};
    struct name_list others = {0};
    size_t count_before = files->count;
    int taken = 1;
    bool ok = walk(&input, path, 0, &input.files);
    char *const *found = input.files.paths;
    for (size_t i = 0; i < input.files.count; i++)
        if (rank_as_log(found[i]) > taken) taken = rank_as_log(found[i]);
    for (size_t i = 0; i < input.files.count; i++) {
        if (rank_as_log(found[i]) == taken)
            add_file(files, found[i]);
        else
            name_list_add(&others, found[i] + strlen(path) + 1);
    }
    size_t added = files->count - count_before;
    ok = ok && (added > 0 ? check_parts(&input, path, files->paths + count_before, added)
                          : REFUSE("%s: the folder has no files to read", path));
    ok = ok && check_copies(&input, files->paths + count_before, added);
    if (ok && others.count > 0) cli_note("%s: these files are not read: %s", path, others.text);
    input_close(&input);
    return ok;
}
