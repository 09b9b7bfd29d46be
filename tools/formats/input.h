/* A table in another system's files: what they hold, and where. Each call that can fail gives false
 * after saying why. */
#ifndef EMBTIER_FORMATS_INPUT_H
#define EMBTIER_FORMATS_INPUT_H

#include "column.h"
#include "format.h"
#include "tools/common/description.h"

/* What the user said. */
struct input_request {
    const char *path, *table;
    const char *name, *keys, *words, *optimizer;
    const struct format *format; /* NULL to detect it. */
    int key_type, value_type;    /* Each is a value_type, or VALUE_OTHER if it was not given. */
    uint64_t dim;
    bool is_dense, drops_state, has_integer_words;
};

/* Columns whose rows go together. With no keys and no words, a row's key is its number. */
struct part {
    struct column keys, rows;
    struct column scale, bias; /* Of int8 rows. */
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
    struct description description; /* As far as the files tell. */
    bool has_slots;                 /* Those of that optimizer. */
    bool guessed_optimizer;         /* The files tell its slots, and no options or step. */
    bool guessed_dim;
    bool is_described;  /* An export left the whole description. */
    bool step_is_given; /* By the user, so it holds whatever becomes of the slots. */
    bool step_is_stale; /* The rows were saved again since that export. */
    struct parts parts;
    /* TFRA keeps each slot as a table of its own, with its own keys. */
    struct parts keyed_slots[MAX_SLOTS];
    /* Returns the files' momentum slot as a multiple of ours. NULL means that they are equal. */
    float (*momentum_factor)(const embtier_optimizer *optimizer);
    struct words *words; /* Word vectors, or with parts a list of words. */
    uint64_t word_count; /* As a header gives it, or 0. */
    struct allocation *allocations;
};

/* Close the input even if this fails. It checks all that can be known without reading the rows. */
bool input_open(struct input *input, const struct input_request *request);
void input_close(struct input *input);

/* Put the rows in a table that is empty and has the input's dim. */
struct load_result {
    uint64_t rows_read, nonfinite_rows;
    int64_t first_nonfinite_key;
    bool has_slots;
};
bool input_load(struct input *input, embtier_store *store, embtier_table *table,
                struct load_result *loaded_out);

/* Or in a table that has rows, which stay unless the input has their keys. Gives the number of
 * distinct keys too. */
bool input_merge(struct input *input, embtier_store *store, embtier_table *table,
                 struct load_result *loaded_out, uint64_t *keys_out);

/* ---- For the readers ---- */

/* Zeroed memory and text, which last until the input is closed. */
void *input_allocate(struct input *input, size_t count, size_t item_bytes);
char *input_text(struct input *input, const char *format, ...) CLI_PRINTF(2);

/* Take the dim that path has, unless it is out of range or differs from the one known. */
bool input_set_dim(struct input *input, const char *path, uint64_t dim);
/* Take a description that an export left in path. */
bool input_describe(struct input *input, const json_t *json, const char *path);
/* Take the row type that suits values of that type, unless the table is described. */
bool input_set_type(struct input *input, const char *path, enum value_type type);

/* Add a name to a message's list of choices, which shows the first few. */
struct name_list {
    char text[1024];
    size_t count;
};
void name_list_add(struct name_list *list, const char *name);

/* Pick the table from a file's arrays. */
struct arrays {
    struct column *items;
    size_t count;
};
bool arrays_take(struct input *input, struct arrays arrays);

bool npy_list(struct input *input, const char *path, struct arrays *arrays_out);

/* Opens word vectors. They have no magic number, so a file of no known format is tried as them. */
bool words_open(struct input *input);
/* The same for --words, a list with a word for each of the input's rows. */
bool word_list_open(struct input *input);
bool word_list_read(struct input *input, size_t count, int64_t *keys_out);
void words_close(struct words *words);

#endif
