/* Finds the files of a model from the path that a user gave, and has each parsed. Links are never
 * resolved: in Hugging Face's cache, only the links have the files' names and neighbours. */
#include "internal.h"
#include "npy.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct search {
    struct checkpoint *checkpoint;
    const char *wanted;
    bool only_safetensors;
};

static bool has_ending(const char *name, const char *ending)
{
    size_t length = strlen(name);
    return length >= strlen(ending) && strcasecmp(name + length - strlen(ending), ending) == 0;
}

/* Returns the path of a file in the same folder, or NULL. */
static const char *beside(struct checkpoint *checkpoint, const char *path, const char *name)
{
    const char *slash = strrchr(path, '/');
    return keep_text(checkpoint, "%.*s%s", slash ? (int)(slash + 1 - path) : 0, path, name);
}

/* Recognizes a name such as model-00002-of-00005.gguf. Returns the number of files, or 0, and sets
 * number_out to where the file's own number is. */
static unsigned long numbered_files(const char *path, const char **number_out)
{
    const char *dot = strrchr(path, '.');
    if (!dot || dot - path < (ptrdiff_t)strlen("00002-of-00005")) return 0;
    const char *number = *number_out = dot - strlen("00002-of-00005"), *count = number + 9;
    bool fits = strspn(number, "0123456789") == 5 && strncmp(number + 5, "-of-", 4) == 0 &&
                strspn(count, "0123456789") == 5;
    return fits ? strtoul(count, NULL, 10) : 0;
}

/* path is NULL if there was no memory for it. Close the stream if this succeeds. */
static bool open_file(struct checkpoint *checkpoint, const char *path, struct model_file *file)
{
    *file = (struct model_file){.checkpoint = checkpoint, .path = path};
    if (!path) return false;
    struct stat status = {0};
    /* Without O_NONBLOCK, opening a pipe would wait for its writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool is_open = fd >= 0 && fstat(fd, &status) == 0;
    if (is_open && S_ISREG(status.st_mode) && (file->stream = fdopen(fd, "rb"))) {
        file->bytes = (uint64_t)status.st_size;
        return true;
    }
    int error = errno;
    if (fd >= 0) close(fd);
    if (is_open && !S_ISREG(status.st_mode))
        return REFUSE(file, FAULT_FORMAT, "it is not a regular file; save it as one");
    return REFUSE(file, error == ENOENT ? FAULT_MISSING : FAULT_IO, "cannot open it: %s",
                  strerror(error));
}

static bool read_safetensors(struct checkpoint *checkpoint, const char *path)
{
    struct model_file file;
    if (!open_file(checkpoint, path, &file)) return false;
    bool ok = parse_safetensors(&file);
    fclose(file.stream);
    return ok;
}

static int compare_tensors(const void *a, const void *b)
{
    return strcmp(((const struct tensor *)a)->name, ((const struct tensor *)b)->name);
}

static bool sort_tensors(struct checkpoint *checkpoint)
{
    struct tensor *tensors = checkpoint->tensors;
    if (tensors) qsort(tensors, checkpoint->count, sizeof *tensors, compare_tensors);
    for (size_t i = 1; tensors && i < checkpoint->count; i++) {
        struct model_file file = {.checkpoint = checkpoint, .path = tensors[i].path};
        if (strcmp(tensors[i - 1].name, tensors[i].name) == 0)
            return REFUSE(
                &file, FAULT_FORMAT,
                "it has a tensor '%s', and so has %s; give one file, or the model's index",
                tensors[i].name, tensors[i - 1].path);
    }
    return true;
}

/* Reads the files that an index's weight_map names, and checks that they have its tensors. */
static bool read_mapped_files(const struct search *search, const struct model_file *index,
                              json_t *map, json_t *done)
{
    struct checkpoint *checkpoint = search->checkpoint;
    const char *name;
    json_t *entry;
    json_object_foreach (map, name, entry) {
        const char *file = json_string_value(entry);
        if (!file) return REFUSE(index, FAULT_DAMAGE, "it names no file for '%s'", name);
        if ((search->wanted && !strstr(name, search->wanted)) || json_object_get(done, file))
            continue;
        if (!read_safetensors(checkpoint, beside(checkpoint, index->path, file))) return false;
        if (json_object_set_new(done, file, json_true()) != 0)
            return REFUSE(index, FAULT_MEMORY, "out of memory");
    }
    /* The index decides which copy counts, if a tensor is also in another file. */
    size_t kept = 0;
    const char *slash = strrchr(index->path, '/');
    for (size_t i = 0; i < checkpoint->count; i++) {
        struct tensor tensor = checkpoint->tensors[i];
        const char *file = json_string_value(json_object_get(map, tensor.name));
        if (!file || strcmp(tensor.path + (slash ? slash + 1 - index->path : 0), file) == 0)
            checkpoint->tensors[kept++] = tensor;
    }
    checkpoint->count = kept;
    if (!sort_tensors(checkpoint)) return false;
    json_object_foreach (map, name, entry) {
        if (json_object_get(done, json_string_value(entry)) && !checkpoint_find(checkpoint, name))
            return REFUSE(index, FAULT_DAMAGE,
                          "it puts '%s' in %s, which lacks it; fetch the model again", name,
                          json_string_value(entry));
    }
    return true;
}

static bool read_index(const struct search *search, const struct model_file *index)
{
    json_error_t error = {.text = ""};
    json_t *json = json_loadf(index->stream, 0, &error), *done = json_object();
    json_t *map = json_object_get(json, "weight_map");
    bool ok = json_is_object(map)
                  ? read_mapped_files(search, index, map, done)
                  : REFUSE(index, json ? FAULT_FORMAT : FAULT_DAMAGE,
                           "it is no index of safetensors files (%s); give the model's folder",
                           json ? "it has no weight_map" : error.text);
    json_decref(json);
    json_decref(done);
    return ok;
}

static bool read_gguf(const struct model_file *given)
{
    struct checkpoint *checkpoint = given->checkpoint;
    const char *number = NULL;
    uint64_t count, unused;
    if (!parse_gguf(given, &count)) return false;
    if (count <= 1) return true;
    if (numbered_files(given->path, &number) != count)
        return REFUSE(given, FAULT_FORMAT,
                      "it is one of %" PRIu64 " files, whose names must end as in "
                      "-00001-of-%05" PRIu64 ".gguf; give them their names back",
                      count, count);
    bool ok = true;
    for (uint64_t i = 1; ok && i <= count; i++) {
        if (i == strtoul(number, NULL, 10)) continue;
        struct model_file file;
        const char *path = keep_text(checkpoint, "%.*s%05" PRIu64 "%s", (int)(number - given->path),
                                     given->path, i, number + 5);
        if (!open_file(checkpoint, path, &file)) return false;
        ok = parse_gguf(&file, &unused);
        fclose(file.stream);
    }
    return ok;
}

static bool parse_file(const struct search *search, const struct model_file *file)
{
    char start[16] = "";
    const char *number;
    if (fread(start, 1, sizeof start, file->stream) == 0 && ferror(file->stream))
        return REFUSE(file, FAULT_IO, "cannot read it: %s", strerror(errno));
    rewind(file->stream);
    if (!is_safetensors(start) && has_ending(file->path, ".json")) return read_index(search, file);
    if (!search->only_safetensors && memcmp(start, "GGUF", 4) == 0) return read_gguf(file);
    if (!search->only_safetensors && memcmp(start, NPY_MAGIC, 6) == 0) return parse_npy(file);
    if (search->only_safetensors || is_safetensors(start)) {
        file->checkpoint->is_partial = numbered_files(file->path, &number) > 1;
        return parse_safetensors(file);
    }
    if (memcmp(start, "PK\3\4", 4) == 0)
        return REFUSE(file, FAULT_FORMAT,
                      "it is a zip archive, as from torch.save or numpy.savez; save the tensor as "
                      "safetensors or .npy");
    return REFUSE(file, file->bytes < sizeof start ? FAULT_DAMAGE : FAULT_FORMAT,
                  "it does not begin as safetensors, GGUF or .npy does; if it is cut short, "
                  "compressed or a Git LFS pointer, fetch or unpack it");
}

static bool read_file(const struct search *search, const char *path)
{
    struct model_file file;
    if (!open_file(search->checkpoint, path, &file)) return false;
    bool ok = parse_file(search, &file);
    fclose(file.stream);
    return ok;
}

/* The kinds of file that a folder may hold, best first. transformers also prefers one whole file to
 * an index. */
enum kind { WHOLE_MODEL, MODEL_INDEX, OTHER_INDEX, SAFETENSORS, GGUF, NPY, NO_MODEL };

static enum kind kind_of(const char *name)
{
    const char *number;
    if (*name == '.') return NO_MODEL;
    if (strcmp(name, "model.safetensors") == 0) return WHOLE_MODEL;
    if (strcmp(name, "model.safetensors.index.json") == 0) return MODEL_INDEX;
    if (has_ending(name, ".safetensors.index.json")) return OTHER_INDEX;
    if (has_ending(name, ".safetensors")) return SAFETENSORS;
    if (has_ending(name, ".gguf"))
        return numbered_files(name, &number) && strtoul(number, NULL, 10) > 1 ? NO_MODEL : GGUF;
    return has_ending(name, ".npy") ? NPY : NO_MODEL;
}

static bool read_entries(const struct search *search, const struct model_file *folder,
                         struct dirent **entries, int entry_count)
{
    struct checkpoint *checkpoint = search->checkpoint;
    enum kind best = NO_MODEL;
    for (int i = 0; i < entry_count; i++)
        if (kind_of(entries[i]->d_name) < best) best = kind_of(entries[i]->d_name);
    if (best == NO_MODEL || (search->only_safetensors && best > SAFETENSORS))
        return REFUSE(folder, FAULT_MISSING,
                      "it holds no %s file; convert the model to safetensors",
                      search->only_safetensors ? "safetensors" : "safetensors, GGUF or .npy");

    const char *first = NULL, *number;
    unsigned long count = 0, stated = 0;
    for (int i = 0; i < entry_count; i++) {
        const char *name = entries[i]->d_name;
        if (kind_of(name) != best) continue;
        if (first && best != SAFETENSORS)
            return REFUSE(folder, FAULT_FORMAT, "it holds both %s and %s; give one of them", first,
                          name);
        if (!first) first = name;
        if (numbered_files(name, &number)) count++, stated = numbered_files(name, &number);
    }
    for (int i = 0; i < entry_count; i++)
        if (kind_of(entries[i]->d_name) == best &&
            !read_file(search, keep_text(checkpoint, "%s/%s", folder->path, entries[i]->d_name)))
            return false;
    checkpoint->is_partial = best == SAFETENSORS && count < stated;
    return true;
}

/* Returns the snapshot of the main branch if this is a model's folder in Hugging Face's cache, and
 * otherwise the folder itself. */
static const char *snapshot_of(struct checkpoint *checkpoint, const char *folder)
{
    struct model_file file;
    char commit[65] = "";
    if (!open_file(checkpoint, keep_text(checkpoint, "%s/refs/main", folder), &file)) return folder;
    bool has_commit = fscanf(file.stream, "%64[0-9a-f]", commit) == 1;
    fclose(file.stream);
    return has_commit ? keep_text(checkpoint, "%s/snapshots/%s", folder, commit) : folder;
}

static bool read_folder(const struct search *search, const char *path)
{
    struct model_file folder = {.checkpoint = search->checkpoint,
                                .path = snapshot_of(search->checkpoint, path)};
    if (!folder.path) return false;
    struct dirent **entries;
    int count = scandir(folder.path, &entries, NULL, alphasort);
    if (count < 0) return REFUSE(&folder, FAULT_IO, "cannot list it: %s", strerror(errno));
    bool ok = read_entries(search, &folder, entries, count);
    for (int i = 0; i < count; i++) free(entries[i]);
    free(entries);
    return ok;
}

/* A model need not have a config.json, so a failure here only leaves the block unknown. */
static void read_block_shape(struct checkpoint *checkpoint)
{
    struct model_file file;
    if (checkpoint->count == 0 ||
        !open_file(checkpoint, beside(checkpoint, checkpoint->tensors->path, "config.json"), &file))
        return;
    json_t *config = json_loadf(file.stream, 0, NULL);
    json_int_t rows, columns;
    if (json_unpack(config, "{s:{s:[II!]}}", "quantization_config", "weight_block_size", &rows,
                    &columns) == 0 &&
        rows > 0 && columns > 0) {
        checkpoint->block_rows = (uint64_t)rows;
        checkpoint->block_columns = (uint64_t)columns;
    }
    json_decref(config);
    fclose(file.stream);
}

static bool read_path(const struct search *search, const char *given)
{
    struct checkpoint *checkpoint = search->checkpoint;
    *checkpoint = (struct checkpoint){0};
    const char *path = keep_text(checkpoint, "%s", given);
    struct stat status;
    bool is_folder = path && stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    if (!(is_folder ? read_folder(search, path) : read_file(search, path))) return false;
    read_block_shape(checkpoint);
    return sort_tensors(checkpoint);
}

bool checkpoint_read(struct checkpoint *checkpoint, const char *path, const char *wanted)
{
    return read_path(&(struct search){checkpoint, wanted, false}, path);
}

bool checkpoint_read_safetensors(struct checkpoint *checkpoint, const char *path)
{
    return read_path(&(struct search){checkpoint, NULL, true}, path);
}
