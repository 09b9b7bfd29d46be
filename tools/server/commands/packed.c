/* Parses the arguments of the packed EMB commands into those of an engine call. */
#include "tools/server/commands.h"

#include "tools/common/description.h"

#include <string.h>

/* Returns a copy of an array argument, because its bytes in the request may be misaligned. */
static void *read_array(struct context *context, struct word word, const char *name, size_t count,
                        size_t item_bytes)
{
    if (word.bytes != count * item_bytes) {
        context_fail(context, "ERR %s has %zu bytes, but must have %zu: %zu of %zu bytes each",
                     name, word.bytes, count * item_bytes, count, item_bytes);
        return NULL;
    }
    void *array = context_alloc(context, word.bytes);
    return array ? memcpy(array, word.text, word.bytes) : NULL;
}

static int64_t *read_integers(struct context *context, struct word word, const char *name,
                              size_t *count_out)
{
    *count_out = word.bytes / sizeof(int64_t);
    if (word.bytes % sizeof(int64_t) == 0)
        return read_array(context, word, name, *count_out, sizeof(int64_t));
    context_fail(context,
                 "ERR %s has %zu bytes, which is no multiple of 8; pack little-endian int64", name,
                 word.bytes);
    return NULL;
}

static double *real_option(struct word name, unsigned traits, embtier_call_options *options)
{
    if (traits & (LOOKUP_OPTIONS | APPLY_OPTIONS) && word_is(name, "max_norm"))
        return &options->max_norm;
    return !(traits & APPLY_OPTIONS)         ? NULL
           : word_is(name, "lr")             ? &options->lr
           : word_is(name, "gradient_scale") ? &options->gradient_scale
           : word_is(name, "clip_value")     ? &options->clip_value
           : word_is(name, "clip_norm")      ? &options->clip_norm
                                             : NULL;
}

/* A client makes its keys and reads its rows as the table was when it opened it. A table of the
 * same name may have replaced that one since. */
static bool check_layout(struct context *context, const embtier_table_info *info, struct word known)
{
    char layout[64];
    snprintf(layout, sizeof layout, "%s,%s,%zu",
             info->key_type == EMBTIER_KEY_TEXT ? "text" : "int64",
             row_type_is_plain(info->row_type) ? cli_row_type_name(info->row_type) : "float32",
             (size_t)info->dim);
    return word_is(known, layout) ||
           context_fail(context,
                        "REPLACED table '%s' was replaced: its key type, values and dim are %s, "
                        "and not %.*s; ask for the table again, by its name",
                        info->name, layout, WORD_SHOWN(known));
}

static bool read_option(struct context *context, const struct command *command, struct word name,
                        struct word value, struct packed *packed)
{
    embtier_call_options *options = &packed->options;
    unsigned traits = command->traits, choice = 0;
    if (word_is(name, "layout")) return check_layout(context, &packed->table->info, value);
    double *real = real_option(name, traits, options);
    if (real)
        return word_real(value, real) ||
               context_fail(context, "ERR %.*s takes a number, not '%.*s'", WORD_SHOWN(name),
                            WORD_SHOWN(value));
    if (traits & (LOOKUP_OPTIONS | APPLY_OPTIONS) && word_is(name, "padding_key")) {
        options->has_padding_key = true;
        return word_integer(value, &options->padding_key) || context_fail_integer(context);
    }
    if (traits & TEXT_OPTIONS && word_is(name, "texts")) {
        packed->texts = value;
        return true;
    }
    if (traits & TEXT_OPTIONS && word_is(name, "text_offsets")) {
        options->text_offsets = read_integers(context, value, "text_offsets", &options->text_count);
        return options->text_offsets != NULL;
    }
    if (traits & POOLED && word_is(name, "weights")) {
        options->weights =
            read_array(context, value, "weights", packed->feature.key_count, sizeof(float));
        return options->weights != NULL;
    }
    if (traits & POOLED && word_is(name, "combiner")) {
        if (!context_choice(context, value, "sum mean sqrtn", &choice)) return false;
        options->combiner = (embtier_combiner)choice;
        return true;
    }
    if (traits & LOOKUP_OPTIONS && word_is(name, "missing")) {
        if (!context_choice(context, value, "initial zeros", &choice)) return false;
        options->missing = (embtier_missing)choice;
        return true;
    }
    return context_fail(context, "ERR '%s' has no option '%.*s'", command->name, WORD_SHOWN(name));
}

/* Joins TEXTS to TEXT_OFFSETS. The engine checks that the offsets never fall. */
static bool finish_texts(struct context *context, struct packed *packed)
{
    embtier_call_options *options = &packed->options;
    if (!packed->texts.text && !options->text_offsets) return true;
    options->texts = packed->texts.text;
    return (options->text_offsets && options->text_count > 0 &&
            options->text_offsets[--options->text_count] == (int64_t)packed->texts.bytes) ||
           context_fail(context,
                        "ERR TEXT_OFFSETS must give where each text starts, and then the length of "
                        "TEXTS, which is %zu",
                        packed->texts.bytes);
}

bool packed_read(struct context *context, const struct request *request, struct packed *packed)
{
    unsigned traits = request->command->traits;
    size_t next = 1;
    struct table *table = packed->table = context_table(context, request_word(request, next++));
    if (!table) return false;
    packed->texts = (struct word){0};
    embtier_call_options_init(&packed->options, sizeof packed->options);
    embtier_feature *feature = &packed->feature;
    *feature = (embtier_feature){sizeof *feature, table->handle, .options = &packed->options};
    feature->keys =
        read_integers(context, request_word(request, next++), "keys", &feature->key_count);
    if (!feature->keys) return false;

    size_t rows = feature->key_count;
    if (traits & POOLED) {
        feature->offsets = read_integers(context, request_word(request, next++), "offsets", &rows);
        if (!feature->offsets) return false;
        if (rows == 0)
            return context_fail(context, "ERR offsets is empty; even no bags have the offset 0");
        feature->bag_count = --rows;
    }
    packed->rows_bytes = rows * table->row_bytes;
    if (traits & WITH_ROWS) {
        feature->gradients =
            read_array(context, request_word(request, next++),
                       traits & (LOOKUP_OPTIONS | APPLY_OPTIONS) ? "gradients" : "rows", rows,
                       table->row_bytes);
        if (!feature->gradients) return false;
    }
    while (next < request->count) {
        struct word name = request_word(request, next++);
        if (traits & FOUND_OPTION && word_is(name, "found")) {
            if (!packed->options.found)
                packed->options.found = context_alloc(context, feature->key_count);
            if (!packed->options.found) return false;
        } else if (next == request->count) {
            return context_fail(context, "ERR the option '%.*s' has no value", WORD_SHOWN(name));
        } else if (!read_option(context, request->command, name, request_word(request, next++),
                                packed)) {
            return false;
        }
    }
    return finish_texts(context, packed);
}
