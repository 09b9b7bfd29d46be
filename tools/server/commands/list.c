/* The list of commands, and how a request's words pick one. */
#include "tools/server/commands.h"

#include <ctype.h>
#include <string.h>

/* A lookup walks the list from its start, so the most frequent commands come first. */
const struct command commands[] = {
    {"get", 2, LANE_LOOKUP, ONE_KEY | FAST, "string", "key", "Get a row", .run_many = run_lookups},
    {"mget", -2, LANE_LOOKUP, ALL_KEYS | FAST, "string", "key...", "Get several rows",
     .run_many = run_lookups},
    {"exists", -2, LANE_READ, ALL_KEYS | FAST, "generic", "key...", "Count the keys that have rows",
     .run_many = run_exists},
    {"set", -3, LANE_WRITE, ONE_KEY, "string", "key, value, [NX|XX]", "Set a row",
     .run_many = run_sets},
    {"setnx", 3, LANE_WRITE, ONE_KEY | FAST, "string", "key, value", "Set a row if it is absent",
     .run = run_set_if},
    {"mset", -3, LANE_WRITE, PAIRS | ISOLATED, "string", "key value...", "Set several rows",
     .run_many = run_sets},
    {"del", -2, LANE_WRITE, ALL_KEYS | ISOLATED | ADDS_NO_ROWS, "generic", "key...", "Remove rows",
     .run = run_del},

    {"emb.lookup", -3, LANE_LOOKUP, PACKED | LOOKUP_OPTIONS | FOUND_OPTION, "embtier",
     "table, keys, [option...]", "Look up packed keys", .run_many = run_lookups},
    {"emb.lookup_pooled", -4, LANE_LOOKUP, PACKED | POOLED | LOOKUP_OPTIONS | FOUND_OPTION,
     "embtier", "table, keys, offsets, [option...]", "Look up bags, and pool each",
     .run_many = run_lookups},
    {"emb.apply", -4, LANE_WRITE, PACKED | WITH_ROWS | APPLY_OPTIONS | TEXT_OPTIONS, "embtier",
     "table, keys, gradients, [option...]", "Take an optimizer step", .run = run_apply},
    {"emb.apply_pooled", -5, LANE_WRITE, PACKED | POOLED | WITH_ROWS | APPLY_OPTIONS | TEXT_OPTIONS,
     "embtier", "table, keys, offsets, gradients, [option...]", "Take an optimizer step on bags",
     .run = run_apply},
    {"emb.apply_many", -5, LANE_WRITE, 0, "embtier", "count, table, keys, gradients, [more...]",
     "Take a step on several tables, or on none", .run = run_apply_many},
    {"emb.once", -4, LANE_WRITE, OWN_JOB, "embtier", "ticket, number, command, [argument...]",
     "Run a write, unless it has run already", .run = run_once},
    {"emb.weight_gradients", -5, LANE_READ, PACKED | POOLED | WITH_ROWS | LOOKUP_OPTIONS, "embtier",
     "table, keys, offsets, gradients, [option...]", "Get the gradients of bags' weights",
     .run = run_weight_gradients},
    {"emb.upsert", -4, LANE_WRITE, PACKED | WITH_ROWS | TEXT_OPTIONS, "embtier",
     "table, keys, rows, [option...]", "Set the rows of packed keys", .run = run_upsert},
    {"emb.insert", -4, LANE_WRITE, PACKED | WITH_ROWS | FOUND_OPTION | TEXT_OPTIONS, "embtier",
     "table, keys, rows, [option...]", "Set the rows of absent keys", .run = run_insert},
    {"emb.remove", -3, LANE_WRITE, PACKED | ADDS_NO_ROWS, "embtier", "table, keys, [option...]",
     "Remove the rows of packed keys", .run = run_remove},
    {"emb.contains", -3, LANE_READ, PACKED, "embtier", "table, keys, [option...]",
     "Tell which keys have rows", .run = run_contains},
    {"emb.prefetch", -3, LANE_READ, PACKED, "embtier", "table, keys, [option...]",
     "Start to read rows into memory", .run = run_prefetch},
    {"emb.scan", -4, LANE_READ, OWN_JOB, "embtier", "table, cursor, count, [TEXTS]",
     "List a table's keys and rows", .run = run_packed_scan},
    {"emb.texts", -3, LANE_READ, PACKED | OWN_JOB, "embtier", "table, keys, [option...]",
     "Get the texts of packed keys", .run = run_texts},
    {"emb.restrict", 4, LANE_WRITE, OWN_JOB | ADDS_NO_ROWS, "embtier",
     "table, rows, frequency|timestamp", "Keep only that many rows", .run = run_restrict},
    {"emb.expire", 3, LANE_WRITE, OWN_JOB | ADDS_NO_ROWS, "embtier", "table, older_than",
     "Remove rows that no recent step wrote", .run = run_expire},
    {"emb.remove_small", 3, LANE_WRITE, OWN_JOB | ADDS_NO_ROWS, "embtier", "table, min_norm",
     "Remove rows of small norm", .run = run_remove_small},
    {"emb.tables", 1, LANE_READ, 0, "embtier", "", "List the tables", .run = run_tables},
    {"emb.info", 2, LANE_READ, 0, "embtier", "table", "Describe a table, in JSON",
     .run = run_table_info},
    {"emb.create", -3, LANE_WRITE, OWN_JOB, "embtier", "table, json, [EXIST_OK]", "Add a table",
     .run = run_create},
    {"emb.drop", 2, LANE_WRITE, OWN_JOB | ADDS_NO_ROWS, "embtier", "table", "Remove a table",
     .run = run_drop},
    {"emb.tag", -2, LANE_WRITE, OWN_JOB, "embtier", "version, [UNCOMMITTED], [TEMPORARY]",
     "Keep the tables as a version", .run = run_tag},
    {"emb.keep", 2, LANE_WRITE, OWN_JOB, "embtier", "version", "Make a version permanent",
     .run = run_keep},
    {"emb.untag", 2, LANE_WRITE, OWN_JOB | ADDS_NO_ROWS, "embtier", "version", "Remove a version",
     .run = run_untag},
    {"emb.rollback", -2, LANE_WRITE, OWN_JOB | ADDS_NO_ROWS, "embtier", "version, [table...]",
     "Return to a version", .run = run_rollback},
    {"emb.versions", 1, LANE_READ, 0, "embtier", "", "List the versions", .run = run_versions},
    {"emb.shard", -1, LANE_READ, OWN_JOB, "embtier", "[index count]",
     "Tell which shard the store is, in JSON", .run = run_shard},
    {"emb.join", 4, LANE_WRITE, OWN_JOB | ADDS_NO_ROWS, "embtier", "index, count, group",
     "Make the store that shard, and get a ticket", .run = run_join},

    {"unlink", -2, LANE_WRITE, ALL_KEYS | ISOLATED | ADDS_NO_ROWS | FAST, "generic", "key...",
     "Remove rows, as DEL does", .run = run_del},
    {"type", 2, LANE_READ, ONE_KEY | FAST, "generic", "key",
     "Get 'string', or 'none' for an absent key", .run_many = run_types},
    {"strlen", 2, LANE_READ, ONE_KEY | FAST, "string", "key", "Get the bytes of a row",
     .run_many = run_strlens},
    {"ttl", 2, LANE_READ, ONE_KEY | FAST, "generic", "key", "Get -1, or -2 for an absent key",
     .run_many = run_ttls},
    {"pttl", 2, LANE_READ, ONE_KEY | FAST, "generic", "key", "Get -1, or -2 for an absent key",
     .run_many = run_ttls},
    {"scan", -2, LANE_READ, OWN_JOB, "generic",
     "cursor, [MATCH pattern], [COUNT count], [TYPE type]", "List the keys", .run = run_scan},
    {"memory", -2, LANE_READ, 0, "server", "USAGE, key", "Get the bytes of a row",
     .run = run_memory},
    {"dbsize", 1, LANE_READ, FAST, "generic", "", "Count the rows of all tables",
     .run = run_dbsize},
    {"info", -1, LANE_READ, 0, "server", "[section...]", "Get the server's statistics",
     .run = run_info},
    {"save", 1, LANE_WRITE, OWN_JOB | ADDS_NO_ROWS, "server", "", "Commit", .run = run_save},
    {"config", -2, LANE_LOOP, 0, "server", "GET, parameter", "Get 'save' or 'appendonly'",
     .run = run_config},
    {"command", -1, LANE_LOOP, OWN_JOB, "server", "[COUNT|DOCS|GETKEYS|INFO|LIST], [name...]",
     "Describe the commands", .run = run_command},

    {"ping", -1, LANE_LOOP, FAST, "connection", "[message]", "Check the connection",
     .run = run_ping},
    {"echo", 2, LANE_LOOP, FAST, "connection", "message", "Return the message", .run = run_echo},
    {"select", 2, LANE_LOOP, FAST, "connection", "index", "Select database 0, the only one",
     .run = run_select},
    {"client", -2, LANE_LOOP, OWN_JOB, "connection",
     "GETNAME|ID|INFO|LIST|SETINFO|SETNAME, [argument...]", "Name or list connections",
     .run = run_client},
    {"hello", -1, LANE_LOOP, OWN_JOB | NO_AUTH | FAST, "connection",
     "[protover], [AUTH username password], [SETNAME name]", "Choose the protocol",
     .run = run_hello},
    {"auth", -2, LANE_LOOP, OWN_JOB | NO_AUTH | FAST, "connection", "[username], password",
     "Log in", .run = run_auth},
    {"quit", -1, LANE_LOOP, OWN_JOB | NEVER_QUEUED | NO_AUTH | FAST, "connection", "",
     "Close the connection", .run = run_quit},
    {"multi", 1, LANE_LOOP, OWN_JOB | NEVER_QUEUED | FAST, "transactions", "",
     "Start a transaction", .run = run_multi},
    {"exec", 1, LANE_LOOP, OWN_JOB | NEVER_QUEUED, "transactions", "", "Run the transaction",
     .run = run_exec},
    {"discard", 1, LANE_LOOP, OWN_JOB | NEVER_QUEUED | FAST, "transactions", "",
     "Drop the transaction", .run = run_discard},
};

const size_t command_count = COUNT_OF(commands);

const struct command *command_named(struct word name)
{
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (word_is(name, commands[i].name)) return &commands[i];
    return NULL;
}

const struct subcommand *subcommand_of(struct context *context, const struct request *request,
                                       const struct subcommand *all)
{
    struct word verb = request_word(request, 1);
    size_t skipped = strlen(request->command->name) + 1, bytes = 0;
    char offered[128] = "";
    for (; all->name; all++) {
        if (word_is(verb, all->name + skipped))
            return arity_allows(all->arity, request->count) ||
                           context_fail_arity(context, all->name)
                       ? all
                       : NULL;
        offered[bytes++] = ' ';
        for (const char *at = all->name + skipped; *at; at++) offered[bytes++] = (char)toupper(*at);
    }
    context_fail(context, "ERR unknown subcommand '%.*s'. This server has:%s", WORD_SHOWN(verb),
                 offered);
    return NULL;
}
