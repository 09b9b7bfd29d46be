/* Validating, comparing and serializing table definitions. */
#include "tiers/ssd/format/definition.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "ops/ops.h"
#include "tiers/ssd/format/record.h"
#include "tiers/ssd/format/text_pages.h"

/* An optimizer or initializer is stored as its kind, then these fields as doubles. A new field must
 * go at the end, so that older files get its default. */
struct field {
    const char *name;
    size_t offset, bytes; /* A double, or a bool. */
};

#define FIELD(name)                                                                                \
    {                                                                                              \
#name, offsetof(struct table_definition, name), sizeof((struct table_definition){0}.name)  \
    }

static const struct field OPTIMIZER_FIELDS[] = {
#define OPTIMIZER_PARAMETER(name, range) FIELD(optimizer.name),
#include "ops/optimizer_parameters.def"
};
static const struct field INITIALIZER_FIELDS[] = {
#define INITIALIZER_PARAMETER(name, initial, kinds) FIELD(initializer.name),
#include "ops/initializer_parameters.def"
};

#define ALL(fields) (fields), sizeof(fields) / sizeof *(fields)

static double field_value(const struct table_definition *definition, struct field field)
{
    const void *at = (const char *)definition + field.offset;
    return field.bytes == sizeof(double) ? *(const double *)at : *(const uint8_t *)at != 0;
}

static bool all_finite(const struct table_definition *definition, const struct field *fields,
                       size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!isfinite(field_value(definition, fields[i]))) return false;
    return true;
}

struct row_layout definition_row_layout(const struct table_definition *definition)
{
    struct row_layout layout = {
        .weight_bytes = row_format(definition->row_type, definition->dim).stored_bytes,
        .state_bytes = optimizer_state_floats(&definition->optimizer, definition->dim) *
                       (uint32_t)sizeof(float)};
    layout.row_bytes = layout.weight_bytes + layout.state_bytes;
    layout.record_bytes = layout.row_bytes + RECORD_EXTRA_BYTES;
    return layout;
}

size_t definition_hidden_tables(const struct table_definition *table,
                                struct table_definition hidden_out[MAX_HIDDEN_TABLES])
{
    if (definition_is_hidden(table)) return 0;
    struct table_definition hidden = {.dim = 1,
                                      .row_type = EMBTIER_INT32,
                                      .optimizer = optimizer_defaults(EMBTIER_SGD),
                                      .initializer = initializer_defaults(EMBTIER_CONSTANT)};
    memcpy(hidden.name, table->name, sizeof hidden.name);
    size_t count = 0;
    if (table->admit_after > 1) hidden_out[count++] = hidden;
    hidden.dim = TEXT_PAGE_BYTES / sizeof(int32_t);
    hidden.key_type = EMBTIER_KEY_TEXT;
    if (table->key_type == EMBTIER_KEY_TEXT) hidden_out[count++] = hidden;
    return count;
}

embtier_status check_name(const char *what, const char *name)
{
    size_t length = name ? strnlen(name, EMBTIER_MAX_NAME_BYTES + 1) : 0;
    if (length == 0 || length > EMBTIER_MAX_NAME_BYTES)
        return fail(EMBTIER_INVALID, "the %s's name is %s; give it 1 to %d bytes", what,
                    length ? "too long" : "empty", EMBTIER_MAX_NAME_BYTES);
    for (size_t i = 0; i < length; i++)
        if ((unsigned char)name[i] < ' ' || name[i] == '\x7F')
            return fail(EMBTIER_INVALID,
                        "byte %zu of the %s's name is a control character; leave it out", i, what);
    return EMBTIER_OK;
}

static embtier_status check_options(const struct table_definition *definition)
{
    if (definition->dim < 1 || definition->dim > EMBTIER_MAX_DIM)
        return fail(EMBTIER_INVALID, "dim is %u; it must be from 1 to %d", definition->dim,
                    EMBTIER_MAX_DIM);
    if (definition->max_batch > EMBTIER_MAX_CALL_KEYS)
        return fail(EMBTIER_INVALID, "max_batch is %llu; it can be at most %d",
                    (unsigned long long)definition->max_batch, EMBTIER_MAX_CALL_KEYS);
    if ((definition->max_rows | definition->expire_after) > INT64_MAX)
        return fail(EMBTIER_INVALID, "%s must be below 2^63; use 0 for no limit",
                    definition->max_rows > INT64_MAX ? "max_rows" : "expire_after");
    if (!row_type_name(definition->row_type))
        return fail(EMBTIER_INVALID, "row_type %d is unknown", (int)definition->row_type);
    if ((unsigned)definition->key_type > EMBTIER_KEY_UINT64)
        return fail(EMBTIER_INVALID, "key_type %d is unknown", (int)definition->key_type);

    if (definition->tensor_id &&
        (definition->row_type != EMBTIER_FLOAT32 || definition->key_type != EMBTIER_KEY_INT64 ||
         definition->admit_after != 1 || definition->max_rows || definition->expire_after))
        return fail(EMBTIER_INVALID, "an attached table has the rows of its tensor; leave out "
                                     "row_type, key_type, admit_after, max_rows and expire_after");

    embtier_status status = optimizer_check(&definition->optimizer);
    if (status != EMBTIER_OK) return status;
    status = initializer_check(&definition->initializer, definition->row_type);
    if (status != EMBTIER_OK) return status;

    if (!row_type_is_trained(definition->row_type) &&
        (optimizer_state_floats(&definition->optimizer, definition->dim) ||
         definition->admit_after > 1 || definition->expire_after))
        return fail(EMBTIER_INVALID, "rows of %s are not trained; leave out %s",
                    row_type_name(definition->row_type),
                    definition->admit_after > 1 ? "admit_after"
                    : definition->expire_after  ? "expire_after"
                                                : "the optimizer");
    /* Check even the values that this kind does not use, since they are stored and compared. */
    if (!all_finite(definition, ALL(OPTIMIZER_FIELDS)) ||
        !all_finite(definition, ALL(INITIALIZER_FIELDS)))
        return fail(EMBTIER_INVALID, "a value of its optimizer or initializer is not finite");
    return EMBTIER_OK;
}

embtier_status definition_check(const struct table_definition *definition)
{
    embtier_status status = check_options(definition);
    if (status != EMBTIER_OK) error_set("table '%s': %s", definition->name, embtier_last_error());
    return status;
}

#define fail_other(stored, option, format, has, wanted)                                            \
    fail(EMBTIER_EXISTS,                                                                           \
         "table '%s' exists with %s " format ", not " format                                       \
         "; pass the stored value, or choose another name",                                        \
         (stored)->name, option, has, wanted)

static embtier_status check_same_fields(const struct table_definition *a,
                                        const struct table_definition *b,
                                        const struct field *fields, size_t count)
{
    for (const struct field *field = fields; field < fields + count; field++) {
        double has = field_value(a, *field), wanted = field_value(b, *field);
        if (has == wanted) continue;
        /* Print enough digits to show the difference. */
        if ((float)has == (float)wanted) return fail_other(a, field->name, "%.17g", has, wanted);
        return fail_other(a, field->name, "%.9g", has, wanted);
    }
    return EMBTIER_OK;
}

embtier_status definition_check_same(const struct table_definition *stored,
                                     const struct table_definition *other)
{
    const struct table_definition *a = stored, *b = other;
    if (strcmp(a->name, b->name) != 0) return fail_other(a, "name", "'%s'", a->name, b->name);
    if (a->tensor_id != b->tensor_id)
        return fail(EMBTIER_EXISTS, "table '%s' exists, and %s; drop it, or choose another name",
                    a->name,
                    !a->tensor_id  ? "is not attached"
                    : b->tensor_id ? "is attached to a tensor with other values, shape or encoding"
                                   : "is attached to a tensor");
    if (a->dim != b->dim) return fail_other(a, "dim", "%u", a->dim, b->dim);
    if (a->row_type != b->row_type)
        return fail_other(a, "row type", "%s", row_type_name(a->row_type),
                          row_type_name(b->row_type));
    if (a->key_type != b->key_type)
        return fail_other(a, "key_type", "%s", key_type_name(a->key_type),
                          key_type_name(b->key_type));
    if (a->optimizer.kind != b->optimizer.kind)
        return fail_other(a, "optimizer", "%s", optimizer_name(a->optimizer.kind),
                          optimizer_name(b->optimizer.kind));
    if (a->initializer.kind != b->initializer.kind)
        return fail_other(a, "initializer", "%s", initializer_name(a->initializer.kind),
                          initializer_name(b->initializer.kind));
    if (a->seed != b->seed) return fail_other(a, "seed", "%" PRIu64, a->seed, b->seed);
    if (a->admit_after != b->admit_after)
        return fail_other(a, "admit_after", "%u", a->admit_after, b->admit_after);
    if (a->max_batch != b->max_batch)
        return fail_other(a, "max_batch", "%" PRIu64, a->max_batch, b->max_batch);
    if (a->max_rows != b->max_rows)
        return fail_other(a, "max_rows", "%" PRIu64, a->max_rows, b->max_rows);
    if (a->expire_after != b->expire_after)
        return fail_other(a, "expire_after", "%" PRIu64, a->expire_after, b->expire_after);
    embtier_status status = check_same_fields(a, b, ALL(OPTIMIZER_FIELDS));
    return status == EMBTIER_OK ? check_same_fields(a, b, ALL(INITIALIZER_FIELDS)) : status;
}

static void put_fields(struct stream *stream, const struct table_definition *definition,
                       const struct field *fields, size_t count)
{
    stream_put32(stream, (uint32_t)count);
    for (size_t i = 0; i < count; i++)
        stream_put(stream, &(double){field_value(definition, fields[i])}, sizeof(double));
}

void definition_put(struct stream *stream, const struct table_definition *definition)
{
    stream_put64(stream, definition->id);
    stream_put_array(stream, definition->name, strlen(definition->name), 1);
    stream_put32(stream, definition->dim);
    stream_put32(stream, definition->row_type);
    stream_put32(stream, definition->optimizer.kind);
    put_fields(stream, definition, ALL(OPTIMIZER_FIELDS));
    stream_put32(stream, definition->initializer.kind);
    put_fields(stream, definition, ALL(INITIALIZER_FIELDS));
    stream_put64(stream, definition->seed);
    stream_put64(stream, definition->max_batch);
    stream_put32(stream, definition->admit_after);
    stream_put64(stream, definition->max_rows);
    stream_put64(stream, definition->expire_after);
    stream_put32(stream, definition->key_type);
}

static size_t get_count(struct stream *stream, size_t limit)
{
    size_t count = stream_get32(stream);
    return stream_require(stream, count <= limit, "a table's definition is too long") ? count : 0;
}

static void get_fields(struct stream *stream, struct table_definition *definition,
                       const struct field *fields, size_t count)
{
    count = get_count(stream, count);
    for (size_t i = 0; i < count; i++) {
        double value = 0;
        stream_get(stream, &value, sizeof value);
        void *at = (char *)definition + fields[i].offset;
        if (fields[i].bytes == sizeof(double))
            *(double *)at = value;
        else
            *(bool *)at = value != 0;
    }
}

bool definition_get(struct stream *stream, struct table_definition *definition_out)
{
    struct table_definition *out = definition_out;
    *out = (struct table_definition){.id = stream_get64(stream)};
    size_t name_bytes = get_count(stream, EMBTIER_MAX_NAME_BYTES);
    stream_get(stream, out->name, name_bytes);
    out->dim = stream_get32(stream);
    out->row_type = (embtier_row_type)stream_get32(stream);
    out->optimizer = optimizer_defaults((embtier_optimizer_kind)stream_get32(stream));
    get_fields(stream, out, ALL(OPTIMIZER_FIELDS));
    out->initializer = initializer_defaults((embtier_initializer_kind)stream_get32(stream));
    get_fields(stream, out, ALL(INITIALIZER_FIELDS));
    out->seed = stream_get64(stream);
    out->max_batch = stream_get64(stream);
    out->admit_after = stream_get32(stream);
    if (stream->version >= 2) {
        out->max_rows = stream_get64(stream);
        out->expire_after = stream_get64(stream);
        out->key_type = (embtier_key_type)stream_get32(stream);
    }
    return stream->status == EMBTIER_OK &&
           stream_require(stream,
                          strlen(out->name) == name_bytes &&
                              check_name("table", out->name) == EMBTIER_OK &&
                              definition_check(out) == EMBTIER_OK,
                          "a table's definition is not valid");
}
