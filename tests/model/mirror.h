/* A real store beside its model. Each call goes to the store and, only if it succeeds there, to the
 * model too. What a call reads is checked against the model. */
#ifndef TESTS_MODEL_MIRROR_H
#define TESTS_MODEL_MIRROR_H

#include "model.h"

/* The status of a call that the store answered wrongly. */
#define MIRROR_WRONG ((embtier_status)15)

/* A list of versions, oldest first. */
struct model_version {
    char name[EMBTIER_MAX_NAME_BYTES + 1];
    struct model *state;
    bool temporary;
    struct model_version *newer;
};

struct mirror_versions {
    struct model_version *known;
    /* The list that a failed call would have left: a reopen may find either. */
    struct model_version *attempted;
    bool has_attempt;
};

struct mirror {
    bool may_fill_disk;            /* A commit may then take several numbers. */
    embtier_store_options options; /* Every open uses these. The caller keeps the path alive. */
    embtier_store *store;          /* NULL while closed. */
    struct model *live;
    struct model *committed; /* The last commit known to have happened. */
    struct model *attempted; /* NULL, or a later commit that failed: a reopen may find either. */
    /* NULL, or the state that the latest write would have made, had it not met an I/O error. */
    struct model *intended;
    struct mirror_versions versions;
    bool publish_failed; /* The latest publish did. It may have taken effect all the same. */
    const char *wrong;   /* Why a call returned MIRROR_WRONG. */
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
/* Adds the rows to the loader call_keys at a time. */
embtier_status mirror_load(struct mirror *mirror, const char *name, const int64_t *keys,
                           size_t key_count, const float *rows, const embtier_call_options *options,
                           size_t call_keys);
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
embtier_status mirror_pack(struct mirror *mirror);
embtier_status mirror_snapshot(struct mirror *mirror, const char *path);
embtier_status mirror_export_delta(struct mirror *mirror, const char *file, const char *since_path);

uint64_t mirror_commit_number(const struct mirror *mirror);
/* Records the outcome of a call that tried to commit state, and takes ownership of state. */
embtier_status mirror_settle(struct mirror *mirror, struct model *state, uint64_t number_before,
                             embtier_status status);

/* ---- versions.c ---- */

/* Returns NULL if no version has the name. */
const struct model_version *model_find_version(const struct model_version *list, const char *name);
/* Makes versions a copy of from, or empty if that is NULL. */
void mirror_versions_set(struct mirror_versions *versions, const struct mirror_versions *from);
void mirror_versions_end_temporary(struct mirror_versions *versions);
/* Decides whether the latest call on versions, which failed, took effect. */
void mirror_end_attempt(struct mirror *mirror, bool happened);

/* Opens a version as a further store, which the caller closes. */
embtier_status mirror_open_version(const struct mirror *mirror, const char *name,
                                   embtier_store **store_out);
/* Compares the list of versions, and opens and compares each of them. After a call that failed,
 * this also decides which of the two lists the store holds. */
embtier_status mirror_check_versions(struct mirror *mirror);

/* The version that these calls name must exist, except for a tag. options may be NULL. */
embtier_status mirror_tag(struct mirror *mirror, const char *name,
                          const embtier_tag_options *options);
embtier_status mirror_keep_version(struct mirror *mirror, const char *name);
embtier_status mirror_untag(struct mirror *mirror, const char *name);
/* Publishes the store at path, which holds build. Everything must be committed already. */
embtier_status mirror_publish(struct mirror *mirror, const char *path, const struct model *build,
                              const embtier_publish_options *options);
embtier_status mirror_rollback(struct mirror *mirror, const char *name, const char *const *tables,
                               size_t table_count);

#endif
