/* An input is a table in another system's files. It owns the description of that table and the
 * locations of its columns. A function that returns false has printed the reason. */
#ifndef EMBTIER_FORMATS_INPUT_H
#define EMBTIER_FORMATS_INPUT_H

#include "column.h"
#include "format.h"
#include "tools/common/description.h"

/* The user's arguments and flags. */
struct input_request {
    const char *path, *table;
    const char *name, *keys, *words, *optimizer;
    const struct format *format; /* NULL to detect it. */
    int key_type, value_type;    /* Each is a value_type, or VALUE_OTHER if it was not given. */
    uint64_t dim;
    bool is_dense, drops_state, has_integer_words;
};

/* A set of columns with the same rows, such as one shard. Without keys or words, a row's key is its
 * row number. */
struct part {
    struct column keys, rows;
    struct column scale, bias; /* Only int8 rows have these. */
    struct column slots[MAX_SLOTS], counts, timestamps;
};

struct parts {
    struct part *items;
    size_t count;
    uint64_t rows;
};

struct input {
    const struct input_request *request;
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
    struct words *words; /* The reader of word vectors, or of the --words list. */
    uint64_t word_count; /* The number of words that a header states, or 0. */
    struct allocation *allocations;
};

/* Opens the files, and checks everything that can be checked without reading the rows. Close the
 * input even if this fails. */
bool input_open(struct input *input, const struct input_request *request);
void input_close(struct input *input);

/* input_load streams the rows into an empty table that has the input's dim. */
struct load_result {
    uint64_t rows_read, nonfinite_rows;
    int64_t first_nonfinite_key;
    bool has_slots;
};
bool input_load(struct input *input, embtier_store *store, embtier_table *table,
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

bool npy_list(struct input *input, const char *path, struct arrays *arrays_out);

/* Opens word vectors. They have no magic number, so a file of no known format is tried as them. */
bool words_open(struct input *input);
/* These functions read --words, a file with one word for each of the input's rows. */
bool word_list_open(struct input *input);
bool word_list_read(struct input *input, size_t count, int64_t *keys_out);
void words_close(struct words *words);

#endif
