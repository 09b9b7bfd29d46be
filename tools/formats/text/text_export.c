/* Writes a table as CSV, TSV, JSON Lines or word vectors. */
#include "survey.h"
#include "text_file.h"
#include "tools/formats/output.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static char separator_of(const struct format *format)
{
    if (format->traits & FORMAT_WORDS) return ' ';
    return format == &tsv_format ? '\t' : ',';
}

static bool has_any(struct text id, const char *bytes)
{
    for (const char *at = id.start; at < id.end; at++)
        if (strchr(bytes, *at)) return true;
    return false;
}

/* Returns false if the format cannot hold the id. has_any counts a NUL among any bytes. */
static bool put_id(const struct format *format, FILE *file, struct text id)
{
    if (format == &jsonl_format) {
        json_t *string = json_stringn(id.start, text_bytes(id));
        bool ok = string && json_dumpf(string, file, JSON_ENCODE_ANY) == 0;
        json_decref(string);
        return ok;
    }
    bool is_word = format->traits & FORMAT_WORDS;
    if (is_word ? id.start == id.end || has_any(id, " \t\r\n")
                : has_any(id, "") || !text_is_utf8(id))
        return false;
    /* Quotes also tell an import that an id such as 1.0 is text. */
    bool needs_quotes = !is_word && (id.start == id.end || has_any(id, "\t,;|\" \r\n") ||
                                     cell_kind(id, false) > CELL_INTEGER);
    if (needs_quotes) putc('"', file);
    for (const char *at = id.start; at < id.end; at++) {
        if (needs_quotes && *at == '"') putc('"', file);
        putc(*at, file);
    }
    if (needs_quotes) putc('"', file);
    return true;
}

/* Nine digits tell all floats apart. The words for the rest are those that Python's json reads. */
static void put_weights(const struct format *format, FILE *file, const float *weights, size_t dim)
{
    if (format == &word2vec_binary_format) {
        fwrite(weights, sizeof *weights, dim, file);
        return;
    }
    for (size_t i = 0; i < dim; i++) {
        if (i > 0) putc(separator_of(format), file);
        if (isfinite(weights[i]))
            fprintf(file, "%.9g", (double)weights[i]);
        else
            fputs(isnan(weights[i]) ? "NaN" : weights[i] > 0 ? "Infinity" : "-Infinity", file);
    }
}

/* Spreadsheets ignore the quotes of a cell, and any mark that they heed would change the id for
 * every other reader. So the id stays as it is, and the user is told once. */
static void note_spreadsheets(struct output *output, struct text id)
{
    if (output->noted_spreadsheets || id.start == id.end ||
        !(strchr("=+-@\t\r", *id.start) || cell_kind(id, false) >= CELL_INTEGER))
        return;
    output->noted_spreadsheets = true;
    cli_note(
        "the ids are written unchanged, so a spreadsheet would take one such as '%.*s' for a "
        "formula or a number; there, import the column 'id' as text instead of opening the file",
        SHOWN(id));
}

static bool put_rows(struct output *output, FILE *file, size_t row_count)
{
    const struct format *format = output->format;
    bool is_json = format == &jsonl_format;
    for (size_t row = 0, bytes; row < row_count; row++) {
        if (is_json) fputs("{\"id\":", file);
        if (output->has_ids) {
            const char *start = ids_at(&output->ids, row, &bytes);
            struct text id = {start, start + bytes};
            if (!put_id(format, file, id))
                return REFUSE("%s cannot hold the id '%.*s'; export to %ssafetensors", format->name,
                              SHOWN(id), text_is_utf8(id) && !is_json ? "jsonl or " : "");
            if (format == &csv_format || format == &tsv_format) note_spreadsheets(output, id);
        } else {
            int64_t key = ((const int64_t *)output->keys.data)[row];
            if (output->keys.type == VALUE_UINT64)
                fprintf(file, "%" PRIu64, (uint64_t)key);
            else
                fprintf(file, "%" PRId64, key);
        }
        if (is_json) fputs(",\"vector\":[", file);
        if (!is_json) putc(separator_of(format), file);
        put_weights(format, file, (const float *)(output->rows.data + row * output->rows.row_bytes),
                    output->description.dim);
        fputs(is_json ? "]}\n" : "\n", file);
    }
    return true;
}

static bool put_header(struct output *output, FILE *file, size_t row_count)
{
    const struct format *format = output->format;
    if (format == &jsonl_format || format == &glove_format) return true;
    if (format->traits & FORMAT_WORDS) {
        fprintf(file, "%zu %u\n", row_count, output->description.dim);
        return true;
    }
    fputs("id", file);
    for (unsigned i = 0; i < output->description.dim; i++)
        fprintf(file, "%cv%u", separator_of(format), i);
    putc('\n', file);
    return true;
}

/* Appends to the output's file what put prints. */
static bool append(struct output *output, bool (*put)(struct output *, FILE *, size_t),
                   size_t row_count)
{
    char *text = NULL;
    size_t bytes = 0;
    FILE *memory = open_memstream(&text, &bytes);
    if (!memory) return REFUSE("out of memory");
    bool ok = put(output, memory, row_count), is_whole = !ferror(memory);
    is_whole &= fclose(memory) == 0;
    ok = ok && (is_whole || REFUSE("out of memory")) &&
         output_put(output, output->files[0], output->text_bytes, text, bytes);
    output->text_bytes += bytes;
    free(text);
    return ok;
}

bool text_export_begin(struct output *output)
{
    size_t length = strlen(output->target);
    if (length > 3 && strcmp(output->target + length - 3, ".gz") == 0)
        return REFUSE("an export is not compressed; leave .gz off '%s', and run gzip on the result",
                      output->target);
    return output_create(output, NULL) >= 0 && append(output, put_header, output->row_count);
}

bool text_export_rows(struct output *output, size_t row_count)
{
    return append(output, put_rows, row_count);
}
