/* The workload of compare and costs. */
#include "work.h"

#include "bench/peers/huge.h"
#include "tools/common/cli.h"
#include "tools/workload/zipf.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { BUFFERS = 6 };

/* Returns a buffer's size, rounded up so that every buffer starts on a cache line. */
static size_t buffer_floats(const struct work *work)
{
    return (work->shape.batch * work->shape.dim + 15) / 16 * 16;
}

bool work_init(struct work *work, struct work_shape shape)
{
    *work = (struct work){.shape = shape};
    size_t floats = buffer_floats(work);
    work->pattern = huge_alloc(BUFFERS * floats * sizeof(float));
    if (!work->pattern) return false;
    work->gradients = work->pattern + floats;
    work->zeros = work->gradients + floats;
    work->staged = work->zeros + floats;
    work->out[0] = work->staged + floats;
    work->out[1] = work->out[0] + floats;
    for (size_t i = 0; i < 2 * floats; i++) work->pattern[i] = (float)zipf_key(i) * 0x1p-66F;
    return true;
}

static void free_ids(struct work *work)
{
    huge_free(work->keys, 2 * work->id_capacity * sizeof *work->keys);
}

void work_free(struct work *work)
{
    free_ids(work);
    huge_free(work->pattern, BUFFERS * buffer_floats(work) * sizeof(float));
}

static bool resize(struct work *work, size_t id_count)
{
    work->id_count = 0;
    if (id_count > work->id_capacity) {
        free_ids(work);
        work->keys = huge_alloc(2 * id_count * sizeof *work->keys);
        work->id_capacity = work->keys ? id_count : 0;
        if (!work->keys) return false;
        work->numbers = (uint64_t *)work->keys + id_count;
    }
    work->id_count = id_count;
    return true;
}

/* This is cycle walking: each pass permutes the numbers below a power of two, and a result that is
 * out of range is permuted again. */
uint64_t work_scatter(uint64_t rank, uint64_t count)
{
    int bits = 64 - __builtin_clzll(count);
    uint64_t mask = (UINT64_C(1) << bits) - 1;
    do {
        for (int pass = 0; pass < 3; pass++) {
            rank = (rank * UINT64_C(0x9e3779b97f4a7c15) + 1) & mask;
            rank ^= rank >> (bits / 2 + 1);
        }
    } while (rank >= count);
    return rank;
}

static int64_t key_of(const struct work *work, uint64_t number)
{
    return work->shape.dense ? (int64_t)number : zipf_key(number);
}

bool work_draw(struct work *work, size_t id_count, double exponent)
{
    if (!resize(work, id_count)) return false;
    struct zipf zipf;
    zipf_init(&zipf, work->shape.keys, exponent, (uint64_t)zipf_key(++work->draws));
    for (size_t i = 0; i < id_count; i++) {
        work->numbers[i] = work_scatter(zipf_next_rank(&zipf), work->shape.keys);
        work->keys[i] = key_of(work, work->numbers[i]);
    }
    return true;
}

bool work_list(struct work *work)
{
    if (!resize(work, work->shape.keys)) return false;
    for (size_t i = 0; i < work->id_count; i++) {
        work->numbers[i] = i;
        work->keys[i] = key_of(work, i);
    }
    return true;
}

size_t work_batch_count(const struct work *work)
{
    return (work->id_count + work->shape.batch - 1) / work->shape.batch;
}

struct side_batch work_batch(const struct work *work, size_t index)
{
    size_t begin = index * work->shape.batch, left = work->id_count - begin;
    return (struct side_batch){work->keys + begin, work->numbers + begin,
                               left < work->shape.batch ? left : work->shape.batch};
}

/* Row n is row n % batch of the pattern, with n / batch in its first column. */
const float *work_rows(struct work *work, const struct side_batch *batch)
{
    size_t dim = work->shape.dim;
    for (size_t i = 0; i < batch->count; i++) {
        uint64_t index = batch->numbers[i] / work->shape.batch;
        uint64_t place = batch->numbers[i] % work->shape.batch;
        memcpy(work->staged + i * dim, work->pattern + place * dim, dim * sizeof(float));
        work->staged[i * dim] = (float)index;
    }
    return work->staged;
}

const float *work_listed_rows(struct work *work, size_t index)
{
    for (size_t i = 0; i < work->shape.batch; i++)
        work->pattern[i * work->shape.dim] = (float)index;
    return work->pattern;
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double quantile(double *values, size_t count, double share)
{
    if (count == 0) return NAN;
    qsort(values, count, sizeof *values, ascending);
    double place = share * (double)(count - 1), below = values[(size_t)place];
    return below + (values[(size_t)ceil(place)] - below) * (place - floor(place));
}

unsigned pick_names(const char *flag, const char *list, const char *const *names)
{
    if (!list) return ~0U;
    for (unsigned picked = 0;; list++) {
        size_t length = strcspn(list, ","), i = 0;
        while (names[i] && (strlen(names[i]) != length || strncmp(names[i], list, length) != 0))
            i++;
        if (!names[i]) {
            char known[256] = "";
            for (i = 0; names[i]; i++)
                snprintf(known + strlen(known), sizeof known - strlen(known), " %s", names[i]);
            cli_usage_error("--%s: '%.*s' is not one of:%s", flag, (int)length, list, known);
        }
        picked |= 1U << i;
        list += length;
        if (!*list) return picked;
    }
}
