/* Reads rows of numbers from a file, in any type, byte order and layout. */
#include "column.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SPAN_BYTES = 1 << 18 };

struct column column_packed(const char *path, enum value_type type, uint64_t offset,
                            struct shape shape)
{
    return (struct column){.path = path,
                           .name = "",
                           .type = type,
                           .shape = shape,
                           .offset = offset,
                           .row_bytes = shape.width * value_bytes(type),
                           .value_step_bytes = value_bytes(type)};
}

struct column column_slice(struct column column, uint64_t first, uint64_t width)
{
    column.offset += first * column.value_step_bytes;
    column.shape.width = width;
    return column;
}

bool file_size(const char *path, uint64_t *bytes_out)
{
    struct stat status;
    if (stat(path, &status) != 0) return REFUSE("%s: cannot open it: %s", path, strerror(errno));
    *bytes_out = (uint64_t)status.st_size;
    return S_ISREG(status.st_mode) ||
           REFUSE("%s: this format must be a regular file, not a folder or a pipe", path);
}

bool file_is_absent(const char *path)
{
    return access(path, F_OK) != 0 &&
           (errno == ENOENT || errno == ENOTDIR || errno == ENAMETOOLONG);
}

static bool read_at(int file, const char *path, uint64_t offset, char *to, size_t byte_count)
{
    for (size_t done = 0; done < byte_count;) {
        ssize_t bytes = pread(file, to + done, byte_count - done, (off_t)(offset + done));
        if (bytes < 0) return REFUSE("%s: cannot read it: %s", path, strerror(errno));
        if (bytes == 0) return REFUSE("%s: it is cut short; copy it again", path);
        done += (size_t)bytes;
    }
    return true;
}

static int open_file(const char *path)
{
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) cli_fail("%s: cannot open it: %s", path, strerror(errno));
    return file;
}

bool file_read(const char *path, uint64_t offset, void *bytes_out, size_t byte_count)
{
    int file = open_file(path);
    if (file < 0) return false;
    bool ok = read_at(file, path, offset, bytes_out, byte_count);
    close(file);
    return ok;
}

union value {
    uint64_t bits;
    float f32;
    double f64;
};

static float widen_float16(uint64_t bits)
{
    /* Rebiasing the exponent by a multiplication also handles denormals. */
    union value value = {(bits & 0x7fff) << 13};
    if ((bits & 0x7c00) == 0x7c00)
        value.bits |= 0x7f800000;
    else
        value.f32 *= 0x1p112F;
    return bits & 0x8000 ? -value.f32 : value.f32;
}

static int64_t as_integer(union value value, enum value_type type)
{
    if (type == VALUE_INT8) return (int8_t)value.bits;
    if (type == VALUE_INT16) return (int16_t)value.bits;
    return type == VALUE_INT32 ? (int32_t)value.bits : (int64_t)value.bits;
}

static double as_real(union value value, enum value_type type)
{
    if (type == VALUE_FLOAT16) return widen_float16(value.bits);
    if (type == VALUE_BFLOAT16) return (union value){value.bits << 16}.f32;
    if (type == VALUE_FLOAT32) return value.f32;
    return type == VALUE_FLOAT64 ? value.f64 : (double)as_integer(value, type);
}

/* Each size is a constant, so that the copy is one instruction. */
static inline void copy_value(void *to, const void *from, size_t bytes)
{
    if (bytes == 4)
        memcpy(to, from, 4);
    else if (bytes == 8)
        memcpy(to, from, 8);
    else if (bytes == 2)
        memcpy(to, from, 2);
    else
        memcpy(to, from, 1);
}

static void convert(const struct column *column, const char *from, size_t count, char *to,
                    enum value_type to_type)
{
    enum value_type type = column->type;
    size_t bytes = value_bytes(type), to_bytes = value_bytes(to_type);
    bool swaps = column->is_big_endian;
    if (type == to_type && !swaps) {
        memcpy(to, from, count * bytes);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        union value value = {0};
        copy_value(&value, from + i * bytes, bytes);
        if (swaps) value.bits = __builtin_bswap64(value.bits) >> (64 - 8 * bytes);
        if (type != to_type && to_type == VALUE_FLOAT32)
            value.f32 = (float)as_real(value, type);
        else if (type != to_type && to_type == VALUE_FLOAT64)
            value.f64 = as_real(value, type);
        else
            value.bits = (uint64_t)as_integer(value, type);
        copy_value(to + i * to_bytes, &value, to_bytes);
    }
}

/* Reads rows whose values are contiguous in the file. */
static bool read_rows(int file, const struct column *column, uint64_t first_row, size_t row_count,
                      struct matrix to)
{
    static char span[SPAN_BYTES + 3 * EMBTIER_MAX_DIM * sizeof(double)];
    size_t used_bytes = column->shape.width * value_bytes(column->type);
    uint64_t offset = column->offset + first_row * column->row_bytes;
    if (column->type == to.type && !column->is_big_endian && column->row_bytes == used_bytes &&
        to.row_bytes == used_bytes)
        return read_at(file, column->path, offset, to.values, row_count * used_bytes);

    for (size_t done = 0, count; done < row_count; done += count) {
        count = SPAN_BYTES / column->row_bytes + 1;
        if (count > row_count - done) count = row_count - done;
        if (!read_at(file, column->path, offset + done * column->row_bytes, span,
                     (count - 1) * column->row_bytes + used_bytes))
            return false;
        for (size_t i = 0; i < count; i++)
            convert(column, span + i * column->row_bytes, column->shape.width,
                    (char *)to.values + (done + i) * to.row_bytes, to.type);
    }
    return true;
}

bool column_read(const struct column *column, uint64_t first_row, size_t row_count,
                 struct matrix to)
{
    int file = column->descriptor ? column->descriptor : open_file(column->path);
    if (file < 0) return false;
    bool ok = true;
    if (column->value_step_bytes == value_bytes(column->type)) {
        ok = read_rows(file, column, first_row, row_count, to);
    } else {
        /* In Fortran order each column of the matrix is contiguous, so read one column at a
         * time. */
        for (uint64_t i = 0; ok && i < column->shape.width; i++) {
            struct column one = column_slice(*column, i, 1);
            ok = read_rows(file, &one, first_row, row_count, to);
            to.values = (char *)to.values + value_bytes(to.type);
        }
    }
    if (!column->descriptor) close(file);
    return ok;
}
