/* The list of commands. */
#include "commands.h"

static const struct command commands[] = {
    {"get", run_lookups, 2, LANE_LOOKUP, JOINS | ONE_KEY},
    {"mget", run_lookups, -2, LANE_LOOKUP, JOINS},
    {"exists", run_exists, -2, LANE_READ, JOINS},
    {"set", run_sets, -3, LANE_WRITE, JOINS | ONE_KEY},
    {"setnx", run_sets, 3, LANE_WRITE, ONE_KEY},
    {"mset", run_sets, -3, LANE_WRITE, JOINS | PAIRS | ISOLATED},
    {"del", run_del, -2, LANE_WRITE, ISOLATED},
    {"scan", run_scan, -2, LANE_READ, ALONE},
    {"dbsize", run_dbsize, 1, LANE_READ, 0},
    {"info", run_info, -1, LANE_READ, 0},
    {"save", run_save, 1, LANE_WRITE, ALONE},

    {"emb.lookup", run_lookups, -3, LANE_LOOKUP, JOINS | PACKED | READS | FINDS},
    {"emb.lookup_pooled", run_lookups, -4, LANE_LOOKUP, JOINS | PACKED | POOLED | READS | FINDS},
    {"emb.apply", run_apply, -4, LANE_WRITE, PACKED | WITH_ROWS | STEPS},
    {"emb.apply_pooled", run_apply, -5, LANE_WRITE, PACKED | POOLED | WITH_ROWS | STEPS},
    {"emb.weight_gradients", run_weight_gradients, -5, LANE_READ,
     PACKED | POOLED | WITH_ROWS | READS},
    {"emb.upsert", run_upsert, 4, LANE_WRITE, PACKED | WITH_ROWS},
    {"emb.insert", run_insert, -4, LANE_WRITE, PACKED | WITH_ROWS | FINDS},
    {"emb.remove", run_remove, 3, LANE_WRITE, PACKED},
    {"emb.contains", run_contains, 3, LANE_READ, PACKED},
    {"emb.prefetch", run_prefetch, 3, LANE_READ, PACKED},
    {"emb.scan", run_packed_scan, 4, LANE_READ, ALONE},
    {"emb.restrict", run_restrict, 4, LANE_WRITE, ALONE},
    {"emb.expire", run_expire, 3, LANE_WRITE, ALONE},
    {"emb.remove_small", run_remove_small, 3, LANE_WRITE, ALONE},
    {"emb.tables", run_tables, 1, LANE_READ, 0},
    {"emb.info", run_table_info, 2, LANE_READ, 0},

    {"ping", run_ping, -1, LANE_LOOP, 0},
    {"echo", run_echo, 2, LANE_LOOP, 0},
    {"select", run_select, 2, LANE_LOOP, 0},
    {"config", run_config, -2, LANE_LOOP, 0},
    {"client", run_client, -2, LANE_LOOP, ALONE},
    {"hello", run_hello, -1, LANE_LOOP, ALONE | NO_AUTH},
    {"auth", run_auth, -2, LANE_LOOP, ALONE | NO_AUTH},
    {"quit", run_quit, -1, LANE_LOOP, ALONE | STEERS | NO_AUTH},
    {"multi", run_multi, 1, LANE_LOOP, ALONE | STEERS},
    {"exec", run_exec, 1, LANE_LOOP, ALONE | STEERS},
    {"discard", run_discard, 1, LANE_LOOP, ALONE | STEERS},
};

const struct command *command_named(struct word name)
{
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++)
        if (word_is(name, commands[i].name)) return &commands[i];
    return NULL;
}
