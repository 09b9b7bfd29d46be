/* Finds the scales of a float8 table, and the block of weights that each one multiplies. Rows with
 * wrong scales look like rows, so whatever is not certain is refused. */
#include "internal.h"

#include "base/bits.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* For a tensor X.weight, compressed-tensors and Qwen's n-gram tables have X.weight_scale, DeepSeek
 * V3 and transformers X.weight_scale_inv, and DeepSeek's Engram tables X.scale. All multiply. */
static const struct naming {
    bool keeps_weight;
    const char *suffix;
} namings[] = {{true, "_scale"}, {true, "_scale_inv"}, {false, ".scale"}};
enum { NAMING_COUNT = sizeof namings / sizeof *namings };

/* MXFP8 checkpoints store their exponents as U8. */
static const struct scale_format {
    const char *name;
    enum scale_type type;
    size_t bytes;
} scale_formats[] = {{"F32", SCALE_FLOAT32, 4},
                     {"F16", SCALE_FLOAT16, 2},
                     {"BF16", SCALE_BFLOAT16, 2},
                     {"F8_E8M0", SCALE_E8M0, 1},
                     {"U8", SCALE_E8M0, 1}};

static const struct tensor *find_joined(const struct checkpoint *checkpoint, const char *start,
                                        int start_bytes, const char *suffix)
{
    char name[2 * TENSOR_NAME_BYTES];
    snprintf(name, sizeof name, "%.*s%s", start_bytes, start, suffix);
    return checkpoint_find(checkpoint, name);
}

static const struct tensor *find_named(const struct checkpoint *checkpoint, const char *weights,
                                       const struct naming *naming)
{
    int bytes = naming->keeps_weight ? (int)strlen(weights) : stem_bytes(weights);
    return find_joined(checkpoint, weights, bytes, naming->suffix);
}

bool is_scales_of_another(const struct checkpoint *checkpoint, const struct tensor *tensor)
{
    for (size_t i = 0; i < NAMING_COUNT; i++) {
        int bytes = (int)strlen(tensor->name) - (int)strlen(namings[i].suffix);
        if (bytes <= 0 || strcmp(tensor->name + bytes, namings[i].suffix) != 0) continue;
        /* The parts of a split table may share scales that are named for the whole. */
        char owner[TENSOR_NAME_BYTES];
        snprintf(owner, sizeof owner, "%.*s", bytes, tensor->name);
        if (checkpoint_find(checkpoint, owner) ||
            find_joined(checkpoint, owner, bytes, ".weight") ||
            find_joined(checkpoint, owner, stem_bytes(owner), ".shard_0.weight"))
            return true;
    }
    return false;
}

/* Sets scales_out to the scales of the tensor with this name, or to NULL if there are none. */
static embtier_status find_usual(const struct found_table *table, const char *weights,
                                 const struct tensor **scales_out)
{
    static const char *const unread[] = {"_scale_2", "_global_scale", "_zero_point"};
    *scales_out = NULL;
    for (size_t i = 0; i < sizeof unread / sizeof *unread; i++)
        if (find_joined(&table->checkpoint, weights, (int)strlen(weights), unread[i]))
            return fail(EMBTIER_UNSUPPORTED,
                        "%s: '%s%s' belongs to a quantization that embtier does not read; attach "
                        "the model's float8 or bfloat16 form",
                        table->path, weights, unread[i]);
    for (size_t i = 0; i < NAMING_COUNT; i++) {
        const struct tensor *scales = find_named(&table->checkpoint, weights, &namings[i]);
        if (scales && *scales_out)
            return fail(EMBTIER_INVALID,
                        "%s: both '%s' and '%s' could be the scales; name one as the scales",
                        table->path, (*scales_out)->name, scales->name);
        if (scales) *scales_out = scales;
    }
    return EMBTIER_OK;
}

/* Finds a part's own scales, or else those of the whole table, or NULL. */
static embtier_status find_for_part(const struct found_table *table, const char *given, size_t part,
                                    const struct tensor **scales_out, bool *is_shared_out)
{
    if (given) {
        char name[TENSOR_NAME_BYTES];
        const char *star = strchr(given, '*');
        if (star)
            snprintf(name, sizeof name, "%.*s%zu%s", (int)(star - given), given, part, star + 1);
        *is_shared_out = !star;
        *scales_out = checkpoint_find(&table->checkpoint, star ? name : given);
        return *scales_out ? EMBTIER_OK
                           : fail(EMBTIER_NOT_FOUND, "%s: it has no tensor '%s' to be the scales",
                                  table->path, star ? name : given);
    }
    const char *name = table->parts[part]->name, *mark = strstr(name, ".shard");
    const struct tensor *own, *shared = NULL;
    char whole[TENSOR_NAME_BYTES];
    embtier_status status = find_usual(table, name, &own);
    if (status == EMBTIER_OK && mark) {
        snprintf(whole, sizeof whole, "%.*s.weight", (int)(mark - name), name);
        status = find_usual(table, whole, &shared);
    }
    if (status != EMBTIER_OK) return status;
    if (own && shared)
        return fail(EMBTIER_INVALID,
                    "%s: both '%s' and '%s' could be the scales; name one as the scales",
                    table->path, own->name, shared->name);
    *scales_out = own ? own : shared;
    *is_shared_out = !own;
    return EMBTIER_OK;
}

/* A float8 tensor nearly always has scales, and nothing in it shows that it was saved without. */
static embtier_status fail_unscaled(const struct found_table *table)
{
    return fail(
        EMBTIER_INVALID,
        "%s: '%s' is float8, but has no scales under a usual name; %s, or set the scales to "
        "\"none\" if it was saved unscaled",
        table->path, table->name,
        table->checkpoint.is_partial
            ? "give the model's folder or index, as they may be in its other files"
            : "name the tensor that has them");
}

static uint64_t blocks_of(uint64_t size, uint64_t block)
{
    return size / block + (size % block != 0);
}

/* The two ways in which checkpoints cut an axis into a number of blocks: evenly, or by a power of
 * two with a shorter last block. Each is 0 if it does not give that number. */
struct cuts {
    uint64_t even, power;
};

static struct cuts cuts_of(uint64_t size, uint64_t count)
{
    struct cuts cuts = {size % count == 0 ? size / count : 0, 0};
    for (uint64_t block = 1; block < size; block *= 2)
        if (count > 1 && blocks_of(size, block) == count) cuts.power = block;
    return cuts;
}

/* Returns the block size if only one fits, or 0. */
static uint64_t certain_cut(struct cuts cuts)
{
    return !cuts.power || cuts.power == cuts.even ? cuts.even : cuts.even ? 0 : cuts.power;
}

/* Decides the block from a matrix of scales for that many rows. */
static embtier_status choose_block(const struct found_table *table,
                                   const embtier_attach_options *options, uint64_t rows,
                                   const struct tensor *scales, struct scaling *scaling)
{
    const struct checkpoint *checkpoint = &table->checkpoint;
    struct shape grid = scales->shape;
    uint64_t dim = table->attachment.dim, block_rows = options->block_rows,
             block_columns = options->block_columns;
    if (!block_rows && grid.rows * grid.width == 1) {
        block_rows = MAX_ATTACHED_ROWS, block_columns = dim;
    } else if (!block_rows && grid.rows * grid.width > 0) {
        struct cuts down = cuts_of(rows, grid.rows), across = cuts_of(dim, grid.width);
        /* A vector has a scale for each row, and nothing else. */
        block_rows = grid.dimensions == 2 || grid.rows == rows ? certain_cut(down) : 0;
        block_columns = certain_cut(across);
        if (down.power > 1 && down.power == across.power &&
            !(down.even && down.even == across.even))
            block_rows = block_columns = down.power;
        if (checkpoint->block_rows && blocks_of(dim, checkpoint->block_columns) == grid.width) {
            block_columns = checkpoint->block_columns;
            if (grid.dimensions == 2 && blocks_of(rows, checkpoint->block_rows) == grid.rows)
                block_rows = checkpoint->block_rows;
        }
    }
    if (!block_rows || !block_columns)
        return fail(EMBTIER_INVALID,
                    "%s: '%s' has %" PRIu64 " x %" PRIu64 " scales for %" PRIu64 " x %" PRIu64
                    " weights, which does not settle the block that shares a scale; give the "
                    "block's rows and columns, or the folder with the model's config.json",
                    table->path, scales->name, grid.rows, grid.width, rows, dim);
    scaling->block_rows = min_u64(block_rows, MAX_ATTACHED_ROWS);
    scaling->block_columns = (uint32_t)min_u64(block_columns, dim);
    return EMBTIER_OK;
}

/* Checks scales that are for that many rows, and gives a part those from its first row on. */
static embtier_status place_scales(struct found_table *table, size_t part,
                                   const struct tensor *scales, uint64_t rows, uint64_t first_row)
{
    struct scaling *scaling = &table->attachment.scaling;
    const struct scale_format *format = NULL;
    for (size_t i = 0; i < sizeof scale_formats / sizeof *scale_formats; i++)
        if (strcmp(scale_formats[i].name, scales->type) == 0) format = &scale_formats[i];
    if (!format || (part > 0 && format->type != scaling->type))
        return fail(
            EMBTIER_UNSUPPORTED,
            "%s: the scales '%s' are %s; all of a table's must be F32, F16, BF16 or F8_E8M0",
            table->path, scales->name, scales->type);
    scaling->type = format->type;

    uint64_t down = blocks_of(rows, scaling->block_rows),
             across = blocks_of(table->attachment.dim, scaling->block_columns);
    if (scales->shape.rows != down || scales->shape.width != across)
        return fail(EMBTIER_INVALID,
                    "%s: '%s' has %" PRIu64 " x %" PRIu64 " scales, where %" PRIu64
                    " rows need %" PRIu64 " x %" PRIu64 "; check the scales' name and block",
                    table->path, scales->name, scales->shape.rows, scales->shape.width, rows, down,
                    across);
    if (down > 1 && first_row % scaling->block_rows != 0)
        return fail(EMBTIER_UNSUPPORTED,
                    "%s: '%s' begins within a block of %" PRIu64
                    " rows that share a scale; split the table between blocks",
                    table->path, table->parts[part]->name, scaling->block_rows);
    uint64_t skipped = first_row / scaling->block_rows * across * format->bytes;
    table->extents[part].scales = (struct file_place){scales->path, scales->offset + skipped};
    return EMBTIER_OK;
}

/* Returns a tensor such as X.scale, X.scales or X.weight_scale beside X.weight, or NULL. */
static const struct tensor *find_any_scales(const struct checkpoint *checkpoint,
                                            const char *weights)
{
    size_t bytes = strlen(weights), stem = (size_t)stem_bytes(weights);
    for (size_t i = 0; i < checkpoint->count; i++) {
        const char *name = checkpoint->tensors[i].name;
        if (strncmp(name, weights, stem) != 0) continue;
        const char *rest = name + (strncmp(name, weights, bytes) == 0 ? bytes : stem);
        bool is_beside = *rest == '.' || (*rest == '_' && rest == name + bytes);
        if (is_beside && !strchr(rest + 1, '.') && strcasestr(rest, "scale"))
            return &checkpoint->tensors[i];
    }
    return NULL;
}

/* Only float8 rows can be scaled, so other rows must not have scales. */
static embtier_status check_no_scales(const struct found_table *table, const char *given)
{
    const struct tensor *first = table->parts[0];
    const struct tensor *scales = find_any_scales(&table->checkpoint, first->name);
    if (!scales) scales = find_any_scales(&table->checkpoint, table->name);
    if (!given && !scales) return EMBTIER_OK;
    return fail(EMBTIER_UNSUPPORTED,
                "%s: '%s' is %s, and only float8 rows can have scales such as '%s'; to read it "
                "unscaled, set the scales to \"none\"",
                table->path, table->name, first->type, given ? given : scales->name);
}

embtier_status find_scales(struct found_table *table, const embtier_attach_options *options)
{
    embtier_encoding encoding = table->attachment.encoding;
    if (options->scales && strcmp(options->scales, "none") == 0) return EMBTIER_OK;
    if (encoding != EMBTIER_ENCODING_FLOAT8_E4M3FN && encoding != EMBTIER_ENCODING_FLOAT8_E5M2)
        return check_no_scales(table, options->scales);

    uint64_t all_rows = 0, first_row = 0;
    size_t tallest = 0;
    for (size_t i = 0; i < table->part_count; i++) {
        all_rows += table->extents[i].rows;
        if (table->extents[i].rows > table->extents[tallest].rows) tallest = i;
    }
    const struct tensor *model = NULL, *scales = NULL;
    bool is_shared = false;
    embtier_status status = find_for_part(table, options->scales, tallest, &model, &is_shared);
    if (status == EMBTIER_OK && model)
        status = choose_block(table, options, is_shared ? all_rows : table->extents[tallest].rows,
                              model, &table->attachment.scaling);
    for (size_t i = 0; status == EMBTIER_OK && i < table->part_count; i++) {
        status = find_for_part(table, options->scales, i, &scales, &is_shared);
        if (status == EMBTIER_OK && !scales != !model)
            return fail(EMBTIER_INVALID, "%s: only some parts of '%s' have scales; fetch it again",
                        table->path, table->name);
        if (status == EMBTIER_OK && scales)
            status = is_shared ? place_scales(table, i, scales, all_rows, first_row)
                               : place_scales(table, i, scales, table->extents[i].rows, 0);
        first_row += table->extents[i].rows;
    }
    return status == EMBTIER_OK && !model ? fail_unscaled(table) : status;
}
