/* Writes an export's files. */
#include "output.h"

#include "tools/formats/folders/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool fail(const struct output *output)
{
    return REFUSE("cannot write '%s': %s", output->target, strerror(errno));
}

size_t field_bytes(const struct output_field *field)
{
    return (field->width ? field->width : 1) * value_bytes(field->type);
}

int output_create(struct output *output, const char *name)
{
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s%s%s", output->staged, name ? "/" : "", name ? name : "");
    if (name) mkdir(output->staged, 0777);
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0 && !fail(output)) return -1;
    if (name) snprintf(output->names[output->file_count], sizeof *output->names, "%s", name);
    return output->files[output->file_count++] = file;
}

bool output_put(struct output *output, int file, uint64_t offset, const void *bytes,
                size_t byte_count)
{
    for (size_t done = 0; done < byte_count;) {
        ssize_t put =
            pwrite(file, (const char *)bytes + done, byte_count - done, (off_t)(offset + done));
        if (put < 0) return fail(output);
        done += (size_t)put;
    }
    /* Start the writeback now, so that the final fsync is short. */
    sync_file_range(file, (off_t)offset, (off_t)byte_count, SYNC_FILE_RANGE_WRITE);
    return true;
}

void output_stream(struct output *output, int file, uint64_t offset,
                   const struct output_field *fields, size_t field_count)
{
    struct stream *stream = &output->streams[output->stream_count++];
    *stream = (struct stream){.file = file, .offset = offset, .field_count = field_count};
    memcpy(stream->fields, fields, field_count * sizeof *fields);
}

static int create_named(struct output *output, const char *format, va_list arguments)
{
    char name[PATH_MAX];
    vsnprintf(name, sizeof name, format, arguments);
    /* Replace the slashes in a table's name with underscores, as TFRA does. */
    for (char *slash; (slash = strchr(name, '/'));) *slash = '_';
    return output_create(output, name);
}

bool output_raw(struct output *output, struct output_field field, const char *name_format, ...)
{
    va_list arguments;
    va_start(arguments, name_format);
    int file = create_named(output, name_format, arguments);
    va_end(arguments);
    if (file >= 0 && field.row_bytes > 0) output_stream(output, file, 0, &field, 1);
    return file >= 0;
}

bool output_json(struct output *output, json_t *json, const char *name_format, ...)
{
    va_list arguments;
    va_start(arguments, name_format);
    int file = create_named(output, name_format, arguments);
    va_end(arguments);
    char *text = json_dumps(json, JSON_INDENT(2));
    bool ok = file >= 0 && (text ? output_put(output, file, 0, text, strlen(text)) : fail(output));
    free(text);
    json_decref(json);
    return ok;
}

char *output_description(const struct output *output)
{
    json_t *json = description_json(&output->description);
    char *text = json_dumps(json, JSON_COMPACT);
    json_decref(json);
    if (!text) cli_fail("out of memory");
    return text;
}

json_t *output_folder_description(const struct output *output)
{
    json_t *json = description_json(&output->description);
    json_object_set_new(json, "value_type", json_string(value_names[output->rows.type]));
    return json;
}

bool output_check_folder(const struct output *output)
{
    const struct format *format = output->format;
    struct input lists = {0};
    struct folder old = folder_list(&lists, output->target, format);
    struct folder new = folder_list(&lists, output->staged, format);
    const char *stale = NULL;
    for (size_t i = 0; i < old.count && !stale; i++) {
        const struct shard *shard = &old.shards[i];
        const char *owner = format->slot_owner ? format->slot_owner(&old, shard->table) : NULL;
        bool is_ours = false, is_replaced = false;
        for (size_t j = 0; j < new.count; j++) {
            bool is_same = strcmp(shard->table, new.shards[j].table) == 0;
            is_ours |= is_same || (owner && strcmp(owner, new.shards[j].table) == 0);
            is_replaced |= is_same && shard->count * shard->ranks == 1 && shard->names_rank;
        }
        if (is_ours && !is_replaced) stale = shard->table;
    }
    if (stale)
        cli_fail("'%s' holds files of '%s' from another save, which would be loaded with these; "
                 "remove them, or export to a new folder",
                 output->target, stale);
    bool ok = !stale && folder_was_read(&old) && folder_was_read(&new);
    input_close(&lists);
    return ok;
}

void field_pack(const struct output_field *field, size_t row_count, char *to, size_t to_row_bytes)
{
    size_t bytes = field_bytes(field);
    for (size_t row = 0; row < row_count; row++, to += to_row_bytes) {
        memcpy(to, field->data + row * field->row_bytes, bytes);
        for (size_t i = 0; field->factor != 0 && i < field->width; i++)
            ((float *)to)[i] *= field->factor;
    }
}

static bool write_stream(struct output *output, struct stream *stream, size_t row_count)
{
    const struct output_field *fields = stream->fields;
    size_t row_bytes = 0;
    for (size_t i = 0; i < stream->field_count; i++) row_bytes += field_bytes(&fields[i]);
    char *packed = NULL;
    if (stream->field_count > 1 || fields->row_bytes != row_bytes || fields->factor != 0 ||
        stream->holds_ages) {
        packed = cli_allocate(row_count, row_bytes);
        for (size_t i = 0, at = 0; i < stream->field_count; at += field_bytes(&fields[i++]))
            field_pack(&fields[i], row_count, packed + at, row_bytes);
    }
    for (size_t row = 0; stream->holds_ages && row < row_count; row++) {
        uint64_t *age = (uint64_t *)packed + row, step = output->description.step;
        *age = *age < step ? step - *age : 0;
    }
    bool ok = output_put(output, stream->file, stream->offset, packed ? packed : fields->data,
                         row_count * row_bytes);
    stream->offset += row_count * row_bytes;
    free(packed);
    return ok;
}

static bool write_ids(struct output *output)
{
    const struct ids *ids = &output->ids;
    uint64_t before = output->id_bytes_written, bytes = (uint64_t)ids->offsets[ids->count];
    for (size_t i = 0; i < ids->count; i++)
        output->id_ends[i] = (int64_t)before + ids->offsets[i + 1];
    output->id_bytes_written += bytes;
    return output_put(output, output->files[0], output->ids_offset + before, ids->bytes, bytes);
}

bool output_write(struct output *output, size_t row_count)
{
    if (output->format->write_rows) return output->format->write_rows(output, row_count);
    if (output->id_ends && !write_ids(output)) return false;
    for (size_t i = 0; i < output->stream_count; i++)
        if (!write_stream(output, &output->streams[i], row_count)) return false;
    return true;
}

bool output_close(struct output *output, bool ok)
{
    for (size_t i = 0; i < output->file_count; i++) {
        ok = ok && (fsync(output->files[i]) == 0 || fail(output));
        close(output->files[i]);
    }
    return ok;
}
