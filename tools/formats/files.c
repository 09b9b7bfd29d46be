/* Lists the files of an import. A folder of parts, as Spark, Dask and Hive write one, stands for
 * the parts in it. */
#include "folder.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* Partitioned data sets have a folder for each column that they are partitioned by. */
enum { MAX_DEPTH = 8 };

static void add_file(struct files *files, const char *path)
{
    if (files->count == files->capacity) {
        files->capacity = 2 * files->capacity + 16;
        char **paths = cli_allocate(files->capacity, sizeof *paths);
        if (files->count) memcpy(paths, files->paths, files->count * sizeof *paths);
        free(files->paths);
        files->paths = paths;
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

static bool walk(struct input *input, const char *folder, int depth, struct files *found)
{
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

/* Returns the format of a part, or NULL for some other file. Hadoop's parts have no extension. */
static const struct format *format_of_part(const struct input *input, const char *path)
{
    const struct format *format = format_of_extension(path);
    if (!format && strncmp(strrchr(path, '/'), "/part-", 6) == 0) format = input->request->format;
    return format && format->traits & FORMAT_PARTS ? format : NULL;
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
    for (size_t i = 0; taken && i < found.count; i++) {
        if (format_of_part(input, found.paths[i]) == taken)
            add_file(&input->files, found.paths[i]);
        else
            name_list_add(&others, found.paths[i] + strlen(folder) + 1);
    }
    if (input->files.count == count_before)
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
