/* --words: a file with a line for each row of another file. The line is the row's id, or it has
 * more, as a vocabulary with counts and the TensorFlow projector's metadata do. */
#include "rows.h"
#include "survey.h"
#include "text_file.h"

#include <string.h>
#include <sys/stat.h>

enum { MAX_CELLS = 1024 };

struct word_list {
    struct source source;
    struct rows *rows; /* NULL unless the lines are split into cells. */
    size_t column;
    bool drops_number; /* A space and a number follow each word. */
    bool drops_spaces; /* Every line ends in spaces, which are then no part of the words. */
    uint64_t count;
};

struct sample {
    struct text lines[SAMPLE_ROWS];
    size_t count;
};

static size_t lines_with(const struct sample *sample, char byte)
{
    size_t count = 0;
    for (size_t i = 0; i < sample->count; i++)
        count += memchr(sample->lines[i].start, byte, text_bytes(sample->lines[i])) != NULL;
    return count;
}

static bool all_are_quoted(const struct sample *sample)
{
    for (size_t i = 0; i < sample->count; i++)
        if (*sample->lines[i].start != '"' || text_bytes(sample->lines[i]) < 2) return false;
    return true;
}

/* Returns whether every line is a different word, that separator, and a count or a position. A
 * vocabulary's counts fall, which sets it apart from a list of names such as "Apollo 11". */
static bool is_vocabulary(const struct sample *sample, char separator)
{
    struct text words[SAMPLE_ROWS];
    int64_t last = 0, first = 0, number;
    bool falls = true, counts_up = true;
    for (size_t i = 0; i < sample->count; i++, last = number) {
        struct text line = sample->lines[i];
        words[i] = (struct text){line.start, memrchr(line.start, separator, text_bytes(line))};
        if (!words[i].end || !text_to_integer((struct text){words[i].end + 1, line.end}, &number))
            return false;
        for (size_t j = 0; j < i; j++)
            if (text_bytes(words[j]) == text_bytes(words[i]) &&
                memcmp(words[j].start, words[i].start, text_bytes(words[i])) == 0)
                return false;
        if (i == 0) first = number;
        falls &= i == 0 || number <= last;
        counts_up &= (first == 0 || first == 1) && number == first + (int64_t)i;
    }
    return sample->count > 1 && (falls || counts_up);
}

/* Returns whether every line has the separator, and the first begins with a name for the ids. */
static bool is_table(const struct sample *sample, char separator)
{
    if (sample->count == 0 || lines_with(sample, separator) < sample->count) return false;
    char name[48];
    snprintf(name, sizeof name, "%.*s", SHOWN(sample->lines[0]));
    *strchrnul(name, separator) = '\0';
    return id_name(name) > NAME_OF_INDEX;
}

static const char *find_separator(const struct sample *sample, const char *path)
{
    const struct format *format = format_of_extension(path);
    if (2 * lines_with(sample, '\t') > sample->count) return "\t";
    if (format == &csv_format)
        return lines_with(sample, ';') == sample->count && lines_with(sample, ',') < sample->count
                   ? ";"
                   : ",";
    if (sample->count > 0 && all_are_quoted(sample))
        return lines_with(sample, ',') == sample->count ? "," : " ";
    if (is_table(sample, ';')) return ";";
    return is_table(sample, ',') || is_vocabulary(sample, ',') ? "," : NULL;
}

/* Returns whether a regular file has one entry more than there are rows. rows may be NULL. */
static bool has_spare_line(const struct input *input, struct rows *rows)
{
    struct source source;
    struct stat status;
    struct text line;
    uint64_t count = 0;
    if (stat(input->request->words, &status) != 0 || !S_ISREG(status.st_mode)) return false;
    if (source_open(&source, input->request->words))
        while (rows ? rows_next(rows, &source) : words_take_line(&source, &line)) count++;
    source_close(&source);
    if (rows) rows->count = 0;
    return count == input->parts.rows + 1;
}

/* Picks the column that is best named, or else the first that does not just count the rows. */
static bool choose_column(struct input *input, struct word_list *list)
{
    struct rows *rows = list->rows;
    struct source preview = source_preview(&list->source);
    if (!rows_next(rows, &preview)) return false;
    size_t top_count = rows->count, named = 0, top_numbers = 0;
    enum id_name best = NAME_OTHER;
    for (size_t i = 0; i < top_count; i++) {
        if (id_name(rows->fields[i]) > best) best = id_name(rows->fields[named = i]);
        top_numbers += cell_kind(rows_cell(rows, i), false) >= CELL_INTEGER;
    }
    struct sampled_column columns[2] = {0};
    struct survey survey = {columns, .count = 2};
    for (; survey.rows < SAMPLE_ROWS && rows_next(rows, &preview); survey.rows++) {
        survey_add(&survey, 0, rows_cell(rows, 0));
        if (rows->count > 1) survey_add(&survey, 1, rows_cell(rows, 1));
        if (survey.rows == 0) survey.count = rows->count;
    }
    rows->count = 0;
    /* The projector's rule is that a file of several columns has a header. */
    bool has_header = input->parts.count
                          ? (best != NAME_OTHER || top_numbers == 0 || top_count > 1 ||
                             column_kind(&columns[0]) == CELL_TEXT) &&
                                has_spare_line(input, rows)
                          : survey.count > 1 && (top_numbers == 0 || best == NAME_OF_INDEX);
    has_header |= top_numbers == 0 && top_count > 1 && column_kind(&columns[1]) >= CELL_INTEGER;
    bool has_index = survey.count > 1 && !columns[0].skips && columns[0].first <= 2 &&
                     (column_kind(&columns[1]) == CELL_TEXT || best == NAME_OF_INDEX);
    list->column = has_header && (best > NAME_OF_LABEL || (has_index && best == NAME_OF_LABEL))
                       ? named + (top_count < survey.count)
                       : has_index;
    if (survey.count > 1)
        cli_note("%s: the ids are in column %zu of %zu", list->source.name, list->column + 1,
                 survey.count);
    return has_header;
}

static bool read_word(struct word_list *list, struct text *word_out)
{
    struct source *source = &list->source;
    if (list->rows) {
        if (!rows_next(list->rows, source)) return false;
        if (list->rows->count <= list->column)
            return source_fail(source, source->line, "it has no column %zu; mend the line",
                               list->column + 1);
        *word_out = rows_cell(list->rows, list->column);
        return true;
    }
    size_t length;
    const char *line = source_take_line(source, &length);
    if (!line) return false;
    *word_out = (struct text){line, line + length};
    if (list->drops_number || list->drops_spaces) word_out->end = text_trim(*word_out).end;
    if (!list->drops_number) return true;
    int64_t number;
    return (text_to_integer(text_take_last(word_out), &number) && text_bytes(*word_out) > 0) ||
           source_fail(source, source->line,
                       "it is not a word and its count, as the lines above are; mend it");
}

static bool check_end(struct word_list *list)
{
    struct text rest;
    if (list->rows ? rows_next(list->rows, &list->source) : words_take_line(&list->source, &rest))
        source_fail(
            &list->source, list->source.line,
            "there are more words than the %s rows; remove any header, or give --header yes",
            cli_count(list->count).text);
    return !list->source.failed;
}

bool word_list_read(struct input *input, size_t count)
{
    struct word_list *list = input->word_list;
    struct source *source = &list->source;
    for (size_t i = 0; i < count; i++, list->count++) {
        struct text word = {0};
        if (!read_word(list, &word))
            return source_fail(source, 0, "it has %s words, for %s rows",
                               cli_count(list->count).text,
                               input->parts.count ? cli_count(input->parts.rows).text : "more");
        if (!input_add_id(input, source, source->line, word)) return false;
    }
    return (count > 0 && list->count != input->parts.rows) || check_end(list);
}

static bool read_for_part(struct input *input, const struct part *part, uint64_t first,
                          size_t count)
{
    (void)part, (void)first;
    return word_list_read(input, count);
}

/* Above columns with tabs between them, the lines that have none are a title. */
static void skip_title(struct word_list *list, const struct sample *sample, char separator)
{
    struct text title;
    for (const struct text *line = sample->lines;
         separator == '\t' && !memchr(line->start, '\t', text_bytes(*line)); line++)
        words_take_line(&list->source, &title);
}

bool word_list_open(struct input *input)
{
    const char *path = input->request->words;
    struct word_list *list = input->word_list = input_allocate(input, 1, sizeof *list);
    input->read_ids = read_for_part;
    input->has_words = true;
    input->description.key_type = EMBTIER_KEY_TEXT;
    if (!source_open(&list->source, path)) return false;
    if (format_of_extension(path) == &jsonl_format)
        return source_fail(&list->source, 0,
                           "it is JSON; save the ids one on each line, in the order of the rows");

    struct source preview = source_preview(&list->source);
    struct sample sample = {0};
    while (sample.count < SAMPLE_ROWS && words_take_line(&preview, &sample.lines[sample.count]))
        sample.count++;
    const char *separator = find_separator(&sample, path);
    bool has_header = false;
    list->drops_spaces = sample.count > 1;
    for (size_t i = 0; i < sample.count; i++)
        list->drops_spaces &= sample.lines[i].end < preview.end && is_blank(*sample.lines[i].end);
    if (separator) {
        skip_title(list, &sample, *separator);
        list->rows = rows_new(MAX_CELLS);
        list->rows->separator = separator;
        list->rows->is_strict_table = list->rows->keeps_empty_string = true;
        list->rows->keeps_spaces = *separator != ' ';
        has_header = choose_column(input, list);
    } else if (is_vocabulary(&sample, ' ')) {
        list->drops_number = true;
        cli_note("%s: each line is read as a word and its count; if the numbers belong to the "
                 "words, put the lines in quotes",
                 list->source.name);
    } else if (sample.count > 0 && input->parts.count) {
        has_header = id_name(input_text(input, "%.*s", SHOWN(sample.lines[0]))) != NAME_OTHER &&
                     has_spare_line(input, NULL);
    }
    if (input->request->header != HEADER_UNKNOWN) has_header = input->request->header == HEADER_YES;
    struct text header;
    if (has_header) words_take_line(&list->source, &header);
    return !list->source.failed;
}

void word_list_close(struct word_list *list)
{
    if (list && list->rows) rows_free(list->rows);
    if (list) source_close(&list->source);
}
