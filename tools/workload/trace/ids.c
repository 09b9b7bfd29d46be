/* Turns one id into its key, and watches for values that are not the ids that they seem to be. */
#include "number.h"
#include "reader.h"
#include "tools/workload/zipf.h"

#include <ctype.h>
#include <inttypes.h>

/* In a column with this many numbers per word, the words are taken for damage, not for ids. */
enum { NUMBERS_PER_STRAY = 100 };

static bool emit(struct reader *reader, struct stream *stream, int64_t value)
{
    /* A random-looking mask keeps user 7 apart from item 7. */
    int64_t mask = stream->picked->space == 0 ? 0 : zipf_key(stream->picked->space);
    struct trace_id id = {value ^ mask, value, stream->picked->table,
                          (size_t)(stream - reader->streams)};
    stream->ids++;
    if (++reader->id_count % 65536 == 0) cli_progress("Reading ids", reader->id_count, 0);
    return reader->consume(reader->context, &id);
}

static bool is_padding(const struct reader *reader, uint64_t value)
{
    return reader->options->has_padding && value == reader->options->padding;
}

static bool emit_number(struct reader *reader, struct stream *stream, uint64_t value)
{
    return is_padding(reader, value) || emit(reader, stream, (int64_t)value);
}

static bool emit_hash(struct reader *reader, struct stream *stream, struct text id)
{
    return emit(reader, stream, embtier_hash_text(id.start, text_bytes(id)));
}

static bool has_text_keys(const struct reader *reader, const struct stream *stream)
{
    return reader->options->ids == TRACE_IDS_TEXT || stream->picked->key_type == EMBTIER_KEY_TEXT;
}

bool ids_add_integer(struct reader *reader, struct stream *stream, uint64_t value, bool is_signed)
{
    if (!has_text_keys(reader, stream) || is_padding(reader, value))
        return emit_number(reader, stream, value);
    char digits[24];
    snprintf(digits, sizeof digits, is_signed ? "%" PRId64 : "%" PRIu64, value);
    return emit_hash(reader, stream, text_of(digits));
}

bool ids_is_missing(struct text text)
{
    static const char *const spellings[] = {"NA",  "N/A",  "n/a",  "#N/A", "<NA>", "NaN",
                                            "nan", "NULL", "null", "None", "\\N"};
    for (size_t i = 0; text_bytes(text) <= 4 && i < COUNT_OF(spellings); i++)
        if (text_is(text, spellings[i])) return true;
    return false;
}

static bool check_stray_words(const struct stream *stream)
{
    if (stream->words == 0 || stream->numbers / stream->words < NUMBERS_PER_STRAY) return true;
    return place_fail(
        stream->first_word.place,
        "'%s' is not a whole number, unlike the other ids in %s; fix the line, or add --ids text",
        stream->first_word.text, stream_label(stream).text);
}

/* Records what shows whether a column has both 007 and 7. */
static void watch_zeros(const struct reader *reader, struct stream *stream, struct text id)
{
    size_t digits = text_bytes(id);
    if (digits < stream->fewest_digits) stream->fewest_digits = digits;
    if (digits <= stream->most_padded_digits || digits < 2 || *id.start != '0' ||
        !isdigit((unsigned char)id.start[1]))
        return;
    stream->most_padded_digits = digits;
    stream->first_padded = example_of(reader, id);
}

static bool add_word(struct reader *reader, struct stream *stream, struct text id)
{
    if (reader->is_untyped && stream->words == 0 && ids_is_missing(id)) {
        if (stream->missing++ == 0) stream->first_missing = example_of(reader, id);
        return true;
    }
    if (number_is_rounded(text_trim(id)))
        return place_fail(reader->place,
                          "'%.*s' in %s was a float, so ids may have been rounded; save them as "
                          "whole numbers, or add --ids text",
                          SHOWN(id), stream_label(stream).text);
    if (stream->words++ == 0) stream->first_word = example_of(reader, id);
    if (stream->plain_words == 0) stream->plain_words += !text_has_digit(id);
    return check_stray_words(stream) && emit_hash(reader, stream, id);
}

static bool add_any(struct reader *reader, struct stream *stream, struct text id)
{
    uint64_t value;
    if (number_parse(text_trim(id), &value)) {
        stream->numbers += reader->is_untyped;
        watch_zeros(reader, stream, id);
        return emit_number(reader, stream, value);
    }
    /* Hex hashes without zero padding can be short, so accept any hex once the column has had a
     * hash. */
    if (!number_is_hash(id) && !(stream->has_hashes && number_parse_hex(id, &value)))
        return add_word(reader, stream, id);
    stream->has_hashes = true;
    stream->numbers += reader->is_untyped;
    return emit_hash(reader, stream, id);
}

bool ids_add_text(struct reader *reader, struct stream *stream, struct text id)
{
    enum trace_ids ids = reader->options->ids;
    uint64_t value;
    if (text_bytes(id) == 0) return true;
    if (has_text_keys(reader, stream)) {
        stream->plain_words += !text_has_digit(id);
        return (reader->options->has_padding && number_parse(id, &value) &&
                is_padding(reader, value)) ||
               emit_hash(reader, stream, id);
    }
    if (ids == TRACE_IDS_AUTO) return add_any(reader, stream, id);
    if ((ids == TRACE_IDS_HEX ? number_parse_hex : number_parse_decimal)(text_trim(id), &value))
        return emit_number(reader, stream, value);
    return place_fail(
        reader->place,
        "'%.*s' in %s is not a %s number of at most 64 bits; fix the line, or use --ids text",
        SHOWN(id), stream_label(stream).text, ids == TRACE_IDS_HEX ? "hex" : "decimal");
}

bool ids_finish(const struct stream *stream)
{
    if (!check_stray_words(stream)) return false;
    if (stream->words > 0 && stream->words < stream->numbers)
        place_note(stream->first_word.place,
                   "'%s' is read as a text id, though most of %s is numbers; if that is right, add "
                   "--ids text",
                   stream->first_word.text, stream_label(stream).text);
    else if (stream->plain_words == 0 && number_is_fraction(text_of(stream->first_word.text)))
        place_note(stream->first_word.place,
                   "%s holds fractions such as %s, which are read as text ids; check --columns, "
                   "whose numbers start at 1, or add --ids text if they are ids",
                   stream_label(stream).text, stream->first_word.text);
    if (stream->missing > 0)
        place_note(stream->first_missing.place,
                   "'%s' is left out as a missing value (%s in %s); if it is an id, add --ids text",
                   stream->first_missing.text, cli_count(stream->missing).text,
                   stream_label(stream).text);
    if (stream->most_padded_digits > stream->fewest_digits && !stream->has_hashes)
        place_note(stream->first_padded.place,
                   "'%s' is the same id as without its zeros, as in an int64 table; for a text "
                   "table, add --ids text",
                   stream->first_padded.text);
    return true;
}
