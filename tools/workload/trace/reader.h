/* The parts of the trace reader. Each format finds the cells of the picked columns. lists.c splits
 * a cell into ids, and ids.c turns an id into a key. A function that returns false has printed the
 * reason, unless it only asks a question. */
#ifndef EMBTIER_WORKLOAD_TRACE_READER_H
#define EMBTIER_WORKLOAD_TRACE_READER_H

#include "tools/formats/source.h"
#include "tools/formats/text/text.h"
#include "trace.h"

#include <string.h>

/* A place in the trace, for a message. */
struct place {
    const char *file;
    const char *unit; /* "line" or "row". */
    uint64_t number;  /* Counts from 1. 0 stands for the whole file. */
};

/* The first value of some kind, for a message. */
struct example {
    struct place place;
    char text[64];
};

/* A picked column, or the one stream of ids. It lasts for all the files. */
struct stream {
    const struct picked_column *picked;
    size_t index;   /* Its position in the current file. */
    char name[256]; /* As the files have it, or empty. */

    /* What ids.c has seen. A plain word has no digit. */
    uint64_t ids, numbers, words, plain_words, missing;
    bool has_hashes;
    size_t fewest_digits, most_padded_digits;
    struct example first_word, first_missing, first_padded;

    struct lists *lists; /* What lists.c has seen. */
};

struct reader {
    const struct trace_options *options;
    trace_consumer *consume;
    void *context;
    struct stream *streams;
    size_t stream_count;
    struct place place;
    size_t files_read;
    bool is_untyped;          /* The file does not tell strings from numbers and missing values. */
    bool has_numbered_header; /* The first file begins as pandas's "0,1" does. */
    uint64_t id_count;
    struct example first_key; /* In a log of MONITOR. */
};

/* ---- trace.c ---- */

bool place_fail(struct place place, const char *format, ...) CLI_PRINTF(2);
void place_note(struct place place, const char *format, ...) CLI_PRINTF(2);
struct example example_of(const struct reader *reader, struct text text);

/* Returns "column 'item'" or "column 3". Use it within one expression. */
struct label {
    char text[128];
};
struct label stream_label(const struct stream *stream);

static inline struct text text_of(const char *string)
{
    return (struct text){string, string + strlen(string)};
}

/* ---- names.c ---- */

/* The names of a file's columns. */
struct names {
    const char *const *items;
    size_t count;
};
/* Returns the first name in --columns that is not among the names, or NULL. */
const char *names_lack(const struct columns *columns, struct names names);
/* Returns what to do about a picked name that the trace lacks. */
const char *names_remedy(const struct stream *stream);
/* Sets each stream's index and name. With no column picked, there must be only one. */
bool names_match(struct reader *reader, struct names names);

/* ---- ids.c ---- */

bool ids_add_integer(struct reader *reader, struct stream *stream, uint64_t value, bool is_signed);
bool ids_add_text(struct reader *reader, struct stream *stream, struct text id);
/* Returns whether the text is one of the ways to write a missing value, such as NA. */
bool ids_is_missing(struct text text);
/* Checks a column's ids as a whole, at the end of the trace. */
bool ids_finish(const struct stream *stream);

/* ---- lists.c and brackets.c ---- */

struct lists *lists_new(void);
void lists_free(struct lists *lists);
/* Returns the character that a value of --list-separator names, or -1 for none. */
int lists_separator_of(const char *value);
/* Applies --list-separator, once the streams have their names. */
bool lists_configure(struct reader *reader);
/* Adds the ids of a cell, which may be one id or a list. */
bool lists_add_cell(struct reader *reader, struct stream *stream, struct text cell);
/* Fails if the column's cells could as well have been read in the other way. */
bool lists_finish(const struct stream *stream);

/* Returns whether the cell is a list as Python, NumPy, JSON, R, Spark or PostgreSQL prints one. */
bool brackets_enclose(struct text cell);
bool brackets_add(struct reader *reader, struct stream *stream, struct text list);

/* ---- The formats ---- */

bool text_read(struct reader *reader, struct source *source);
bool npy_read(struct reader *reader, struct source *source);
bool json_recognise(const struct source *source);
bool json_read(struct reader *reader, struct source *source);
bool monitor_recognise(const struct source *source);
bool monitor_read(struct reader *reader, struct source *source);
/* Fails if no key of the whole trace began with a picked prefix. */
bool monitor_finish(const struct reader *reader);
bool blocks_recognise(struct source *source);
bool blocks_read(struct reader *reader, struct source *source);
bool parquet_recognise(const char *path);
/* Reads Parquet files, through one Python process. */
bool parquet_read(struct reader *reader, const char *const *paths, size_t count);

#endif
