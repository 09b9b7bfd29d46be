/* What the text formats share: word vectors, CSV, TSV and JSON Lines. They have no magic numbers,
 * and may come through a pipe, so one function opens them all and tells them apart. A function that
 * returns false has printed the reason, unless it only asks a question. */
#ifndef EMBTIER_FORMATS_TEXT_FILE_H
#define EMBTIER_FORMATS_TEXT_FILE_H

#include "text.h"
#include "tools/formats/input.h"
#include "tools/formats/source.h"

extern const struct format csv_format, tsv_format, jsonl_format, word2vec_format,
    word2vec_text_format, word2vec_binary_format, glove_format;

/* Each of these prepares to read input->source, and sets input->format. */
bool words_begin(struct input *input);
bool csv_begin(struct input *input);
bool jsonl_begin(struct input *input);

/* Returns whether the source begins with word2vec's line "COUNT DIM". */
bool words_detect_header(const struct source *source, uint64_t *dim_out);

/* Reads the next line that is not blank. Returns false at the end, or on an error. */
bool words_take_line(struct source *source, struct text *line_out);
/* Counts the numbers that end a line, excluding its first field. */
size_t words_count_numbers(struct text line);
/* Returns whether the line ends in a space and a number that is not written as an integer. */
bool words_end_in_weight(struct text line);

bool text_export_begin(struct output *output);
bool text_export_rows(struct output *output, size_t row_count);

#define TEXT_TRAITS (FORMAT_TEXT | FORMAT_HOLDS_IDS | FORMAT_NO_PLAIN_ROWS)
#define TEXT_EXPORT                                                                                \
    .refused_row_types = ~(1U << EMBTIER_FLOAT32), .holds_state = format_holds_no_state,           \
    .begin_export = text_export_begin, .write_rows = text_export_rows

#endif
