/* Support for the folder formats, in which a table is a set of shards, and each shard is a raw file
 * of keys and a raw file of rows. A function that returns false or NULL has printed the reason,
 * unless noted. */
#ifndef EMBTIER_FORMATS_FOLDER_H
#define EMBTIER_FORMATS_FOLDER_H

#include "tools/formats/input.h"

#include <limits.h>

/* A shard, as its file name identifies it. */
struct shard {
    const struct format *format;
    char table[NAME_MAX + 1];
    /* The shard's number within its rank, from 1, and the shards per rank. */
    unsigned long index, count;
    unsigned long rank, ranks;
    bool names_rank;
};

/* The shards that have a file in a folder. */
struct folder {
    const char *path;
    struct shard *shards;
    size_t count;
    const char *table; /* The table that the user's path names, or NULL. */
    int error;         /* The errno if the folder may exist but cannot be listed, or 0. */
};

/* Parses mark and a number at *text, and advances past them. Prints nothing. */
bool parse_numbered(const char **text, const char *mark, unsigned long *number_out);

/* Lists a folder's shards in sorted order: those of one format, or of all if format is NULL. An
 * unreadable folder has no shards, and sets error. */
struct folder folder_list(struct input *input, const char *path, const struct format *format);
/* Returns false if the folder could not be listed. */
bool folder_was_read(const struct folder *folder);

/* Opens the request's path as a folder format. The path may be the folder, an ancestor of it, or a
 * file in it. found_out stays unset if the path is some other kind of file. */
bool folder_open(struct input *input, bool *found_out);

/* Returns whether a directory, or one a little below it, has the files of a folder format. */
bool folder_holds_tables(struct input *input, const char *path);

/* Chooses a table by --name, else by the path, else by the target table's name, else as the only
 * one. is_table filters the candidates, and may be NULL. */
const char *folder_pick(struct input *input, const struct folder *folder,
                        bool (*is_table)(const struct folder *, const char *name));

/* Returns the table's shards in order. Fails if one is missing, or if they come from different
 * saves. */
bool folder_shards(struct input *input, const struct folder *folder, const char *table,
                   struct shard **shards_out, size_t *count_out);

/* Appends a shard to parts, which must have space for it. If the dim is still unknown, the first
 * shard with rows determines it. */
bool folder_add_part(struct input *input, struct parts *parts, const char *keys_path,
                     const char *rows_path, enum value_type type);

/* Reads a JSON file, which the caller releases. If the file is absent, it succeeds and json_out
 * receives NULL. */
bool folder_read_json(const char *path, json_t **json_out);

/* Reads the description at path, if there is one. type_out receives the rows' type: from
 * --value-type, else from the description, else float32. */
bool folder_describe(struct input *input, const char *path, enum value_type *type_out);

#endif
