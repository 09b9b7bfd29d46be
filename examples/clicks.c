/* Turns the lines of a click log, or random draws, into keys. */
#include "clicks.h"

#include <ctype.h>
#include <embtier.h>
#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* All fields share one table, so the same value in two fields must map to two keys. */
static int64_t key_of(size_t field, const void *value, size_t value_bytes)
{
    return (int64_t)((uint64_t)embtier_hash_text(value, value_bytes) + field);
}

static double unit_interval(int64_t hash)
{
    return (double)((uint64_t)hash >> 11) * 0x1p-53;
}

static double next_random(struct clicks *clicks)
{
    clicks->random++;
    return unit_interval(key_of(0, &clicks->random, sizeof clicks->random));
}

/* Generates one impression. Ids follow Zipf's law, from 16 values in most fields to a billion in a
 * few. Each id has a hidden linear effect on clicks, and the first two fields also interact. */
static bool make_up(struct clicks *clicks, int64_t keys_out[FIELDS], bool *clicked_out)
{
    if (clicks->done == clicks->total) return false;
    clicks->done++;
    double logit = -1.5, match = 8;
    for (size_t field = 0; field < FIELDS; field++) {
        double id_bits = field < 24 ? 4 : field < 33 ? 10 : 30;
        uint64_t id = (uint64_t)exp2(id_bits * next_random(clicks)) * FIELDS + field;
        keys_out[field] = key_of(0, &id, sizeof id);
        double appeal = unit_interval(keys_out[field]) - 0.5;
        logit += 0.8 * appeal;
        if (field < 2) match *= appeal;
    }
    *clicked_out = next_random(clicks) < 1 / (1 + exp(-logit - match));
    return true;
}

__attribute__((format(printf, 2, 3))) static bool refuse(struct clicks *clicks, const char *format,
                                                         ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "\ndemo: %s", clicks->path);
    if (clicks->line_number > 0) fprintf(stderr, ":%zu", clicks->line_number);
    fputs(": ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    clicks->failed = true;
    return false;
}

/* Reads a line that ends in LF, CRLF or CR. Returns false on an error or at the end of the file. */
static bool read_line(struct clicks *clicks)
{
    size_t length = 0;
    int byte;
    clicks->line_number++;
    while ((byte = getc_unlocked(clicks->file)) != EOF && byte != '\n' && byte != '\r') {
        if (byte == '\0')
            return refuse(clicks, "this is not UTF-8 text; if it is compressed, unpack it first");
        if (length == sizeof clicks->line - 1)
            return refuse(clicks, "the line is longer than %zu bytes; is this a click log?",
                          length);
        clicks->line[length++] = (char)byte;
    }
    if (ferror(clicks->file)) {
        clicks->line_number = 0; /* No line is at fault. */
        return refuse(clicks, "%s", strerror(errno));
    }
    if (byte == '\r' && (byte = getc(clicks->file)) != '\n') ungetc(byte, clicks->file);
    clicks->line[length] = '\0';
    clicks->done += length + 1;
    return length > 0 || byte != EOF;
}

/* Drops the spaces and quotes that spreadsheets put around a value. */
static char *trim(char *text)
{
    text += strspn(text, " \"");
    size_t length = strlen(text);
    while (length > 0 && strchr(" \"", text[length - 1])) text[--length] = '\0';
    return text;
}

/* Splits a line into its first 1 + FIELDS columns. Returns the number of columns, ignoring empty
 * ones beyond those. */
static size_t split(char *line, char *columns_out[1 + FIELDS])
{
    const char *separator = strchr(line, '\t')  ? "\t"
                            : strchr(line, ';') ? ";"
                            : strchr(line, '|') ? "|"
                                                : ",";
    size_t count = 0;
    for (size_t at = 0; line; at++) {
        char *column = trim(strsep(&line, separator));
        if (at < 1 + FIELDS) columns_out[at] = column;
        if (at < 1 + FIELDS || *column) count = at + 1;
    }
    return count;
}

static bool read_number(const char *text, double *number_out)
{
    char *end;
    *number_out = strtod(text, &end);
    return end != text && *end == '\0' && isfinite(*number_out);
}

/* An empty value gets a key too, because a missing value is informative. */
static bool parse(struct clicks *clicks, char *const columns[1 + FIELDS], int64_t keys_out[FIELDS],
                  bool *clicked_out)
{
    double number;
    if (!read_number(columns[0], &number) || (number != 0 && number != 1))
        return refuse(clicks, "the label is '%.40s', but must be 0 or 1", columns[0]);
    *clicked_out = number == 1;
    for (size_t field = 0; field < FIELDS; field++) {
        const char *text = columns[1 + field];
        if (field >= INTEGER_FIELDS || *text == '\0') {
            keys_out[field] = key_of(field, text, strlen(text));
        } else if (read_number(text, &number) && number == floor(number)) {
            int32_t bucket = number < 0 ? -1 : ilogb(number + 1);
            keys_out[field] = key_of(field, &bucket, sizeof bucket);
        } else {
            return refuse(clicks, "column %zu is '%.40s', but must be an integer or empty",
                          field + 2, text);
        }
    }
    return true;
}

bool clicks_next(struct clicks *clicks, int64_t keys_out[FIELDS], bool *clicked_out)
{
    if (!clicks->path) return make_up(clicks, keys_out, clicked_out);
    while (read_line(clicks)) {
        char *line = clicks->line, *columns[1 + FIELDS];
        if (strncmp(line, "\xEF\xBB\xBF", 3) == 0) line += 3; /* A byte order mark. */
        line += strspn(line, " \"");
        if (line[strspn(line, " \t,;|\"")] == '\0') continue;
        size_t count = split(line, columns);
        /* A title or header begins with a word, and has no integer after it. */
        double number;
        if (!clicks->past_header && (isalpha((unsigned char)*line) || *line == '#') &&
            (count == 1 || !read_number(columns[1], &number)))
            continue;
        clicks->past_header = true;
        if (count != 1 + FIELDS)
            return refuse(
                clicks, "expected 40 columns (a label, 13 integers, 26 ids), but found %zu", count);
        return parse(clicks, columns, keys_out, clicked_out);
    }
    return false;
}

bool clicks_open(struct clicks *clicks, const char *path, uint64_t impressions)
{
    *clicks = (struct clicks){.path = path, .total = impressions};
    if (!path) return true;
    struct stat status;
    clicks->file = fopen(path, "r");
    if (!clicks->file || fstat(fileno(clicks->file), &status) != 0)
        return refuse(clicks, "%s", strerror(errno));
    clicks->total = S_ISREG(status.st_mode) ? (uint64_t)status.st_size : 0;
    return true;
}

void clicks_close(struct clicks *clicks)
{
    if (clicks->file) fclose(clicks->file);
}
