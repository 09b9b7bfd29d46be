/* A real store beside its model. Each call goes to the store and, only if it succeeds there, to the
 * model too. What a call reads is checked against the model. */
#ifndef TESTS_MODEL_MIRROR_H
#define TESTS_MODEL_MIRROR_H

#include "model.h"

/* The status of a call that the store answered wrongly. */
#define MIRROR_WRONG ((embtier_status)15)

struct mirror {
    bool may_fill_disk;            /* A commit may then take several numbers. */
    embtier_store_options options; /* Every open uses these. The caller keeps the path alive. */
    embtier_store *store;          /* NULL while closed. */
    struct model *live;
    struct model *committed; /* The last commit known to have happened. */
    struct model *attempted; /* NULL, or a later commit that failed: a reopen may find either. */
    /* NULL, or the state that the latest write would have made, had it not met an I/O error. */
    struct model *intended;
    const char *wrong; /* Why a call returned MIRROR_WRONG. */
};

/* The store starts closed and the model empty. mirror_free abandons the store. */
void mirror_init(struct mirror *mirror, const embtier_store_options *options);
void mirror_free(struct mirror *mirror);

/* The message that goes with the status of the latest call. */
const char *mirror_error(const struct mirror *mirror, embtier_status status);

/* Returns MIRROR_WRONG and keeps the message, or returns EMBTIER_OK if wrong is NULL. */
embtier_status mirror_judge(struct mirror *mirror, const char *wrong);

/* Compare the whole store with the live model. */
embtier_status mirror_check(struct mirror *mirror);

/* Opens the store, and expects it to hold the committed model. It reads no rows unless a commit was
 * attempted and failed: a full comparison then decides which of the two models the store holds. */
embtier_status mirror_open(struct mirror *mirror);
embtier_status mirror_close(struct mirror *mirror);
void mirror_abandon(struct mirror *mirror);

embtier_status mirror_create(struct mirror *mirror, const struct model_spec *spec);
/* source is a table of any store, and source_model its model. */
embtier_status mirror_create_from(struct mirror *mirror, const struct model_spec *spec,
                                  embtier_table *source, const struct model_table *source_model);
embtier_status mirror_drop(struct mirror *mirror, const char *name);

/* options may be NULL. */
embtier_status mirror_lookup(struct mirror *mirror, const char *name, const int64_t *keys,
                             size_t key_count, embtier_missing missing);
embtier_status mirror_contains(struct mirror *mirror, const char *name, const int64_t *keys,
                               size_t key_count, const embtier_call_options *options);
embtier_status mirror_apply(struct mirror *mirror, const char *name, const int64_t *keys,
                            size_t key_count, const float *gradients,
                            const embtier_call_options *options);
embtier_status mirror_upsert(struct mirror *mirror, const char *name, const int64_t *keys,
                             size_t key_count, const float *rows,
                             const embtier_call_options *options);
embtier_status mirror_insert(struct mirror *mirror, const char *name, const int64_t *keys,
                             size_t key_count, const float *rows,
                             const embtier_call_options *options);
embtier_status mirror_remove(struct mirror *mirror, const char *name, const int64_t *keys,
                             size_t key_count, const embtier_call_options *options);
embtier_status mirror_restrict(struct mirror *mirror, const char *name, uint64_t rows,
                               embtier_ranking by);
embtier_status mirror_expire(struct mirror *mirror, const char *name, uint64_t older_than);
embtier_status mirror_remove_small(struct mirror *mirror, const char *name, double min_norm);
embtier_status mirror_set_step(struct mirror *mirror, const char *name, uint64_t step);

/* Given a single feature, the lookup, apply and prefetch use the library's calls on one table. */
embtier_status mirror_lookup_many(struct mirror *mirror, const struct model_feature *features,
                                  size_t count);
embtier_status mirror_apply_many(struct mirror *mirror, const struct model_feature *features,
                                 size_t count);
embtier_status mirror_prefetch_many(struct mirror *mirror, const struct model_feature *features,
                                    size_t count);
embtier_status mirror_gradient_norm(struct mirror *mirror, const struct model_feature *features,
                                    size_t count);
embtier_status mirror_weight_gradients(struct mirror *mirror, const struct model_feature *feature);

/* These calls commit. One that fails still counts as a commit if the store's commit number
 * moved. */
embtier_status mirror_commit(struct mirror *mirror, const void *meta, size_t meta_bytes);
embtier_status mirror_compact(struct mirror *mirror);
embtier_status mirror_snapshot(struct mirror *mirror, const char *path);
embtier_status mirror_export_delta(struct mirror *mirror, const char *file, const char *since_path);

#endif
