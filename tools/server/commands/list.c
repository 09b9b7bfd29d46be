/* The list of commands. */
#include "tools/server/commands.h"

static const struct command commands[] = {
    {"get", 2, LANE_LOOKUP, ONE_KEY, .run_many = run_lookups},
    {"mget", -2, LANE_LOOKUP, 0, .run_many = run_lookups},
    {"exists", -2, LANE_READ, 0, .run_many = run_exists},
    {"set", -3, LANE_WRITE, ONE_KEY, .run_many = run_sets},
    {"setnx", 3, LANE_WRITE, ONE_KEY, .run = run_set_if},
    {"mset", -3, LANE_WRITE, PAIRS | ISOLATED, .run_many = run_sets},
    {"del", -2, LANE_WRITE, ISOLATED | ADDS_NO_ROWS, .run = run_del},
    {"scan", -2, LANE_READ, OWN_JOB, .run = run_scan},
    {"dbsize", 1, LANE_READ, 0, .run = run_dbsize},
    {"info", -1, LANE_READ, 0, .run = run_info},
    {"save", 1, LANE_WRITE, OWN_JOB | ADDS_NO_ROWS, .run = run_save},

    {"emb.lookup", -3, LANE_LOOKUP, PACKED | LOOKUP_OPTIONS | FOUND_OPTION,
     .run_many = run_lookups},
    {"emb.lookup_pooled", -4, LANE_LOOKUP, PACKED | POOLED | LOOKUP_OPTIONS | FOUND_OPTION,
     .run_many = run_lookups},
    {"emb.apply", -4, LANE_WRITE, PACKED | WITH_ROWS | APPLY_OPTIONS, .run = run_apply},
    {"emb.apply_pooled", -5, LANE_WRITE, PACKED | POOLED | WITH_ROWS | APPLY_OPTIONS,
     .run = run_apply},
    {"emb.weight_gradients", -5, LANE_READ, PACKED | POOLED | WITH_ROWS | LOOKUP_OPTIONS,
     .run = run_weight_gradients},
    {"emb.upsert", 4, LANE_WRITE, PACKED | WITH_ROWS, .run = run_upsert},
    {"emb.insert", -4, LANE_WRITE, PACKED | WITH_ROWS | FOUND_OPTION, .run = run_insert},
    {"emb.remove", 3, LANE_WRITE, PACKED | ADDS_NO_ROWS, .run = run_remove},
    {"emb.contains", 3, LANE_READ, PACKED, .run = run_contains},
    {"emb.prefetch", 3, LANE_READ, PACKED, .run = run_prefetch},
    {"emb.scan", 4, LANE_READ, OWN_JOB, .run = run_packed_scan},
    {"emb.restrict", 4, LANE_WRITE, OWN_JOB | ADDS_NO_ROWS, .run = run_restrict},
    {"emb.expire", 3, LANE_WRITE, OWN_JOB | ADDS_NO_ROWS, .run = run_expire},
    {"emb.remove_small", 3, LANE_WRITE, OWN_JOB | ADDS_NO_ROWS, .run = run_remove_small},
    {"emb.tables", 1, LANE_READ, 0, .run = run_tables},
    {"emb.info", 2, LANE_READ, 0, .run = run_table_info},

    {"ping", -1, LANE_LOOP, 0, .run = run_ping},
    {"echo", 2, LANE_LOOP, 0, .run = run_echo},
    {"select", 2, LANE_LOOP, 0, .run = run_select},
    {"config", -2, LANE_LOOP, 0, .run = run_config},
    {"client", -2, LANE_LOOP, OWN_JOB, .run = run_client},
    {"hello", -1, LANE_LOOP, OWN_JOB | NO_AUTH, .run = run_hello},
    {"auth", -2, LANE_LOOP, OWN_JOB | NO_AUTH, .run = run_auth},
    {"quit", -1, LANE_LOOP, OWN_JOB | NEVER_QUEUED | NO_AUTH, .run = run_quit},
    {"multi", 1, LANE_LOOP, OWN_JOB | NEVER_QUEUED, .run = run_multi},
    {"exec", 1, LANE_LOOP, OWN_JOB | NEVER_QUEUED, .run = run_exec},
    {"discard", 1, LANE_LOOP, OWN_JOB | NEVER_QUEUED, .run = run_discard},
};

const struct command *command_named(struct word name)
{
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (word_is(name, commands[i].name)) return &commands[i];
    return NULL;
}
