/* Writes Parquet through parquet.py. The messages to it are the file's path; then its columns and
 * the description, which it answers; then for each batch the number of rows and each column's
 * bytes; and last a batch of no rows, which it answers once the file is complete. */
#include "parquet.h"

#include "python.h"

#include <stdlib.h>
#include <string.h>

static struct python python;

static bool await_answer(void)
{
    json_t *answer = python_receive(&python);
    json_decref(answer);
    return answer != NULL;
}

/* A text table's ids take the place of its keys, which are the first field. */
static bool holds_ids(const struct output *output, size_t field)
{
    return field == 0 && output->has_ids;
}

bool parquet_begin(struct output *output)
{
    python = (struct python){.paths = &output->target, .path_count = 1};
    char *description = output_description(output);
    bool ok = description && python_start(&python, "write", -1) &&
              python_send(&python, output->staged, strlen(output->staged));
    json_t *arrays = json_array();
    for (size_t i = 0; i < output->field_count; i++) {
        const struct output_field *field = &output->fields[i];
        json_array_append_new(arrays,
                              json_pack("[ssi]", field->name,
                                        holds_ids(output, i) ? "string" : value_names[field->type],
                                        (int)field->width));
    }
    ok = ok && python_send_json(
                   &python, json_pack("{s:O,s:s}", "arrays", arrays, "description", description));
    json_decref(arrays);
    free(description);
    return ok && await_answer();
}

static bool send_ids(const struct ids *ids)
{
    return python_send(&python, ids->offsets, (ids->count + 1) * sizeof *ids->offsets) &&
           python_send(&python, ids->bytes, (size_t)ids->offsets[ids->count]);
}

static bool send_field(const struct output_field *field, size_t row_count)
{
    size_t bytes = field_bytes(field);
    if (bytes == field->row_bytes) return python_send(&python, field->data, row_count * bytes);
    char *packed = cli_allocate(row_count, bytes);
    field_pack(field, row_count, packed, bytes);
    bool ok = python_send(&python, packed, row_count * bytes);
    free(packed);
    return ok;
}

static bool send_row_count(size_t row_count)
{
    return python_send_json(&python, json_pack("{s:I}", "rows", (json_int_t)row_count));
}

bool parquet_write_rows(struct output *output, size_t row_count)
{
    bool ok = send_row_count(row_count);
    for (size_t i = 0; ok && i < output->field_count; i++)
        ok = holds_ids(output, i) ? send_ids(&output->ids)
                                  : send_field(&output->fields[i], row_count);
    return ok;
}

bool parquet_end(struct output *output)
{
    (void)output;
    bool ok = send_row_count(0) && await_answer();
    python_stop(&python);
    return ok;
}
