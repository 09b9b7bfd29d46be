/* Folders in which a table is shards, each a raw file of keys and a raw file of rows. */
#ifndef EMBTIER_FORMATS_FOLDER_H
#define EMBTIER_FORMATS_FOLDER_H

#include "input.h"

#include <limits.h>

/* What a file's name tells. */
struct shard {
    const struct format *format;
    char table[NAME_MAX + 1];
    unsigned long index, count; /* TFRA's, within a rank, from 1. */
    unsigned long rank, ranks;
    bool names_rank;
};

/* The shards that have a file in a folder. */
struct folder {
    const char *path;
    struct shard *shards;
    size_t count;
    const char *table; /* The one that the user's path names, or NULL. */
    int error;         /* Why it could not be listed, though it may be there. */
};

/* Take a mark and the number after it. */
bool parse_numbered(const char **text, const char *mark, unsigned long *number_out);

/* A folder that cannot be read has none. With a format, only those of it are listed. */
struct folder folder_list(struct input *input, const char *path, const struct format *format);
/* Gives false after saying why. */
bool folder_was_read(const struct folder *folder);

/* Open the folder that the request's path is, holds, or has as its parent. Sets found_out unless
 * the path is some other file. */
bool folder_open(struct input *input, bool *found_out);

/* Choose the table by --name, the path, the new table's name, or for being the only one. is_table
 * may be NULL. */
const char *folder_pick(struct input *input, const struct folder *folder,
                        bool (*is_table)(const struct folder *, const char *name));

/* Give the table's shards in order, unless one is missing or they are from several saves. */
bool folder_shards(struct input *input, const struct folder *folder, const char *table,
                   struct shard **shards_out, size_t *count_out);

/* Add a part, for which parts has room. The first with a row sets the dim, if nothing else has. */
bool folder_add_part(struct input *input, struct parts *parts, const char *keys_path,
                     const char *rows_path, enum value_type type);

/* Read a JSON object, which lasts until it is released. A file that is absent gives NULL. */
bool folder_read_json(const char *path, json_t **json_out);

/* Give the type of the rows: --value-type, that in a description at path, or float32. */
bool folder_describe(struct input *input, const char *path, enum value_type *type_out);

#endif
