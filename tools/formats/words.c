/* Word vectors. GloVe has a word and its numbers on each line. word2vec and fastText put "COUNT
 * DIM" above that, and binary word2vec has float32 bytes in the place of the numbers. */
#include "input.h"
#include "source.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct text {
    const char *start, *end;
};

struct words {
    struct source source;
    bool has_header, is_binary;
    uint64_t count;
    bool has_text;                      /* At least one word is not an integer. */
    uint64_t odd_count, first_odd_line; /* These track words that are empty or contain spaces. */
    size_t shortest_number; /* The length of the shortest number that was not last on its line. */
};

#define SHOWN(text)                                                                                \
    (int)((text).end - (text).start > 40 ? 40 : (text).end - (text).start), (text).start

static bool is_space(char byte)
{
    return byte == ' ' || byte == '\t';
}

static struct text trim(struct text text)
{
    while (text.start < text.end && is_space(*text.start)) text.start++;
    while (text.start < text.end && is_space(text.end[-1])) text.end--;
    return text;
}

/* Removes and returns a line's last field. Lines are parsed from the end, because the word may
 * contain spaces. */
static inline struct text take_last(struct text *line)
{
    struct text field = {line->end, line->end};
    while (field.start > line->start && !is_space(field.start[-1])) field.start--;
    for (line->end = field.start; line->end > line->start && is_space(line->end[-1]);) line->end--;
    return field;
}

static bool parse_any_number(struct text field, double *number_out)
{
    char copy[384], *end;
    size_t length = (size_t)(field.end - field.start);
    if (length == 0 || length >= sizeof copy) return false;
    memcpy(copy, field.start, length);
    copy[length] = '\0';
    *number_out = strtod(copy, &end);
    return end == copy + length;
}

/* Up to 15 digits and their power of ten are exact doubles, so one division rounds as strtod does,
 * in a fraction of its time. */
static inline bool parse_number(struct text field, double *number_out)
{
    static const double powers[] = {1,   1e1, 1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                    1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15};
    const char *point = NULL;
    bool is_negative = field.start < field.end && *field.start == '-';
    const char *at = field.start + is_negative;
    if (field.end - at > 15 || field.end - at < 2) return parse_any_number(field, number_out);
    int64_t digits = 0;
    for (; at < field.end; at++) {
        unsigned digit = (unsigned)(*at - '0');
        if (digit <= 9)
            digits = digits * 10 + digit;
        else if (*at == '.' && !point)
            point = at;
        else
            return parse_any_number(field, number_out);
    }
    *number_out =
        (double)digits / powers[point ? field.end - point - 1 : 0] * (1 - 2 * is_negative);
    return true;
}

static bool parse_integer(struct text field, int64_t *integer_out)
{
    char copy[32], *end;
    if (field.end == field.start || field.end - field.start >= (ptrdiff_t)sizeof copy) return false;
    snprintf(copy, sizeof copy, "%.*s", SHOWN(field));
    errno = 0;
    *integer_out = *copy == '-' ? strtoll(copy, &end, 10) : (int64_t)strtoull(copy, &end, 10);
    return errno == 0 && end - copy == field.end - field.start;
}

/* Reads the next line that is not blank. Returns false at the end, or on an error. */
static bool take_line(struct source *source, struct text *line_out)
{
    do {
        size_t length;
        const char *line = source_take_line(source, &length);
        if (!line) return false;
        *line_out = trim((struct text){line, line + length});
    } while (line_out->start == line_out->end);
    return true;
}

/* Counts the numbers that end a line, excluding its first field. */
static size_t count_numbers(struct text line)
{
    size_t count = 0;
    double number;
    while (parse_number(take_last(&line), &number) && line.start < line.end) count++;
    return count;
}

static bool take_key(const struct input *input, struct text word, int64_t *key_out)
{
    struct source *source = &input->words->source;
    input->words->has_text = input->words->has_text || !parse_integer(word, key_out);
    *key_out = embtier_hash_text(word.start, (size_t)(word.end - word.start));
    return !input->request->has_integer_words || parse_integer(word, key_out) ||
           source_fail(source, input->words->is_binary ? 0 : source->line,
                       "'%.*s' is not a 64-bit integer; remove it, or leave --integer-words out",
                       SHOWN(word));
}

static bool fail_line(struct source *source, struct text line, size_t dim)
{
    size_t numbers = count_numbers(line);
    struct text field = take_last(&line);
    for (size_t i = 0; i < numbers; i++) field = take_last(&line);
    size_t length = (size_t)(field.end - field.start);
    if (numbers == 0 && (memchr(field.start, ',', length) || memchr(field.start, ';', length) ||
                         memchr(field.start, '"', length)))
        return source_fail(source, source->line,
                           "'%.*s' is not a number; put spaces or tabs between numbers, a point "
                           "before decimals, and no quotes",
                           SHOWN(field));
    if (dim == 0)
        return source_fail(
            source, source->line,
            "it ends in '%.*s', so it is not a word and its numbers; remove any title, "
            "or see --help for the formats",
            SHOWN(field));
    return source_fail(
        source, source->line,
        "it has %zu number%s after '%.*s', but the dim is %zu; mend the line, or if the "
        "file is cut short copy it again",
        numbers, numbers == 1 ? "" : "s", SHOWN(field), dim);
}

/* A file without a final newline may have been truncated within its last number. */
static bool check_last_number(struct words *words, struct text field, size_t dim)
{
    enum { NUMBERS_TO_JUDGE_BY = 200 };
    struct source *source = &words->source;
    if (words->count * (dim - 1) >= NUMBERS_TO_JUDGE_BY &&
        (size_t)(field.end - field.start) - (*field.start == '-') < words->shortest_number)
        return source_fail(source, source->line,
                           "the file ends in '%.*s', shorter than any other number, and seems cut "
                           "short; copy it again, or if it is whole add a newline",
                           SHOWN(field));
    cli_note("%s: it ends in '%.*s' with no newline; check that it is not cut short", source->name,
             SHOWN(field));
    return true;
}

static bool read_line(struct input *input, struct text line, int64_t *key_out, struct matrix rows,
                      size_t row)
{
    struct words *words = input->words;
    struct source *source = &words->source;
    size_t dim = input->description.dim;
    struct text word = line, last = {0};
    double number;
    for (size_t column = dim; column-- > 0;) {
        struct text field = take_last(&word);
        if (!parse_number(field, &number)) return fail_line(source, line, dim);
        matrix_put(rows, row, column, number);
        size_t bytes = (size_t)(field.end - field.start) - (*field.start == '-');
        if (!last.start)
            last = field;
        else if (bytes < words->shortest_number)
            words->shortest_number = bytes;
    }
    /* A word may be empty if a leading space marks its position. It may contain spaces, unless it
     * ends in a number. */
    bool is_indented = line.start > source->buffer && is_space(line.start[-1]);
    if ((word.start == word.end && !is_indented) || count_numbers(word) > 0)
        return fail_line(source, line, dim);
    if (last.start && last.end == source->next && !check_last_number(words, last, dim))
        return false;
    struct text rest = word;
    take_last(&rest);
    if ((word.start == word.end || rest.start < rest.end) && words->odd_count++ == 0)
        words->first_odd_line = source->line;
    return take_key(input, word, key_out);
}

/* The original tool ends each vector with a newline, and gensim does not. */
static bool skip_newlines(struct source *source)
{
    while (source_peek(source, 1) && *source->next == '\n') source->next++;
    return source_peek(source, 1);
}

static bool read_record(struct input *input, int64_t *key_out, struct matrix rows, size_t row)
{
    enum { MAX_WORD_BYTES = 1 << 16 };
    struct source *source = &input->words->source;
    size_t dim = input->description.dim, length = 0;
    while (length < MAX_WORD_BYTES && source_peek(source, length + 1) &&
           source->next[length] != ' ')
        length++;
    const char *word =
        length < MAX_WORD_BYTES ? source_take(source, length + 1 + dim * sizeof(float)) : NULL;
    if (!word)
        return source_fail(source, 0, "it is cut short or damaged in word %s of %s; copy it again",
                           cli_count(input->words->count + 1).text,
                           cli_count(input->word_count).text);
    if (rows.type == VALUE_FLOAT32)
        memcpy((char *)rows.values + row * rows.row_bytes, word + length + 1, dim * sizeof(float));
    for (size_t column = 0; rows.type != VALUE_FLOAT32 && column < dim; column++) {
        float number;
        memcpy(&number, word + length + 1 + column * sizeof number, sizeof number);
        matrix_put(rows, row, column, number);
    }
    return take_key(input, (struct text){word, word + length}, key_out);
}

static void note_if_integers(const struct input *input)
{
    const struct words *words = input->words;
    if (words->count > 0 && !words->has_text && !input->request->has_integer_words &&
        !words->source.failed)
        cli_note("%s: every word is an integer, and is hashed as text; --integer-words would make "
                 "each its own key",
                 words->source.name);
}

static bool words_read(struct input *input, size_t capacity, int64_t *keys_out, struct matrix rows,
                       size_t *count_out)
{
    struct words *words = input->words;
    struct source *source = &words->source;
    struct text line = {0};
    size_t count = 0;
    for (;
         count < capacity && (words->is_binary ? skip_newlines(source) : take_line(source, &line));
         count++, words->count++) {
        if (words->has_header && words->count == input->word_count)
            return source_fail(
                source, words->is_binary ? 0 : source->line,
                "more follows the %s words that its first line counts; mend that line",
                cli_count(input->word_count).text);
        if (!(words->is_binary ? read_record(input, &keys_out[count], rows, count)
                               : read_line(input, line, &keys_out[count], rows, count)))
            return false;
    }
    *count_out = count;
    if (count < capacity && words->count < input->word_count)
        source_fail(source, 0, "it is cut short after %s of %s words; copy it again",
                    cli_count(words->count).text, cli_count(input->word_count).text);
    if (count == 0) note_if_integers(input);
    if (count == 0 && words->odd_count > 0 && !source->failed)
        cli_note("%s: spaces are in %s of the words, or take their place, first on line %s",
                 source->name, cli_count(words->odd_count).text,
                 cli_count(words->first_odd_line).text);
    return !source->failed;
}

#define WORD_VECTORS .traits = FORMAT_WORDS, .open = words_open, .read_rows = words_read

/* Opening a file as word2vec_format replaces that format with the text or the binary one. */
const struct format word2vec_format = {
    .name = "word2vec", .label = "word2vec (text or binary)", WORD_VECTORS};
const struct format word2vec_text_format = {.name = "word2vec-text", WORD_VECTORS};
const struct format word2vec_binary_format = {.name = "word2vec-binary", WORD_VECTORS};
const struct format glove_format = {.name = "glove", WORD_VECTORS};
const struct format fasttext_format = {.name = "fasttext", WORD_VECTORS};

static bool refuse_other_formats(struct source *source)
{
    static const char *const magics[][2] = {
        {"\x93NUMPY", ".npy, which is read from a plain file only, and not as words"},
        {"\xba\x16\x4f\x2f", "a fastText model; import the .vec file that goes with it"},
        {"\x80",
         "a Python pickle; from gensim use save_word2vec_format, and from PyTorch safetensors"},
        {"\x89HDF", "HDF5; save the matrix as .npy"},
        {"version https://git-lfs", "a Git LFS pointer; fetch the file itself"}};
    return source_refuse_magics(source, magics, COUNT_OF(magics));
}

/* Detects binary word2vec. Raw floats soon include a byte that no decimal number has. */
static bool looks_binary(const struct source *source, size_t dim)
{
    struct source preview = source_preview(source);
    struct text line;
    if (take_line(&preview, &line) && count_numbers(line) >= dim) return false;
    size_t available = (size_t)(source->end - source->next);
    const char *space = memchr(source->next, ' ', available);
    for (const char *at = source->next; at < source->end && at < source->next + 4096; at++) {
        unsigned char byte = *at;
        bool in_first_row = space && at > space && at <= space + dim * sizeof(float);
        if ((byte < ' ' && byte != '\n' && byte != '\r' && byte != '\t') ||
            (byte > '~' && in_first_row))
            return true;
    }
    return false;
}

static bool take_header(struct input *input, struct text line)
{
    struct words *words = input->words;
    int64_t count, dim;
    words->has_header = parse_integer(take_last(&line), &dim) && parse_integer(line, &count) &&
                        count >= 0 && dim >= 0;
    if (!words->has_header)
        return !input->format ||
               source_fail(
                   &words->source, 1,
                   "it is not 'COUNT DIM'; for a file with no such line give --format glove");
    input->word_count = (uint64_t)count;
    take_line(&words->source, &line);
    if (!input_set_dim(input, words->source.name, (uint64_t)dim)) return false;
    if (!input->format || input->format == &word2vec_format)
        input->format = looks_binary(&words->source, (size_t)dim) ? &word2vec_binary_format
                                                                  : &word2vec_text_format;
    words->is_binary = input->format == &word2vec_binary_format;
    return true;
}

static struct source *open_source(struct input *input, const char *path)
{
    input->words = input_allocate(input, 1, sizeof *input->words);
    input->words->shortest_number = SIZE_MAX;
    return source_open(&input->words->source, path) ? &input->words->source : NULL;
}

static bool begins_with_fraction(struct text line)
{
    double number;
    const char *end = line.start;
    while (end < line.end && !is_space(*end)) end++;
    return memchr(line.start, '.', (size_t)(end - line.start)) &&
           parse_number((struct text){line.start, end}, &number);
}

/* Infers the dim from the first line of a file without a header. If the next two lines agree on
 * another dim, that one wins, so that the error names the first line. */
static bool find_dim(struct input *input, bool format_is_given)
{
    struct source *source = &input->words->source, preview = source_preview(source);
    struct text lines[3] = {0};
    size_t dims[3] = {0}, count = 0, fractions = 0;
    for (; count < 3 && take_line(&preview, &lines[count]); count++) {
        dims[count] = count_numbers(lines[count]);
        fractions += begins_with_fraction(lines[count]);
    }
    if (dims[0] == 0) return take_line(source, &lines[0]) && fail_line(source, lines[0], 0);
    if (fractions == count && !format_is_given)
        return source_fail(
            source, 0,
            "its lines begin with numbers, not words; save a bare matrix as .npy, or "
            "if those are the words give --format glove");
    input->format = &glove_format;
    return input_set_dim(input, source->name,
                         dims[1] > 0 && dims[1] == dims[2] ? dims[1] : dims[0]);
}

bool words_open(struct input *input)
{
    struct source *source = open_source(input, input->request->path);
    if (!source || !refuse_other_formats(source)) return false;
    struct source preview = source_preview(source);
    struct text line;
    if (!take_line(&preview, &line))
        return source_fail(
            source, 0,
            preview.failed || !source->ended
                ? "its first line has a NUL byte or is over 1 MiB, so it is not text, "
                  "and it is in no other format that --help lists"
                : "it is empty");
    /* GloVe files often have a header added. A line of two integers is a data row only if the dim
     * is 1. */
    bool is_glove = input->format == &glove_format;
    if (is_glove) input->format = NULL;
    if (!(is_glove && input->request->dim == 1) && !take_header(input, line)) return false;
    return input->words->has_header || find_dim(input, is_glove);
}

bool word_list_open(struct input *input)
{
    return open_source(input, input->request->words);
}

bool word_list_read(struct input *input, size_t count, int64_t *keys_out)
{
    struct words *words = input->words;
    struct source *source = &words->source;
    struct text rest;
    for (size_t i = 0, length; i < count; i++, words->count++) {
        const char *word = source_take_line(source, &length);
        if (!word)
            return source_fail(source, 0, "it has %s words, for %s rows",
                               cli_count(words->count).text, cli_count(input->parts.rows).text);
        if (!take_key(input, (struct text){word, word + length}, &keys_out[i])) return false;
    }
    if (words->count == input->parts.rows && take_line(source, &rest))
        source_fail(source, source->line, "there are more words than the %s rows",
                    cli_count(words->count).text);
    if (words->count == input->parts.rows) note_if_integers(input);
    return !source->failed;
}

void words_close(struct words *words)
{
    if (words) source_close(&words->source);
}
