/* Arguments in device memory: checking that the store's GPU can use them, and copying those that
 * the host must read or write. */
#ifndef API_C_DEVICE_H
#define API_C_DEVICE_H

#include "engine/engine.h"

/* Refuses device memory if the store has no GPU tier, or if that cannot use the stream. */
embtier_status device_check_tier(const embtier_store *store, const embtier_call_options *options);
/* Refuses a feature with an array that is misaligned, or is not on the store's GPU. */
embtier_status device_check_feature(const embtier_store *store, const struct feature *feature);

/* The host copies of one call's device arrays. The first failure is kept in status. */
struct device_copies {
    embtier_store *store;
    void *stream;
    struct scratch **scratch; /* It is borrowed from the store at the first copy, if it is NULL. */
    embtier_status status;
};

/* Returns host scratch to use in place of a device array, or NULL for NULL. With input, it holds a
 * copy of the array. name is for messages. */
void *device_host_copy(struct device_copies *copies, const char *name, const void *array,
                       size_t bytes, bool input);
/* Copies a result from the host into a device array, unless that is NULL. */
embtier_status device_write_out(const struct device_copies *copies, void *array,
                                const void *host_copy, size_t bytes);

#endif
