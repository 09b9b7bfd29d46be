/* Tensor files for the tests of attached tables, with what each weight must read as. The decoding
 * here follows the formats' definitions, and shares no code with the library. */
#ifndef TESTS_ENGINE_TENSORS_H
#define TESTS_ENGINE_TENSORS_H

#include "engine/engine.h"
#include "rig.h"

enum { MAX_TEST_EXTENTS = 3 };

struct test_tensor {
    struct attachment attachment;
    struct tensor_extent extents[MAX_TEST_EXTENTS];
    size_t rows;
    float *weights;
};

/* Writes a tensor of random bits, in three extents at odd offsets: two in the file "a", and one in
 * "b". Any scales are in "scales". With moderate, every weight is finite and small. */
struct test_tensor *tensor_write(embtier_encoding encoding, uint32_t dim, size_t rows,
                                 struct scaling scaling, bool moderate);

/* Attaches it with exist_ok and Adagrad. table_out may be NULL. */
embtier_status tensor_attach(embtier_store *store, const char *name,
                             const struct attachment *attachment, embtier_table **table_out);

/* Returns the keys from 0 up to count. */
int64_t *keys_up_to(size_t count);

/* Looks up all rows, and compares their bits. Any NaN equals any other. */
void require_tensor(embtier_table *table, const struct test_tensor *tensor);

#endif
