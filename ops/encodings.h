/* Loading the weights of an attached tensor's quantized rows as float32. Each result has the bits
 * that PyTorch or ggml gives.
 *
 * A float8 row is dim bytes, zeros up to a multiple of 4, and then a float32 scale for every
 * block_columns weights. A Q8_0 or Q4_0 row is as in a GGUF file: blocks of 32 weights, each of
 * which starts with its float16 scale. */
#ifndef OPS_ENCODINGS_H
#define OPS_ENCODINGS_H

#include "ops/ops.h"
#include "ops/packed.h"

/* E4M3FN has no infinity. Its one NaN has all seven low bits set. */
LANES_INLINE lanes lanes_from_e4m3fn(lanes_u32 codes)
{
    lanes_u32 size = codes & 0x7FU;
    lanes_u32 bits =
        lanes_select_bits((lanes_i32)size < 8, lanes_bits(lanes_from_signed(size) * 0x1p-9F),
                          (size << 20) + (120U << 23));
    bits = lanes_select_bits((lanes_i32)size == 0x7F, bits | 0x7F800000U, bits);
    return lanes_from_bits(bits | (codes & 0x80U) << 24);
}

/* E5M2 is the top half of a float16. */
LANES_INLINE lanes lanes_from_e5m2(lanes_u32 codes)
{
    return lanes_from_float16(LANES_TRUNCATE(codes << 8, lanes_u16));
}

LANES_INLINE lanes float8_scales(struct row_format format, const char *row, uint32_t column)
{
    const float *scales = (const float *)(const void *)row + (format.dim + 3) / 4;
    if (format.block_columns == format.dim) return lanes_all(scales[0]);
    if (format.block_columns % LANES == 0) return lanes_all(scales[column / format.block_columns]);
    float each[LANES];
    for (uint32_t lane = 0; lane < LANES; lane++)
        each[lane] =
            column + lane < format.dim ? scales[(column + lane) / format.block_columns] : 0;
    return lanes_load(each, LANES);
}

LANES_INLINE lanes_u32 codes_load(const char *from, size_t left)
{
    lanes_u8 packed;
    packed_load(from, 1, left, &packed);
    return lanes_from_u8(packed);
}

/* A Q8_0 block has a signed byte for each weight. A Q4_0 block has weights 0 to 15 in the low
 * halves of its bytes, and the others in the high halves, each with 8 added. */
LANES_INLINE lanes gguf_load(embtier_encoding encoding, const char *row, size_t column)
{
    bool is_q8 = encoding == EMBTIER_ENCODING_Q8_0;
    const char *block = row + column / GGUF_BLOCK * (is_q8 ? Q8_0_BYTES : Q4_0_BYTES);
    uint16_t scale;
    memcpy(&scale, block, sizeof scale);
    lanes_u32 codes =
        codes_load(block + sizeof scale + column % (is_q8 ? GGUF_BLOCK : GGUF_BLOCK / 2), LANES);
    lanes_u32 steps =
        is_q8 ? (codes ^ 0x80U) - 0x80U : (codes >> (column & GGUF_BLOCK / 2 ? 4 : 0) & 0xFU) - 8U;
    return lanes_from_signed(steps) * lanes_from_float16((lanes_u16)((lanes_u16){0} + scale));
}

/* As weights_load_part, for a format whose encoding is set. */
LANES_INLINE lanes encoded_load(struct row_format format, const char *row, size_t column,
                                size_t left)
{
    embtier_encoding encoding = (embtier_encoding)format.encoding;
    if (encoding_is_gguf(encoding)) return gguf_load(encoding, row, column);
    lanes_u32 codes = codes_load(row + column, left);
    lanes values = encoding == EMBTIER_ENCODING_FLOAT8_E5M2 ? lanes_from_e5m2(codes)
                                                            : lanes_from_e4m3fn(codes);
    return lanes_pad(values * float8_scales(format, row, (uint32_t)column), left, (lanes){0});
}

#endif
