/* Reads a checkpoint's headers, and checks that the chosen tensors make one table. */
#include "internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The name of each encoding in safetensors or GGUF, from EMBTIER_ENCODING_FLOAT32 on. */
static const char *const type_names[] = {"F32",     "F16",  "BF16", "F8_E4M3",
                                         "F8_E5M2", "Q8_0", "Q4_0", NULL};

static embtier_status check_part(const struct found_table *table, const struct tensor *part)
{
    const struct tensor *first = table->parts[0];
    const char *name = *part->name ? part->name : "the array";
    if (!type_names[name_index(type_names, part->type)])
        return fail(EMBTIER_UNSUPPORTED,
                    "%s: '%s' is %s, and embtier attaches only F32, F16, BF16, F8_E4M3, F8_E5M2, "
                    "Q8_0 and Q4_0; %s",
                    table->path, name, part->type,
                    strcmp(part->type, "F64") == 0
                        ? "save it as float32"
                        : "use a form of the model that has the table in one of those");
    if (part->shape.dimensions != 2)
        return fail(EMBTIER_INVALID,
                    "%s: '%s' has %zu dimension%s, but a table is a matrix; name another tensor, "
                    "or save this one with the shape (rows, dim)",
                    table->path, name, part->shape.dimensions,
                    part->shape.dimensions == 1 ? "" : "s");
    if (part->shape.rows == 0 || part->shape.rows > MAX_ATTACHED_ROWS || part->shape.width == 0 ||
        part->shape.width > EMBTIER_MAX_DIM)
        return fail(EMBTIER_INVALID,
                    "%s: '%s' is %" PRIu64 " x %" PRIu64 ", but a table has 1 to %" PRIu64
                    " rows, of 1 to %d weights",
                    table->path, name, part->shape.rows, part->shape.width, MAX_ATTACHED_ROWS,
                    EMBTIER_MAX_DIM);
    if (strcmp(part->type, first->type) != 0 || part->shape.width != first->shape.width)
        return fail(EMBTIER_INVALID,
                    "%s: '%s' has rows of %" PRIu64 " %s, but '%s' of %" PRIu64
                    " %s; attach each as a table of its own",
                    table->path, first->name, first->shape.width, first->type, name,
                    part->shape.width, part->type);
    return EMBTIER_OK;
}

static embtier_status list_extents(struct found_table *table)
{
    if (table->part_count > MAX_EXTENTS)
        return fail(EMBTIER_INVALID, "%s: '%s' has %zu parts, and the limit is %d", table->path,
                    table->name, table->part_count, MAX_EXTENTS);
    if (!(table->extents = calloc(table->part_count, sizeof *table->extents))) return fail_memory();
    for (size_t i = 0; i < table->part_count; i++) {
        const struct tensor *part = table->parts[i];
        embtier_status status = check_part(table, part);
        if (status != EMBTIER_OK) return status;
        table->extents[i] =
            (struct tensor_extent){.rows = part->shape.rows, .weights = {part->path, part->offset}};
    }
    const struct tensor *first = table->parts[0];
    table->attachment = (struct attachment){.encoding = EMBTIER_ENCODING_FLOAT32 +
                                                        name_index(type_names, first->type),
                                            .dim = (uint32_t)first->shape.width,
                                            .extents = table->extents,
                                            .extent_count = table->part_count};
    return EMBTIER_OK;
}

/* Rows that come with keys, as in an export, would be found under the wrong ones. */
static embtier_status check_has_no_keys(const struct found_table *table, bool is_named)
{
    const struct checkpoint *checkpoint = &table->checkpoint;
    const struct tensor *keys = checkpoint_find(checkpoint, "keys");
    if (!keys || keys->shape.rows != table->parts[0]->shape.rows ||
        (is_named && !checkpoint->description))
        return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "%s: its rows come with keys, but an attached table's key i is row i; use "
                "'embtier import', or export the table with --dense",
                table->path);
}

/* wanted is as for checkpoint_read. */
static embtier_status find_among(const char *path, const char *wanted,
                                 const embtier_attach_options *options, struct found_table *table)
{
    static const embtier_status statuses[] = {[FAULT_MISSING] = EMBTIER_NOT_FOUND,
                                              [FAULT_IO] = EMBTIER_IO,
                                              [FAULT_DAMAGE] = EMBTIER_CORRUPT,
                                              [FAULT_FORMAT] = EMBTIER_UNSUPPORTED,
                                              [FAULT_MEMORY] = EMBTIER_NO_MEMORY};
    *table = (struct found_table){.path = path};
    if (!checkpoint_read(&table->checkpoint, path, wanted))
        return fail(statuses[table->checkpoint.fault], "%s", table->checkpoint.message);
    embtier_status status = choose_parts(table, options->tensor);
    if (status == EMBTIER_OK) status = list_extents(table);
    if (status == EMBTIER_OK) status = check_has_no_keys(table, options->tensor);
    return status == EMBTIER_OK ? find_scales(table, options) : status;
}

embtier_status find_table(const char *path, const embtier_attach_options *options,
                          struct found_table *table)
{
    const char *tensor = options->tensor;
    if (!tensor || options->scales) return find_among(path, NULL, options, table);

    /* A large model has hundreds of files, so first read only those that name the table's stem. */
    char stem[TENSOR_NAME_BYTES];
    snprintf(stem, sizeof stem, "%.*s", stem_bytes(tensor), tensor);
    stem[strcspn(stem, "*")] = '\0';
    char *mark = strstr(stem, ".shard");
    if (mark) *mark = '\0';
    embtier_status status = find_among(path, stem, options, table);

    /* All files are needed to list the choices. */
    if (status != EMBTIER_NOT_FOUND) return status;
    found_table_free(table);
    return find_among(path, NULL, options, table);
}

void found_table_free(struct found_table *table)
{
    checkpoint_free(&table->checkpoint);
    free(table->parts);
    free(table->extents);
}
