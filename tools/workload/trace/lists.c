/* Decides whether a cell is one id or a list of them.
 *
 * A trace is read once, so each cell is read as it looks, given the cells before it. What the
 * column has shown is weighed afterwards, and the run stops if the other reading is as likely. */
#include "number.h"
#include "pieces.h"
#include "reader.h"
#include "tools/workload/key_set.h"

#include <stdlib.h>
#include <strings.h>
#include <sys/param.h>

enum {
    UNKNOWN = 0,
    NONE = -1,            /* Beside the characters, the values of a given separator. */
    SETTLING_WORDS = 100, /* After this many ids that are words, a rare separator is text. */
    SAMPLED_CELLS = 2000,
    SAMPLED_PIECES = 20000,
    CELLS_TO_WEIGH = 100000, /* A long trace is weighed early too, to fail soon. */
};

/* The cells that have a separator, and were read in one way. */
struct tally {
    uint64_t cells;
    size_t fewest, most; /* Pieces in a cell. */
    char separator;
    struct example example;
};

/* The first cells of some kind, and their pieces. */
struct sample {
    struct key_set distinct_cells, distinct_pieces;
    size_t cells, pieces;
};

struct lists {
    int given;
    bool has_lines;   /* No column was picked, so each cell is a line of text. */
    bool keeps_lines; /* With --ids text, each line is one id. */
    uint64_t cells, words, bracketed;
    uint64_t records; /* The lines with several pieces that have digits, as those of a log do. */

    struct tally split;
    enum piece_kind split_kind;
    bool has_ungrouped;
    struct tally kept;   /* They look like lists, but the column had settled as text. */
    struct tally prose;  /* They look like names. */
    struct tally tuples; /* They are in round brackets, as a compound key may be. */
    struct tally runs;   /* They are numbers that an unusual character joins. */
    struct tally codes;  /* They are codes that such a character joins. */
    struct sample prose_sample, codes_sample;
};

struct lists *lists_new(void)
{
    return cli_allocate(1, sizeof(struct lists));
}

static void sample_free(struct sample *sample)
{
    key_set_free(&sample->distinct_cells);
    key_set_free(&sample->distinct_pieces);
}

void lists_free(struct lists *lists)
{
    sample_free(&lists->prose_sample);
    sample_free(&lists->codes_sample);
    free(lists);
}

/* ---- The flag ---- */

static const char *find_equals(const char *value)
{
    return memrchr(value, '=', strlen(value) - 1);
}

int lists_separator_of(const char *value)
{
    const char *name = find_equals(value) ? find_equals(value) + 1 : value;
    if (strcasecmp(name, "none") == 0) return NONE;
    if (strcasecmp(name, "space") == 0) return ' ';
    if (strcasecmp(name, "tab") == 0 || strcmp(name, "\\t") == 0) return '\t';
    if (strlen(name) != 1)
        cli_usage_error("--list-separator takes one character, space, tab or none; not '%s'", name);
    return (unsigned char)*name;
}

static bool is_named(const struct stream *stream, struct text name)
{
    int64_t number;
    if (text_to_integer(name, &number))
        return (size_t)number == 1 + (stream->picked->name ? stream->index : stream->picked->index);
    return strlen(stream->name) == text_bytes(name) &&
           strncasecmp(stream->name, name.start, text_bytes(name)) == 0;
}

bool lists_configure(struct reader *reader)
{
    const struct trace_options *options = reader->options;
    struct lists *first = reader->streams->lists;
    first->has_lines = reader->is_untyped && options->columns->count == 0;
    first->keeps_lines = first->has_lines && options->ids == TRACE_IDS_TEXT;
    for (size_t i = 0; i < options->list_separators.count; i++) {
        const char *value = options->list_separators.items[i];
        const char *equals = find_equals(value);
        int separator = lists_separator_of(value);
        bool is_used = false;
        for (struct stream *at = reader->streams; at < reader->streams + reader->stream_count;
             at++) {
            if (equals && !is_named(at, (struct text){value, equals})) continue;
            if (equals || !at->lists->given) at->lists->given = separator;
            is_used = true;
        }
        if (!is_used)
            return place_fail(reader->place,
                              "--list-separator '%s' names none of the picked columns", value);
    }
    return true;
}

/* Returns the flag that gives the column this separator. */
static struct cli_list flag_for(const struct stream *stream, int separator)
{
    struct cli_list flag;
    const char *name = separator == NONE  ? "none"
                       : separator == ' ' ? "space"
                                          : (char[]){(char)separator, '\0'};
    snprintf(flag.text, sizeof flag.text, "--list-separator '%s=%s'",
             *stream->name ? stream->name : cli_count(stream->picked->index + 1).text, name);
    return flag;
}

/* ---- Weighing a column ---- */

static bool fail_unsure(const struct stream *stream, const struct tally *tally)
{
    return place_fail(
        tally->example.place,
        "'%s' in %s could be one id or a list of ids; add %s for one id, or %s for a list",
        tally->example.text, stream_label(stream).text, flag_for(stream, NONE).text,
        flag_for(stream, tally->separator).text);
}

static bool split_is_unsure(const struct lists *lists)
{
    const struct tally *split = &lists->split;
    bool is_weak = strchr(" ,", split->separator), has_words = lists->split_kind == PIECE_WORDS;
    /* 1,234 and 1,5 may be numbers, and a few odd cells may be damaged or be names. */
    if (is_weak && (!lists->has_ungrouped || split->most <= 2)) return true;
    if ((is_weak || has_words) && split->cells < lists->cells / 20) return true;
    if (lists->prose.cells > 0 && lists->prose.separator == split->separator) return true;
    /* A postcode, a phone number or a compound key always has the same few pieces. */
    if (split->fewest < split->most || split->cells < lists->cells) return false;
    return has_words || split->most == 2 ||
           (split->most <= 4 &&
            (lists->split_kind == PIECE_CODE || (is_weak && split->cells >= 20)));
}

/* A name comes back as a whole. Lists of words, and lines of a log, are new each time though their
 * pieces are not. N-grams are so too, but they are short and of one length. */
static bool has_recurring_pieces(const struct tally *tally, const struct sample *sample)
{
    return sample->cells >= 20 && sample->pieces >= 3 * sample->cells &&
           (tally->most >= tally->fewest + 3 || tally->fewest >= 8) &&
           5 * sample->distinct_cells.count >= 4 * sample->cells &&
           3 * sample->distinct_pieces.count <= sample->pieces;
}

static bool weigh(const struct stream *stream)
{
    const struct lists *lists = stream->lists;
    if (lists->keeps_lines) return true;
    if (lists->split.cells > 0 && split_is_unsure(lists)) return fail_unsure(stream, &lists->split);
    if (lists->kept.cells > lists->cells / 20) return fail_unsure(stream, &lists->kept);
    if (has_recurring_pieces(&lists->prose, &lists->prose_sample))
        return fail_unsure(stream, &lists->prose);
    if (has_recurring_pieces(&lists->codes, &lists->codes_sample))
        return fail_unsure(stream, &lists->codes);
    if (lists->records >= 20 && lists->records >= lists->cells - lists->cells / 10)
        return place_fail(lists->prose.example.place,
                          "'%s' could be one id or a row of fields; pick the ids with --columns, "
                          "or add --ids text if each line is one id",
                          lists->prose.example.text);
    if (lists->tuples.cells > 1 && lists->tuples.most > 1 &&
        lists->tuples.fewest == lists->tuples.most && lists->tuples.most <= 4)
        return fail_unsure(stream, &lists->tuples);
    /* A date or an address has a few runs, and always as many. */
    return (lists->runs.most < lists->runs.fewest + 3 && lists->runs.most <= 7) ||
           fail_unsure(stream, &lists->runs);
}

bool lists_finish(const struct stream *stream)
{
    const struct lists *lists = stream->lists;
    const struct tally *whole = lists->kept.cells > 0 ? &lists->kept : &lists->prose;
    if (whole->cells == 0 && lists->runs.most > 2 && !strchr("-.", lists->runs.separator))
        whole = &lists->runs;
    if (!weigh(stream)) return false;
    if (lists->split.cells > 0)
        place_note(lists->split.example.place,
                   "'%s' in %s is read as a list of ids; if it is one id, add %s",
                   lists->split.example.text, stream_label(stream).text,
                   flag_for(stream, NONE).text);
    else if (whole->cells > 0)
        place_note(whole->example.place, "'%s' in %s is read as one id; if it is a list, add %s",
                   whole->example.text, stream_label(stream).text,
                   flag_for(stream, whole->separator).text);
    return true;
}

/* ---- Reading a cell ---- */

static bool count(const struct reader *reader, const struct stream *stream, struct tally *tally,
                  struct text cell, struct pieces pieces)
{
    if (tally->cells++ == 0)
        *tally = (struct tally){1, pieces.count, pieces.count, pieces.separator,
                                example_of(reader, cell)};
    tally->fewest = MIN(tally->fewest, pieces.count);
    tally->most = MAX(tally->most, pieces.count);
    return tally->cells != CELLS_TO_WEIGH || weigh(stream);
}

static void sample_add(struct sample *sample, struct text cell, struct pieces pieces)
{
    if (sample->pieces + pieces.count > SAMPLED_PIECES || sample->cells == SAMPLED_CELLS) return;
    if (!sample->distinct_cells.keys && !(key_set_init(&sample->distinct_cells, SAMPLED_CELLS) &&
                                          key_set_init(&sample->distinct_pieces, SAMPLED_PIECES)))
        exit(cli_finish(cli_fail("out of memory")));
    sample->cells++;
    sample->pieces += pieces.count;
    key_set_add(&sample->distinct_cells, embtier_hash_text(cell.start, text_bytes(cell)));
    for (struct text piece; pieces_next(&cell, pieces.separator, &piece);)
        key_set_add(&sample->distinct_pieces, embtier_hash_text(piece.start, text_bytes(piece)));
}

static bool add_pieces(struct reader *reader, struct stream *stream, struct text cell,
                       char separator)
{
    for (struct text piece; pieces_next(&cell, separator, &piece);)
        if (!ids_add_text(reader, stream, piece)) return false;
    return true;
}

static bool add_single(struct reader *reader, struct stream *stream, struct text cell)
{
    struct lists *lists = stream->lists;
    struct pieces runs = {0};
    runs.count = pieces_count_runs(cell, &runs.separator);
    lists->words += runs.count == 0;
    if (runs.count == 0 && lists->cells <= CELLS_TO_WEIGH) {
        struct pieces codes = pieces_of_codes(cell);
        if (codes.count > 1) sample_add(&lists->codes_sample, cell, codes);
        if (codes.count > 1 && !count(reader, stream, &lists->codes, cell, codes)) return false;
    }
    return (runs.count < 2 || count(reader, stream, &lists->runs, cell, runs)) &&
           ids_add_text(reader, stream, cell);
}

static bool has_settled_as_text(const struct lists *lists, char separator)
{
    if (lists->keeps_lines) return true;
    if (lists->split.cells > 0 || lists->bracketed > 0) return false;
    return lists->words >= SETTLING_WORDS || (lists->prose.cells > 0 && strchr(" ,;", separator));
}

/* Among words, "()" and "(1)" are words too. */
static bool is_bracketed_list(const struct lists *lists, struct text cell)
{
    if (!brackets_enclose(cell)) return false;
    if (lists->given || lists->bracketed > 0) return true;
    return !has_settled_as_text(lists, '[') &&
           (lists->words == 0 || *cell.start == '[' || memchr(cell.start, ',', text_bytes(cell)));
}

/* Returns whether brackets hold only words and spaces, which may be one name or a list. */
static bool holds_phrase(struct text list)
{
    struct text inside = {list.start + 1, list.end - 1};
    for (const char *at = inside.start; at < inside.end; at++)
        if (strchr(",'\"[(.", *at)) return false;
    return pieces_of(inside).kind == PIECE_WORDS;
}

bool lists_add_cell(struct reader *reader, struct stream *stream, struct text cell)
{
    struct lists *lists = stream->lists;
    struct text trimmed = text_trim(cell);
    if (text_bytes(trimmed) == 0) return true;
    if (lists->given == NONE) return ids_add_text(reader, stream, cell);
    /* Most cells are only digits. */
    if (pieces_count_runs(trimmed, &(char){0}) == 1) {
        lists->cells++;
        return ids_add_text(reader, stream, cell);
    }
    if (is_bracketed_list(lists, trimmed)) {
        lists->bracketed++;
        bool is_tuple = *trimmed.start == '(' && !lists->given;
        if (is_tuple && !count(reader, stream, &lists->tuples, trimmed, pieces_of(trimmed)))
            return false;
        if (!holds_phrase(trimmed)) return brackets_add(reader, stream, trimmed);
        cell = trimmed = text_trim((struct text){trimmed.start + 1, trimmed.end - 1});
    }
    if (lists->given) return add_pieces(reader, stream, cell, (char)lists->given);

    struct pieces pieces = pieces_of(trimmed);
    lists->cells += !ids_is_missing(trimmed);
    if (!pieces.separator || (pieces.separator == ',' && number_is_rounded(trimmed)))
        return add_single(reader, stream, cell);
    if (pieces.is_nested && !has_settled_as_text(lists, pieces.separator))
        return place_fail(
            reader->place,
            "each piece of '%.*s' in %s has several values, such as an id and a weight; keep "
            "only the ids, or add %s if each piece is an id",
            SHOWN(trimmed), stream_label(stream).text, flag_for(stream, pieces.separator).text);
    /* Among plain words, "3," and "2,000" are words too. */
    bool is_word = stream->plain_words > 0 && lists->split.cells == 0 &&
                   pieces.kind == PIECE_NUMBER && strchr(" ,;", pieces.separator);
    if (pieces.looks_like_list && !is_word && !has_settled_as_text(lists, pieces.separator)) {
        lists->split_kind = MAX(lists->split_kind, pieces.kind);
        lists->has_ungrouped |= !pieces.is_grouped || pieces.count > 7;
        return count(reader, stream, &lists->split, trimmed, pieces) &&
               add_pieces(reader, stream, cell, pieces.separator);
    }
    if (pieces.count == 0 && lists->split.cells > 0) return true;
    lists->words++;
    if (pieces.count < 2) return ids_add_text(reader, stream, cell);
    if (!pieces.looks_like_list) sample_add(&lists->prose_sample, trimmed, pieces);
    lists->records += lists->has_lines && !pieces.looks_like_list &&
                      pieces_with_digits(trimmed, pieces.separator) > 1;
    return count(reader, stream, pieces.looks_like_list ? &lists->kept : &lists->prose, trimmed,
                 pieces) &&
           ids_add_text(reader, stream, cell);
}
