/* The registry of the file formats that tables are imported from and exported to.
 *
 * This module owns all knowledge of other systems' files. Each format is a struct format in its own
 * source file, and has one line in format.c. Other code asks a format for its traits and calls its
 * functions; it never tests which format it has. folders/hugectr.c is the shortest example.
 *
 * A function that returns false has already printed the reason. */
#ifndef EMBTIER_FORMATS_FORMAT_H
#define EMBTIER_FORMATS_FORMAT_H

#include "tools/common/cli.h"

struct folder;
struct input;
struct matrix;
struct output;
struct part;
struct shard;

enum format_trait {
    /* A table is a folder of raw files, which record no types. Import takes --key-type and
     * --value-type. Export writes float32 unless --dtype is given. */
    FORMAT_FOLDER = 1 << 0,
    /* A table is a file of arrays. Import takes --keys, --words and --dense; export takes --dense.
     */
    FORMAT_ARRAYS = 1 << 1,
    /* Each line has a word and its numbers. */
    FORMAT_WORDS = 1 << 2,
    /* The target is a new embtier store, which the export command writes through the engine. */
    FORMAT_STORE = 1 << 3,
    /* The files may hold several tables. Import takes --name. */
    FORMAT_MANY_TABLES = 1 << 4,
    /* The files record the table's name. Export takes --name. */
    FORMAT_NAMES_TABLE = 1 << 5,
    /* Each optimizer slot is a named variable. Export takes --slot-prefix. */
    FORMAT_NAMES_SLOTS = 1 << 6,
    /* The format cannot hold int32, int64 or float64 rows. */
    FORMAT_NO_PLAIN_ROWS = 1 << 7,
    /* The format has no bfloat16, so export widens such rows to float32. */
    FORMAT_WIDENS_BFLOAT16 = 1 << 8,
    /* An export holds a text table's ids, and not only their hashes. */
    FORMAT_HOLDS_IDS = 1 << 9,
    /* A folder stands for the files in it that have the format's extension. */
    FORMAT_PARTS = 1 << 10,
    /* open reads all of input->files. Otherwise it is called for one file after another. */
    FORMAT_OPENS_ALL_FILES = 1 << 11,
    /* A table is a file of columns. Import takes --keys, --name and --dense. */
    FORMAT_COLUMNS = 1 << 12,
    /* The rows are written as float32 text, and have no state. Import takes --integer-words. */
    FORMAT_TEXT = 1 << 13
};

enum { FORMAT_MAGIC_BYTES = 9 };

/* Only name is required. Leave out the members that do not apply. */
struct format {
    const char *name;  /* The value of --format. */
    const char *label; /* Replaces the name in the import command's --help. */
    unsigned traits;

    /* ---- Import of a single file ---- */
    /* With its dot, and with spaces between several. Detection falls back on it. */
    const char *extension;
    /* Returns whether a file that begins with these bytes has this format. */
    bool (*detect)(const char start[FORMAT_MAGIC_BYTES]);
    /* Reads the headers, and fills in the input's description and parts. */
    bool (*open)(struct input *input);
    /* Reads up to capacity rows, in a format whose rows are not at fixed offsets and which
     * therefore has no parts. Sets count_out to 0 only at the end. It either fills keys_out with
     * integers, or adds each row's id to input->ids. */
    bool (*read_rows)(struct input *input, size_t capacity, int64_t *keys_out,
                      struct matrix rows_out, size_t *count_out);
    /* Puts the next rows in the input's only part, in a format that is decoded piece by piece. The
     * part has no rows at the start, and again at the end. */
    bool (*refill)(struct input *input, struct part *part);
    /* Returns whether a file of that name stands for its whole folder, as a model's index does. */
    bool (*is_main_file)(const char *name);
    /* Frees input->reader, if that is not NULL. */
    void (*close)(struct input *input);

    /* ---- Import of a folder ---- */
    const char *system; /* The system that writes such folders, as messages name it. */
    /* Returns whether a file of that name belongs to a shard, and fills in what the name tells.
     * The shard starts as the only one of an unnamed table. */
    bool (*parse_name)(const char *file, struct shard *shard);
    /* The ending of a shard's key file, if users may name the shard by leaving that ending off. */
    const char *keys_suffix;
    /* Returns the shard's position as file names spell it, for the message that it is missing. */
    const char *(*shard_label)(struct input *input, const struct shard *shard);
    /* Returns the table whose optimizer slot is stored under that name, or NULL. */
    const char *(*slot_owner)(const struct folder *folder, const char *name);
    /* Picks the table, and fills in the input's description and parts. */
    bool (*open_folder)(struct input *input, const struct folder *folder);

    /* ---- Export ---- */
    unsigned refused_row_types; /* Bit t is set if --dtype may not be embtier_row_type t. */
    /* Returns whether the files can hold this optimizer's state. NULL means that they always can.
     */
    bool (*holds_state)(const embtier_optimizer *optimizer);
    /* Creates the files, writes their headers, and tells the output where each field goes. */
    bool (*begin_export)(struct output *output);
    /* Writes the batch that the output's fields and ids point at, in a format whose rows are not at
     * fixed offsets. */
    bool (*write_rows)(struct output *output, size_t row_count);
    /* Runs after the last row is written. */
    bool (*end_export)(struct output *output);
};

/* The holds_state of a format that has only weights. */
bool format_holds_no_state(const embtier_optimizer *optimizer);

/* Every format, followed by NULL. */
extern const struct format *const formats[];

/* Returns the names of all formats, in the order of formats and followed by NULL. */
const char *const *format_names(void);
/* Returns the labels of the formats that can be imported, followed by NULL. */
const char *const *format_import_labels(void);
/* Returns the names of the formats that have a trait, joined as cli_join does. */
struct cli_list format_names_with(enum format_trait trait, const char *conjunction);
/* Returns the systems whose folders can be imported, as in "A, B or C". */
struct cli_list format_folder_systems(void);

/* Each of the next three functions returns NULL if no format matches. */
const struct format *format_named(const char *name);
const struct format *format_of_extension(const char *path);
/* Detects a file's format from its first bytes, or else from its extension. */
const struct format *format_of_file(const char *path, const char start[FORMAT_MAGIC_BYTES]);

/* Returns the format's position in formats. */
int format_index(const struct format *format);

#endif
