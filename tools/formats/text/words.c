/* Word vectors. GloVe has a word and its numbers on each line. word2vec and fastText put "COUNT
 * DIM" above that, and binary word2vec has float32 bytes in the place of the numbers. */
#include "survey.h"
#include "text_file.h"

#include <string.h>

struct words {
    bool has_header, is_binary;
    uint64_t count;
    uint64_t odd_count, first_odd_line; /* These track words that are empty or contain spaces. */
    size_t shortest_number; /* The length of the shortest number that was not last on its line. */
};

static bool is_number(struct text field)
{
    double number;
    return text_to_number(field, VALUE_FLOAT32, &number);
}

bool words_take_line(struct source *source, struct text *line_out)
{
    do {
        size_t length;
        const char *line = source_take_line(source, &length);
        if (!line) return false;
        *line_out = text_trim((struct text){line, line + length});
    } while (line_out->start == line_out->end);
    return true;
}

size_t words_count_numbers(struct text line)
{
    size_t count = 0;
    while (is_number(text_take_last(&line)) && line.start < line.end) count++;
    return count;
}

bool words_end_in_weight(struct text line)
{
    return words_count_numbers(line) > 0 && cell_kind(text_take_last(&line), false) > CELL_INTEGER;
}

/* A word may end in a number, as "Apollo 11" does, if that cannot be a weight too many: a tab sets
 * it off, or it is an integer and no weight is. */
static bool is_set_apart(struct text word, struct text line)
{
    struct text weights = {word.end, line.end};
    if (memchr(word.start, '\t', text_bytes(word))) return false;
    bool has_tab =
        memchr(word.end, '\t', text_bytes((struct text){word.end, text_trim(weights).start}));
    if (!has_tab && cell_kind(text_take_last(&word), false) != CELL_INTEGER) return false;
    for (weights = text_trim(weights); !has_tab && weights.start < weights.end;)
        if (cell_kind(text_take_last(&weights), false) == CELL_INTEGER) return false;
    return true;
}

static bool fail_line(struct source *source, struct text line, size_t dim)
{
    size_t numbers = words_count_numbers(line);
    struct text field = text_take_last(&line);
    for (size_t i = 0; i < numbers; i++) field = text_take_last(&line);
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
static bool check_last_number(struct input *input, struct text field, size_t dim)
{
    enum { NUMBERS_TO_JUDGE_BY = 200 };
    const struct words *words = input->reader;
    struct source *source = input->source;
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

static bool read_line(struct input *input, struct text line, struct matrix rows, size_t row)
{
    struct words *words = input->reader;
    struct source *source = input->source;
    size_t dim = input->description.dim;
    struct text word = line, last = {0};
    double number;
    for (size_t column = dim; column-- > 0;) {
        struct text field = text_take_last(&word);
        if (!text_to_number(field, rows.type, &number)) return fail_line(source, line, dim);
        matrix_put(rows, row, column, number);
        size_t bytes = (size_t)(field.end - field.start) - (*field.start == '-');
        if (!last.start)
            last = field;
        else if (bytes < words->shortest_number)
            words->shortest_number = bytes;
    }
    /* A word may be empty if a leading space marks its position. */
    bool is_indented = line.start > source->buffer && is_blank(line.start[-1]);
    if ((word.start == word.end && !is_indented) ||
        (words_count_numbers(word) > 0 && !is_set_apart(word, line)))
        return fail_line(source, line, dim);
    if (last.start && last.end == source->next && !check_last_number(input, last, dim))
        return false;
    struct text rest = word;
    text_take_last(&rest);
    if ((word.start == word.end || rest.start < rest.end) && words->odd_count++ == 0)
        words->first_odd_line = source->line;
    return input_add_id(input, source, source->line, word);
}

/* The original tool ends each vector with a newline, and gensim does not. */
static bool skip_newlines(struct source *source)
{
    while (source_peek(source, 1) && *source->next == '\n') source->next++;
    return source_peek(source, 1);
}

static bool read_record(struct input *input, struct matrix rows, size_t row)
{
    enum { MAX_WORD_BYTES = 1 << 16 };
    const struct words *words = input->reader;
    struct source *source = input->source;
    size_t dim = input->description.dim, length = 0;
    while (length < MAX_WORD_BYTES && source_peek(source, length + 1) &&
           source->next[length] != ' ')
        length++;
    const char *word =
        length < MAX_WORD_BYTES ? source_take(source, length + 1 + dim * sizeof(float)) : NULL;
    if (!word)
        return source_fail(source, 0, "it is cut short or damaged in word %s of %s; copy it again",
                           cli_count(words->count + 1).text, cli_count(input->word_count).text);
    if (rows.type == VALUE_FLOAT32)
        memcpy((char *)rows.values + row * rows.row_bytes, word + length + 1, dim * sizeof(float));
    for (size_t column = 0; rows.type != VALUE_FLOAT32 && column < dim; column++) {
        float number;
        memcpy(&number, word + length + 1 + column * sizeof number, sizeof number);
        matrix_put(rows, row, column, number);
    }
    return input_add_id(input, source, 0, (struct text){word, word + length});
}

static bool words_read(struct input *input, size_t capacity, int64_t *keys_out, struct matrix rows,
                       size_t *count_out)
{
    (void)keys_out;
    struct words *words = input->reader;
    struct source *source = input->source;
    struct text line = {0};
    size_t count = 0;
    for (; count < capacity &&
           (words->is_binary ? skip_newlines(source) : words_take_line(source, &line));
         count++, words->count++) {
        if (words->has_header && words->count == input->word_count)
            return source_fail(
                source, words->is_binary ? 0 : source->line,
                "more follows the %s words that its first line counts; mend that line",
                cli_count(input->word_count).text);
        if (!(words->is_binary ? read_record(input, rows, count)
                               : read_line(input, line, rows, count)))
            return false;
    }
    *count_out = count;
    if (count < capacity && words->count < input->word_count)
        source_fail(source, 0, "it is cut short after %s of %s words; copy it again",
                    cli_count(words->count).text, cli_count(input->word_count).text);
    if (count == 0 && words->odd_count > 0 && !source->failed)
        cli_note("%s: spaces are in %s of the words, or take their place, first on line %s",
                 source->name, cli_count(words->odd_count).text,
                 cli_count(words->first_odd_line).text);
    return !source->failed;
}

#define WORD_VECTORS                                                                               \
    .traits = TEXT_TRAITS | FORMAT_WORDS, .open = text_file_open, .read_rows = words_read,         \
    TEXT_EXPORT

/* Opening a file as word2vec_format replaces that format with the text or the binary one. */
const struct format word2vec_format = {
    .name = "word2vec", .label = "word2vec (text or binary)", WORD_VECTORS};
const struct format word2vec_text_format = {.name = "word2vec-text", WORD_VECTORS};
const struct format word2vec_binary_format = {.name = "word2vec-binary", WORD_VECTORS};
const struct format glove_format = {.name = "glove", WORD_VECTORS};
const struct format fasttext_format = {.name = "fasttext", WORD_VECTORS};

/* Detects binary word2vec. Raw floats soon include a byte that no decimal number has. */
static bool looks_binary(const struct source *source, size_t dim)
{
    struct source preview = source_preview(source);
    struct text line;
    if (words_take_line(&preview, &line) && words_count_numbers(line) >= dim) return false;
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

static bool parse_header(struct text line, int64_t *count_out, int64_t *dim_out)
{
    return text_to_integer(text_take_last(&line), dim_out) && text_to_integer(line, count_out) &&
           *count_out >= 0 && *dim_out >= 0;
}

bool words_detect_header(const struct source *source, uint64_t *dim_out)
{
    struct source preview = source_preview(source);
    struct text line;
    int64_t count;
    return words_take_line(&preview, &line) && parse_header(line, &count, (int64_t *)dim_out);
}

static bool take_header(struct input *input, struct text line)
{
    struct words *words = input->reader;
    int64_t count, dim;
    words->has_header = parse_header(line, &count, &dim);
    if (!words->has_header)
        return !input->format ||
               source_fail(
                   input->source, 1,
                   "it is not 'COUNT DIM'; for a file with no such line give --format glove");
    input->word_count = (uint64_t)count;
    words_take_line(input->source, &line);
    if (!input_set_dim(input, input->source->name, (uint64_t)dim)) return false;
    if (!input->format || input->format == &word2vec_format)
        input->format = looks_binary(input->source, (size_t)dim) ? &word2vec_binary_format
                                                                 : &word2vec_text_format;
    words->is_binary = input->format == &word2vec_binary_format;
    return true;
}

static bool begins_with_fraction(struct text line)
{
    const char *end = line.start;
    while (end < line.end && !is_blank(*end)) end++;
    return memchr(line.start, '.', (size_t)(end - line.start)) &&
           is_number((struct text){line.start, end});
}

/* Returns whether the line is a word and dim numbers, once any number in the word is set apart. */
static bool fits(struct text line, size_t dim)
{
    struct text word = line;
    size_t numbers = words_count_numbers(line);
    for (size_t i = 0; i < dim; i++) text_take_last(&word);
    return numbers == dim || (numbers > dim && is_set_apart(word, line));
}

/* Infers the dim from the first line of a file without a header. If the next two lines agree on
 * another dim, that one wins, so that the error names the first line. */
static bool find_dim(struct input *input, bool format_is_given)
{
    struct source *source = input->source, preview = source_preview(source);
    struct text lines[3] = {0};
    size_t dims[3] = {0}, count = 0, fractions = 0;
    for (; count < 3 && words_take_line(&preview, &lines[count]); count++) {
        dims[count] = words_count_numbers(lines[count]);
        fractions += begins_with_fraction(lines[count]);
    }
    if (dims[0] == 0) return words_take_line(source, &lines[0]) && fail_line(source, lines[0], 0);
    if (fractions == count && !format_is_given)
        return source_fail(source, 0,
                           "its lines begin with numbers, not words; for a bare matrix give "
                           "--dense or --words, for a first column of ids give --keys 1, "
                           "or if those are the words give --format glove");
    input->format = &glove_format;
    size_t dim = dims[1] > 0 && dims[1] == dims[2] ? dims[1] : dims[0];
    /* The first words may all end in numbers. A tab shows that, or the many lines that have fewer.
     */
    const char *tab = memchr(lines[0].start, '\t', text_bytes(lines[0]));
    size_t fewest = tab ? words_count_numbers((struct text){tab - 1, lines[0].end}) : dim;
    if (tab && words_end_in_weight((struct text){lines[0].start, tab})) fewest = dim;
    preview = source_preview(source);
    struct text line;
    size_t sampled = 0, shorter = 0;
    for (; sampled < SAMPLE_ROWS && words_take_line(&preview, &line); sampled++)
        shorter += words_count_numbers(line) + 1 == dim;
    if (fewest == dim && 2 * shorter >= sampled) fewest--;
    bool all_fit = fewest > 0;
    for (size_t i = 0; i < count; i++) all_fit &= fits(lines[i], fewest);
    return input_set_dim(input, source->name, all_fit ? fewest : dim);
}

bool words_begin(struct input *input)
{
    struct words *words = input->reader = input_allocate(input, 1, sizeof *words);
    struct source *source = input->source;
    words->shortest_number = SIZE_MAX;
    input->has_words = true;
    input->description.key_type = EMBTIER_KEY_TEXT;
    struct source preview = source_preview(source);
    struct text line;
    if (!words_take_line(&preview, &line))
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
    return words->has_header || find_dim(input, is_glove);
}
