/* Option structs as callers of any version pass them: defaults, sizes and checks. */
#ifndef API_C_OPTIONS_H
#define API_C_OPTIONS_H

#include "engine/core/store.h"

/* The status of a pointer that must not be NULL. */
#define given(pointer) ((pointer) ? EMBTIER_OK : fail(EMBTIER_INVALID, "%s is NULL", #pointer))

/* Each takes the caller's struct, or NULL, and gives this version's, checked. */
embtier_status read_store_options(const embtier_store_options *given, embtier_store_options *out);
embtier_status read_call_options(const embtier_call_options *given, embtier_call_options *out);
embtier_status read_verify_options(const embtier_verify_options *given,
                                   embtier_verify_options *out);
embtier_status read_repair_options(const embtier_repair_options *given,
                                   embtier_repair_options *out);
embtier_status read_reshard_options(const embtier_reshard_options *given,
                                    embtier_reshard_options *out);
/* The optimizer's values are not checked. */
embtier_status read_optimizer(const embtier_optimizer *given, embtier_optimizer *out);
/* source is NULL, or what the options default to. */
embtier_status read_table_options(const char *name, const embtier_table_options *given,
                                  const struct table_definition *source,
                                  struct table_definition *definition_out, bool *exist_ok_out);

/* One of an array of features, whose entries are size bytes. */
embtier_status read_feature_struct(const void *given, size_t size, embtier_feature *out);

/* Check a call's keys. If the options have int32_keys on the host instead, widen them into scratch,
 * which is borrowed if it is NULL. */
embtier_status read_keys(embtier_table *table, const int64_t **keys, size_t count,
                         const embtier_call_options *options, struct scratch **scratch);

/* ---- device.c ---- */

/* Refuse device memory if the store has no GPU tier, or that cannot use the stream. */
embtier_status device_check_tier(const embtier_store *store, const embtier_call_options *options);
/* Refuse an array of the feature that the store's GPU could not use. */
embtier_status device_check_feature(const struct feature *feature);

/* For the calls that run on the host. The first failure sticks. */
struct device_copies {
    embtier_store *store;
    void *stream;
    struct scratch **scratch; /* It is borrowed if it is NULL. */
    embtier_status status;
};

/* Host scratch in place of an array, or NULL for NULL. That of an input is a copy of it. */
void *device_stand_in(struct device_copies *copies, const char *name, const void *array,
                      size_t bytes, bool input);
embtier_status device_write_out(const struct device_copies *copies, void *array,
                                const void *stand_in, size_t bytes);

/* Refuse a struct that write_struct could not fill. */
embtier_status check_output(const void *out, size_t size);
/* Fill the caller's struct of size bytes from ours. Fields that we do not know become zero. */
void write_struct(void *out, size_t size, const void *ours, size_t our_size);

#endif
