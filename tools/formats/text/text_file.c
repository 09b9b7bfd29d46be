/* Opens a text file, tells its format from its first lines, and takes in the ids that it has. */
#include "text_file.h"

#include "json_rows.h"
#include "survey.h"

#include <string.h>

static bool refuse_other_formats(struct source *source)
{
    static const char *const magics[][2] = {
        {"\x93NUMPY", ".npy, which is read from a plain file only, and not as text"},
        {"\xba\x16\x4f\x2f", "a fastText model; import the .vec file that goes with it"},
        {"\x80",
         "a Python pickle; from gensim use save_word2vec_format, and from PyTorch safetensors"},
        {"\x89HDF", "HDF5; save the matrix as .npy"},
        {"version https://git-lfs", "a Git LFS pointer; fetch the file itself"}};
    return source_refuse_magics(source, magics, COUNT_OF(magics));
}

/* In a file that is named as TSV, a line of two integers may also be an id and its one weight. */
static bool is_word2vec(const struct input *input)
{
    uint64_t dim;
    if (!words_detect_header(input->source, &dim)) return false;
    struct source preview = source_preview(input->source);
    struct text line;
    if (!input->format) return true;
    words_take_line(&preview, &line);
    return dim > 1 && words_take_line(&preview, &line) && words_count_numbers(line) >= dim;
}

bool text_file_open(struct input *input)
{
    const struct format *given = input->request->format;
    input->source = input_allocate(input, 1, sizeof *input->source);
    if (!source_open(input->source, input->request->path) || !refuse_other_formats(input->source))
        return false;
    if (given && given->traits & FORMAT_WORDS) return words_begin(input);
    if (input->format == &jsonl_format || (!given && json_rows_detect(input->source)))
        return jsonl_begin(input);
    if (given || !is_word2vec(input)) return csv_begin(input);
    input->format = NULL;
    return words_begin(input);
}

bool input_add_id(struct input *input, struct source *source, uint64_t line, struct text id)
{
    int64_t integer;
    bool needs_integer = input->request->has_integer_words;
    if (needs_integer) id = text_trim(id);
    if (needs_integer && !text_to_integer(id, &integer))
        return source_fail(
            source, line, "'%.*s' is not a 64-bit integer; remove it, or leave --integer-words out",
            SHOWN(id));
    if (needs_integer) id.start += *id.start == '+';
    if (text_bytes(id) > EMBTIER_MAX_TEXT_BYTES)
        return source_fail(source, line, "the id '%.*s...' has %s bytes, and the limit is %s",
                           SHOWN(id), cli_count(text_bytes(id)).text,
                           cli_count(EMBTIER_MAX_TEXT_BYTES).text);
    if (!input->noted_spaces && text_bytes(text_trim(id)) < text_bytes(id)) {
        cli_note("%s: the id '%.*s' is kept with the spaces around it", source->name, SHOWN(id));
        input->noted_spaces = true;
    }
    if (input->has_words) {
        input->has_real_word = input->has_real_word || !text_to_integer(id, &integer);
        input->words_not_utf8 += !text_is_utf8(id);
    }
    ids_add(&input->ids, id.start, text_bytes(id));
    return true;
}

/* Returns whether the file is a CSV or TSV whose first row is two or more floats, and no id. */
static bool is_bare_matrix(const char *path)
{
    const struct format *format = format_of_extension(path);
    if ((format != &csv_format && format != &tsv_format) || file_is_absent(path)) return false;
    struct source source;
    struct text line = {0};
    bool is_matrix = false;
    if (source_open(&source, path) && words_take_line(&source, &line)) {
        struct text first = {line.start, line.start};
        while (first.end < line.end && !strchr("\t,;", *first.end)) first.end++;
        is_matrix = cell_kind(first, false) > CELL_INTEGER && cell_kind(line, false) == CELL_LIST;
    }
    source_close(&source);
    return is_matrix;
}

static bool is_named_as_ids(const char *path)
{
    const char *slash = strrchr(path, '/');
    return strcasestr(slash ? slash : path, "meta") || strcasestr(slash ? slash : path, "label");
}

void text_file_pair(struct input *input)
{
    struct input_request *request = input->request;
    struct files *files = &input->files;
    const char *ending = request->keys ? strrchr(request->keys, '.') : NULL;
    if (ending && strstr(".txt.tsv.csv.", input_text(input, "%s.", ending)) &&
        !file_is_absent(request->keys)) {
        request->words = request->keys;
        request->keys = NULL;
    }
    if (files->count != 2 || request->words || request->keys || request->is_dense) return;
    bool is_ids[2];
    for (size_t i = 0; i < 2; i++) {
        const struct format *format = format_of_extension(files->paths[i]);
        if (format && !(format->traits & FORMAT_TEXT)) return;
        is_ids[i] = is_named_as_ids(files->paths[i]);
    }
    if (is_ids[0] == is_ids[1])
        for (size_t i = 0; i < 2; i++) is_ids[i] = is_bare_matrix(files->paths[1 - i]);
    if (is_ids[0] == is_ids[1]) return;
    request->words = files->of_ids = files->paths[is_ids[1]];
    files->paths[0] = files->paths[is_ids[0]];
    files->count = 1;
}
