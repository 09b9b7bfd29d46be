/* Quads: four neighbouring columns, which one thread moves in a single load or store. That is 128
 * bits of floats, or 64 bits of 16-bit weights. A quad's first column is a multiple of 4. */
#ifndef TIERS_GPU_KERNELS_QUADS_CUH
#define TIERS_GPU_KERNELS_QUADS_CUH

#include "tiers/gpu/kernels/thread_group.cuh"

/* An unrolled loop, so that the arrays which it indexes stay in registers. */
#define UNROLLED(index, count)                                                                     \
    _Pragma("unroll") for (uint32_t index = 0; (index) < (count); (index)++)

struct quad {
    float at[4];
};

KERNEL quad quad_all(float value)
{
    return {{value, value, value, value}};
}

/* The address must be aligned to 16 bytes. */
KERNEL quad quad_load(const float *from)
{
    float4 value = *(const float4 *)from;
    return {{value.x, value.y, value.z, value.w}};
}

/* This is for global memory. nvcc may split a plain assignment into four stores, but not this. */
KERNEL void quad_store(float *to, const quad &value)
{
    __stwb((float4 *)to, float4{value.at[0], value.at[1], value.at[2], value.at[3]});
}

/* Loads from a caller's row, which need not be aligned or padded unless wide is set. Columns past
 * its end repeat the last one. */
KERNEL quad caller_load(const float *row, uint32_t column, uint32_t dim, bool wide)
{
    if (wide) return quad_load(row + column);
    quad value;
    UNROLLED (c, 4) value.at[c] = row[column + c < dim ? column + c : dim - 1];
    return value;
}

KERNEL void caller_store(float *row, uint32_t column, uint32_t dim, bool wide, const quad &value)
{
    if (wide) return quad_store(row + column, value);
    UNROLLED (c, 4)
        if (column + c < dim) row[column + c] = value.at[c];
}

/* Loads a stored row's weights. Such a row is aligned and padded to 16 bytes, so the load stays
 * within it. Columns past the last weight are unspecified. */
KERNEL quad weights_quad(struct row_format format, const void *row, uint32_t column)
{
    if (format.type == EMBTIER_FLOAT32) return quad_load((const float *)row + column);
    quad value;
    if (format.type == EMBTIER_INT8) {
        uint32_t bytes = ((const uint32_t *)row)[column / 4];
        const float *range = (const float *)row + (format.stored_bytes - sizeof(int8_range)) / 4;
        UNROLLED (c, 4) value.at[c] = int8_value((uint8_t)(bytes >> 8 * c), {range[0], range[1]});
        return value;
    }
    uint2 words = ((const uint2 *)row)[column / 4];
    UNROLLED (c, 4)
        value.at[c] = halves_value(format, (uint16_t)((c < 2 ? words.x : words.y) >> c % 2 * 16));
    return value;
}

/* Stores the results of a step in a whole quad of a trained type. */
KERNEL void weights_quad_store(struct row_format format, void *row, uint32_t column,
                               const quad &value, uint64_t rounding_state)
{
    if (format.type == EMBTIER_FLOAT32) return quad_store((float *)row + column, value);
    uint32_t bits[4];
    UNROLLED (c, 4)
        bits[c] = halves_bits(format, value.at[c],
                              halves_stochastic(format, column + c, value.at[c], rounding_state));
    ((uint2 *)row)[column / 4] = uint2{bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
}

#endif
