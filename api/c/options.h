/* Reads the structs that callers pass, and fills those that they ask for. A caller may have been
 * built against an older or newer header, so each struct is copied by the size that it begins with.
 */
#ifndef API_C_OPTIONS_H
#define API_C_OPTIONS_H

#include "base/error.h"
#include "engine/engine.h"

/* Fails with EMBTIER_INVALID, naming the argument, if the pointer is NULL. */
#define given(pointer) ((pointer) ? EMBTIER_OK : fail(EMBTIER_INVALID, "%s is NULL", #pointer))

/* Each read function takes the caller's struct, or NULL for the defaults, and writes this version's
 * struct with its values checked. */
embtier_status read_store_options(const embtier_store_options *given, embtier_store_options *out);
embtier_status read_call_options(const embtier_call_options *given, embtier_call_options *out);
embtier_status read_tag_options(const embtier_tag_options *given, embtier_tag_options *out);
embtier_status read_attach_options(const embtier_attach_options *given, embtier_attach_options *out,
                                   embtier_table_options *table_out);
embtier_status read_publish_options(const embtier_publish_options *given,
                                    embtier_publish_options *out);
embtier_status read_load_options(const embtier_load_options *given, embtier_load_options *out);
embtier_status read_verify_options(const embtier_verify_options *given,
                                   embtier_verify_options *out);
embtier_status read_repair_options(const embtier_repair_options *given,
                                   embtier_repair_options *out);
embtier_status read_reshard_options(const embtier_reshard_options *given,
                                    embtier_reshard_options *out);
/* This checks only the struct's size; optimizer_check checks the values. */
embtier_status read_optimizer(const embtier_optimizer *given, embtier_optimizer *out);
/* source is NULL, or the table whose options are the defaults, as in a warm start. */
embtier_status read_table_options(const char *name, const embtier_table_options *given,
                                  const struct table_definition *source,
                                  struct table_definition *definition_out, bool *exist_ok_out);

/* Reads one entry of an array of features, whose entries are size bytes apart. */
embtier_status read_feature_struct(const void *given, size_t size, embtier_feature *out);

embtier_status check_texts(const char *texts, const int64_t *offsets, size_t count);
/* Checks a call's keys. If the options have int32_keys in host memory or texts instead, this makes
 * keys of them in *scratch, which it first borrows from the store if that is NULL. */
embtier_status read_keys(embtier_store *store, embtier_key_type key_type, const int64_t **keys,
                         size_t count, const embtier_call_options *options,
                         struct scratch **scratch);

embtier_status check_meta(const void *meta, size_t meta_bytes);

/* Refuses an output struct that write_struct could not fill. */
embtier_status check_output(const void *out, size_t size);
/* Fills the caller's struct of size bytes from ours. Fields that this version lacks become zero. */
void write_struct(void *out, size_t size, const void *ours, size_t our_size);

#endif
