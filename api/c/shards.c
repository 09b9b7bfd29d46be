/* The public calls on sharded tables: mapping keys to shards, and resharding. */
#include "api/c/options.h"

static embtier_status check_count(const char *name, size_t count)
{
    if (count >= 1 && count <= EMBTIER_MAX_SHARDS) return EMBTIER_OK;
    return fail(EMBTIER_INVALID, "the number of %s is %zu; it must be from 1 to %d", name, count,
                EMBTIER_MAX_SHARDS);
}

embtier_status embtier_shard_keys(const int64_t *keys, size_t key_count, uint32_t shard_count,
                                  uint32_t *shards_out)
{
    embtier_status status = check_count("shards", shard_count);
    if (status == EMBTIER_OK && key_count) status = given(keys);
    if (status == EMBTIER_OK && key_count) status = given(shards_out);
    if (status == EMBTIER_OK) engine_shard_keys(keys, key_count, shard_count, shards_out);
    return status;
}

embtier_status embtier_reshard(const char *const *source_paths, size_t source_count,
                               const char *const *target_paths, size_t target_count,
                               const embtier_reshard_options *options)
{
    embtier_reshard_options checked;
    embtier_status status = check_count("sources", source_count);
    if (status == EMBTIER_OK) status = check_count("targets", target_count);
    if (status == EMBTIER_OK) status = given(source_paths);
    if (status == EMBTIER_OK) status = given(target_paths);
    if (status == EMBTIER_OK) status = read_reshard_options(options, &checked);
    if (status != EMBTIER_OK) return status;
    for (size_t t = 0; t < target_count; t++)
        if (target_paths[t])
            return engine_reshard(source_paths, source_count, target_paths, (uint32_t)target_count,
                                  &checked);
    return fail(EMBTIER_INVALID, "all %zu targets are left out; give at least one a path",
                target_count);
}
