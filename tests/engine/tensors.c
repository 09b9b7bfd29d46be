/* Tensor files for the tests of attached tables. */
#include "tensors.h"

#include <math.h>

#include "api/c/options.h"

static struct rng rng = {7};

/* A binary floating-point number with a sign, and that many bits of exponent and fraction. */
static float decode_float(uint32_t bits, int exponent_bits, int fraction_bits, bool has_infinity)
{
    uint32_t top = (1U << exponent_bits) - 1, one = 1U << fraction_bits;
    uint32_t exponent = bits >> fraction_bits & top, fraction = bits % one;
    double size = ldexp(exponent ? one + fraction : 2 * fraction,
                        (int)exponent - (int)top / 2 - fraction_bits);
    if (exponent == top && has_infinity) size = fraction ? NAN : INFINITY;
    if (exponent == top && fraction == one - 1) size = NAN;
    return (float)(bits >> (exponent_bits + fraction_bits) & 1 ? -size : size);
}

/* Appends a random number of that shape, and returns its value. */
static float put_float(uint8_t **at, int exponent_bits, int fraction_bits, bool moderate)
{
    size_t bytes = (size_t)(1 + exponent_bits + fraction_bits) / 8;
    for (;;) {
        uint32_t bits = (uint32_t)rng_next(&rng);
        float value = decode_float(bits, exponent_bits, fraction_bits, exponent_bits != 4);
        if (moderate && !(fabsf(value) < 4)) continue;
        memcpy(*at, &bits, bytes);
        *at += bytes;
        return value;
    }
}

static float put_scale(uint8_t **at, enum scale_type type, bool moderate)
{
    if (type == SCALE_NONE) return 1;
    if (type != SCALE_E8M0)
        return put_float(at, type == SCALE_FLOAT16 ? 5 : 8,
                         type == SCALE_FLOAT32   ? 23
                         : type == SCALE_FLOAT16 ? 10
                                                 : 7,
                         moderate);
    uint8_t code = *(*at)++ = (uint8_t)rng_below(&rng, moderate ? 128 : 256);
    return code == 255 ? NAN : ldexpf(1, code - 127);
}

static void put_gguf_block(uint8_t **at, bool is_q8, bool moderate, float *weights_out)
{
    float scale = put_float(at, 5, 10, moderate);
    for (size_t i = 0; i < (is_q8 ? 32 : 16); i++) {
        uint8_t code = *(*at)++ = (uint8_t)rng_next(&rng);
        weights_out[i] = scale * (float)(is_q8 ? (int8_t)code : code % 16 - 8);
        int high = code / 16 - 8;
        if (!is_q8) weights_out[i + 16] = scale * (float)high;
    }
}

static void put_extent(const struct attachment *tensor, size_t rows, bool moderate, uint8_t **at,
                       uint8_t **scales_at, float *out)
{
    static const int SHAPES[][2] = {{0}, {8, 23}, {5, 10}, {8, 7}, {4, 3}, {5, 2}};
    size_t dim = tensor->dim;
    struct scaling scaling = tensor->scaling;
    if (scaling.type == SCALE_NONE) scaling = (struct scaling){SCALE_NONE, tensor->dim, 1};
    float *scales = rig_memory(dim, sizeof *scales);
    for (size_t row = 0; row < rows; row++, out += dim) {
        for (size_t block = 0; row % scaling.block_rows == 0 && block * scaling.block_columns < dim;
             block++)
            scales[block] = put_scale(scales_at, scaling.type, moderate);
        for (size_t column = 0; column < dim; column++) {
            if (tensor->encoding < EMBTIER_ENCODING_Q8_0)
                out[column] = put_float(at, SHAPES[tensor->encoding][0],
                                        SHAPES[tensor->encoding][1], moderate) *
                              scales[column / scaling.block_columns];
            else if (column % 32 == 0)
                put_gguf_block(at, tensor->encoding == EMBTIER_ENCODING_Q8_0, moderate,
                               out + column);
        }
    }
}

struct test_tensor *tensor_write(embtier_encoding encoding, uint32_t dim, size_t rows,
                                 struct scaling scaling, bool moderate)
{
    static const char *const NAMES[] = {"a", "b", "scales"};
    struct test_tensor *tensor = rig_memory(1, sizeof *tensor);
    tensor->attachment = (struct attachment){encoding, dim, scaling, tensor->extents,
                                             .extent_count = MAX_TEST_EXTENTS};
    tensor->rows = rows;
    tensor->weights = rig_memory(rows * dim, sizeof(float));
    uint8_t *starts[3], *ends[3];
    for (size_t f = 0; f < 3; f++) starts[f] = ends[f] = rig_memory(rows * dim + 100, 4);
    size_t counts[] = {rows / 2, 1, rows - rows / 2 - 1};
    for (size_t e = 0, first = 0; e < MAX_TEST_EXTENTS; first += counts[e++]) {
        size_t f = e % 2;
        ends[f] += 13;
        ends[2] += 3;
        tensor->extents[e] = (struct tensor_extent){counts[e],
                                                    {NAMES[f], (uint64_t)(ends[f] - starts[f])},
                                                    {NAMES[2], (uint64_t)(ends[2] - starts[2])}};
        put_extent(&tensor->attachment, counts[e], moderate, &ends[f], &ends[2],
                   tensor->weights + first * dim);
    }
    for (size_t f = 0; f < 3; f++) save_file(NAMES[f], starts[f], (size_t)(ends[f] - starts[f]));
    return tensor;
}

embtier_status tensor_attach(embtier_store *store, const char *name,
                             const struct attachment *attachment, embtier_table **table_out)
{
    embtier_optimizer optimizer;
    embtier_optimizer_init(&optimizer, sizeof optimizer, EMBTIER_ADAGRAD);
    embtier_table_options options = {sizeof options, attachment->dim, .optimizer = &optimizer};
    struct table_definition definition;
    OK(read_table_options(name, &options, NULL, &definition, &(bool){false}));
    return engine_attach(store, &definition, attachment, true,
                         table_out ? table_out : &(embtier_table *){NULL});
}

int64_t *keys_up_to(size_t count)
{
    int64_t *keys = rig_memory(count, sizeof *keys);
    for (size_t i = 0; i < count; i++) keys[i] = (int64_t)i;
    return keys;
}

void require_tensor(embtier_table *table, const struct test_tensor *tensor)
{
    size_t count = tensor->rows * tensor->attachment.dim;
    uint32_t *bits = rig_memory(count, sizeof *bits);
    OK(embtier_lookup(table, keys_up_to(tensor->rows), tensor->rows, bits, NULL));
    for (size_t i = 0; i < count; i++) {
        uint32_t expected;
        memcpy(&expected, &tensor->weights[i], sizeof expected);
        if (isnan(tensor->weights[i]))
            COMPARE(bits[i] & INT32_MAX, >, 0x7F800000);
        else
            COMPARE(bits[i], ==, expected);
    }
}
