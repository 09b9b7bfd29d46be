/* The model's arithmetic on one row, written from docs/reference/initializers.md, rows.md and
 * optimizers.md.
 */
#ifndef TESTS_MODEL_ARITHMETIC_H
#define TESTS_MODEL_ARITHMETIC_H

#include "model.h"

/* ---- initial.c ---- */

uint64_t mix64(uint64_t x);
uint32_t random_bits(uint64_t seed, int64_t key, uint32_t column);
void initial_weights(const struct model_spec *spec, int64_t key, float *weights_out);

/* ---- row_types.c ---- */

bool is_trained(const struct model_spec *spec);
bool is_plain(const struct model_spec *spec);
float widen_float16(uint16_t bits);
float widen_bfloat16(uint16_t bits);

/* These functions replace weights by what a table of the spec's row type would store and read
 * back. */
void round_to_nearest(const struct model_spec *spec, float *weights);
void round_stochastically(const struct model_spec *spec, int64_t key, uint64_t step,
                          float *weights);

double dot(const float *a, const float *b, size_t dim);
void limit_norm(float *row, size_t dim, double most);

/* ---- optimizers.c ---- */

uint32_t slot_floats_of(const struct model_spec *spec);
void fresh_slots(const struct model_spec *spec, float *slots_out);
bool keep_same_slots(const embtier_optimizer *a, const embtier_optimizer *b);

/* Takes optimizer step t on values, which holds a row's weights and then its slots. It may
 * overwrite the gradient. */
void optimize(const struct model_spec *spec, double lr, uint64_t t, float *gradient, float *values);

#endif
