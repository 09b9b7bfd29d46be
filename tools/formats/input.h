/* An input is a table in another system's files. It owns the description of that table and the
 * locations of its columns. A function that returns false has printed the reason. */
#ifndef EMBTIER_FORMATS_INPUT_H
#define EMBTIER_FORMATS_INPUT_H

#include "column.h"
#include "format.h"
#include "ids.h"
#include "source.h"
#include "tools/common/description.h"
#include "tools/formats/text/text.h"

enum header_flag { HEADER_UNKNOWN, HEADER_YES, HEADER_NO };

/* The user's arguments and flags. */
struct input_request {
    const char *const *paths; /* The files and folders, followed by NULL. */
    const char *path;         /* The file that is being read. input_open sets it. */
    const char *store, *table;
    const char *name, *keys, *words, *optimizer;
    const struct format *format; /* NULL to detect it. */
    int key_type, value_type;    /* Each is a value_type, or VALUE_OTHER if it was not given. */
    uint64_t dim;
    bool is_dense, drops_state, has_integer_words, wants_text;
    bool has_hashes; /* Integer keys are the hashes of a text table's ids, and not ids. */
    int header;      /* A header_flag. */
};

/* A set of columns with the same rows, such as one shard. Without keys or words, a row's key is its
 * row number. */
struct part {
    struct column keys, rows;
    struct column scale, bias; /* Only int8 rows have these. */
    struct column slots[MAX_SLOTS], counts, timestamps;
    struct column id_bytes, id_ends; /* A text table's ids, and where the id of each row ends. */
};

struct parts {
    struct part *items;
    size_t count;
    uint64_t rows;
};

struct files {
    char **paths;
    size_t count, capacity;
    char *of_ids; /* A file that turned out to hold the ids of the other one's rows, or NULL. */
};

struct input {
    struct input_request *request;
    struct files files; /* The request's paths, with each folder of parts replaced by its parts. */
    size_t files_opened;
    const struct format *format;
    struct description description; /* As much of it as the files provide. */
    bool has_slots;                 /* The files hold the slots of the description's optimizer. */
    /* The optimizer was inferred from its slots, so its parameters and step are unknown. */
    bool guessed_optimizer;
    bool guessed_dim;
    bool is_described;  /* The files hold a complete description, from an embtier export. */
    bool step_is_given; /* The user gave --step, which applies even if the slots are dropped. */
    bool step_is_stale; /* The rows were saved again after the description was written. */
    struct parts parts;
    /* Slots that are stored as separate tables with their own keys, as TFRA stores them. */
    struct parts keyed_slots[MAX_SLOTS];
    /* Returns the files' momentum slot as a multiple of ours. NULL means that they are equal. */
    float (*momentum_factor)(const embtier_optimizer *optimizer);

    /* A format whose ids are text sets the description's key_type, and adds each batch's ids here.
     * The table's key type then decides their keys. */
    struct ids ids;
    /* A format whose ids may be integers or text sets this instead. Its ids make an int64 table if
     * all of them are plain integers. */
    bool guesses_key_type;
    /* Adds the ids of these rows of a part, in the place of its keys. May be NULL. */
    bool (*read_ids)(struct input *input, const struct part *part, uint64_t first, size_t count);
    bool is_numbered;    /* The rows have no keys, so their numbers are used. */
    bool is_blank;       /* The file has no rows, and says nothing about their keys or type. */
    bool has_text_id;    /* An id that is not a plain integer was read for an int64 table. */
    bool text_id_is_odd; /* It follows plain integers, or is digits itself. */
    char first_text_id[64];
    bool has_large_key; /* An unsigned key is 2^63 or more. */

    /* The ids are words: of a repeated one the first row is kept, as in gensim. */
    bool has_words, has_real_word; /* A real word is not an integer. */
    uint64_t words_not_utf8;
    bool noted_spaces; /* The user has been told of an id with spaces around it. */

    void *reader;                /* The state of a format that has read_rows. */
    struct source *source;       /* The bytes of a text format. */
    struct word_list *word_list; /* The reader of --words. */
    uint64_t word_count;         /* The number of words that a header states, or 0. */
    FILE *unpacked;              /* A nameless file with the arrays of a compressed .npz. */
    struct allocation *allocations;
};

/* Opens the first file that has rows, and checks everything that can be checked without reading
 * them. Close the input even if this fails. */
bool input_open(struct input *input, struct input_request *request);
/* Moves on to the next of input->files, which must hold more rows of the same table. */
bool input_open_next(struct input *input);
void input_close(struct input *input);

/* input_load streams the rows into an empty table that has the input's dim. If the input guesses
 * its key type, it may replace the table with a text table. */
struct load_result {
    uint64_t rows_read, nonfinite_rows;
    int64_t first_nonfinite_key;
    char first_nonfinite_id[64];
    bool has_slots, has_ids;
};
bool input_load(struct input *input, embtier_store *store, embtier_table **table,
                struct load_result *loaded_out);

/* Merges the rows into a table that may have rows, overwriting those with the same keys. keys_out
 * receives the number of distinct keys in the input. */
bool input_merge(struct input *input, embtier_store *store, embtier_table *table,
                 struct load_result *loaded_out, uint64_t *keys_out);

/* ---- Helpers for the formats' readers ---- */

/* These functions return zeroed memory and formatted text, which input_close frees. */
void *input_allocate(struct input *input, size_t count, size_t item_bytes);
char *input_text(struct input *input, const char *format, ...) CLI_PRINTF(2);

/* Records the dim found in path. Fails if it is out of range, or differs from the known dim. */
bool input_set_dim(struct input *input, const char *path, uint64_t dim);
/* Adopts the description that an embtier export left in path. */
bool input_describe(struct input *input, const json_t *json, const char *path);
/* Chooses the row type for values of that type. If the input is described, it only checks them. */
bool input_set_type(struct input *input, const char *path, enum value_type type);

/* Fills in input->files. */
bool files_list(struct input *input);
/* Adds a log, or the logs in a folder, in the order of their names. */
bool files_add_logs(struct files *files, const char *path);
void files_free(struct files *files);

/* A list of quoted names for an error message. It shows only the first few. */
struct name_list {
    char text[1024];
    size_t count;
};
void name_list_add(struct name_list *list, const char *name);

/* arrays_take picks a table's rows, keys and state from a file's arrays. */
struct arrays {
    struct column *items;
    size_t count;
};
bool arrays_take(struct input *input, struct arrays arrays);

/* Adds the ids of a part whose keys are a NumPy array of strings. */
bool npy_read_strings(struct input *input, const struct part *part, uint64_t first, size_t count);
bool npy_list(struct input *input, const char *path, struct arrays *arrays_out);

/* Opens a file of any text format. A file of no known format is tried as one. */
bool text_file_open(struct input *input);
/* Turns a text file of ids into --words, if --keys names it, or if it is one of two input->files,
 * as the TensorFlow projector's metadata is. */
void text_file_pair(struct input *input);
/* Checks an id that was read from that line of a text file, and adds it to input->ids. */
bool input_add_id(struct input *input, struct source *source, uint64_t line, struct text id);

/* These functions read --words, a file with one word for each of the input's rows. A count of 0
 * says that the rows have ended. */
bool word_list_open(struct input *input);
bool word_list_read(struct input *input, size_t count);
void word_list_close(struct word_list *list);

#endif
