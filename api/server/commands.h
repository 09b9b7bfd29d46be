/* The commands, and what they run with. */
#ifndef EMBTIER_SERVER_COMMANDS_H
#define EMBTIER_SERVER_COMMANDS_H

#include "server.h"

struct table {
    embtier_table *handle;
    embtier_table_info info;
    size_t name_bytes, row_bytes;
    /* This table's share of the keys that keys_gather read: */
    size_t key_count;
    int64_t *keys;
    char *rows;
    uint8_t *found;
};

/* A thread's means to run requests. What it gives out lasts until the command returns. */
struct work {
    struct server *server;
    bool may_wait;   /* False on the loop. */
    bool would_wait; /* So the jobs must run again, on a worker. */
    char error[1024];
    struct block *blocks;
    size_t table_count;
    struct table tables[EMBTIER_MAX_TABLES];
};

/* Run the requests and write their replies, or give false, with the work's error set and nothing
 * written. Only a command that JOINS gets more than one, and after a failure it gets them again,
 * in halves. */
typedef bool command_run(struct work *work, const struct request *requests, size_t count);

enum command_trait {
    JOINS = 1 << 0,     /* Neighbours with the same function share a call of the engine. */
    ALONE = 1 << 1,     /* It is a job of its own, and never in a transaction. */
    STEERS = 1 << 2,    /* It runs at once, in a transaction too. */
    NO_AUTH = 1 << 3,   /* It needs no password. */
    ISOLATED = 1 << 4,  /* See struct job. */
    PAIRS = 1 << 5,     /* Its arguments are a key, a value, a key, and so on. */
    ONE_KEY = 1 << 6,   /* Its first argument is its only key. */
    PACKED = 1 << 7,    /* Its arguments are a table and keys, and then: */
    POOLED = 1 << 8,    /* offsets; */
    WITH_ROWS = 1 << 9, /* rows or gradients; */
    READS = 1 << 10,    /* the options of a lookup; */
    STEPS = 1 << 11,    /* those of an apply; */
    FINDS = 1 << 12     /* and FOUND. */
};

struct command {
    const char *name;
    command_run *run;
    int arity; /* Words, with the name. Negative for "at least". */
    enum lane lane;
    unsigned traits;
};

/* ---- commands.c ---- */

const struct command *command_named(struct word name);

/* ---- jobs.c ---- */

struct job *job_new(struct session *session, int protocol);
/* What a request would add to a job's weight. */
size_t job_weigh(const struct server *server, const struct request *request, size_t text_bytes);
void job_add(struct job *job, const struct request *request, size_t text_bytes, size_t weight);
size_t job_bytes(const struct job *job);
void job_free(struct job *job);

/* Move as many jobs from the front of a list as may run together. */
void jobs_take(struct jobs *from, struct jobs *batch_out);
/* Write the jobs' replies. Gives false, with none written, if that needs a wait and the work may
 * not. */
bool jobs_run(struct work *work, struct jobs *jobs);

/* ---- work.c ----  Those that can fail set the work's error. */

struct work *work_new(struct server *server, bool may_wait);
void work_clear(struct work *work);

/* These give false. */
bool work_fail(struct work *work, const char *format, ...) CLI_PRINTF(2);
bool work_fail_syntax(struct work *work);
bool work_fail_integer(struct work *work);
bool work_fail_arity(struct work *work, const char *name);

bool work_ok(struct work *work, embtier_status status);
void *work_take(struct work *work, size_t bytes);
/* Whether a reply with that many bytes of rows is within the limit. */
bool work_may_reply(struct work *work, const struct request *request, size_t bytes);
struct table *work_table(struct work *work, struct word name);

/* ---- keys.c ---- */

struct key {
    struct table *table; /* NULL if it names none. */
    size_t place;        /* In the table's keys. */
};

/* Read the "table:id" keys of those requests that are not PACKED, in order, and share them out
 * among the work's tables. Each table gets room for found. */
struct key *keys_gather(struct work *work, const struct request *requests, size_t count);
size_t keys_of(const struct request *request);
/* Give each of the work's tables room for rows. */
bool keys_lend_rows(struct work *work);

/* ---- packed.c ---- */

struct packed {
    struct table *table;
    embtier_feature feature; /* A WITH_ROWS command's rows are its gradients. */
    embtier_call_options options;
    size_t rows_bytes; /* A row for each key, or for each bag. */
};

bool packed_read(struct work *work, const struct request *request, struct packed *packed_out);

/* ---- The commands themselves ---- */

command_run run_lookups, run_exists, run_contains, run_prefetch, run_weight_gradients; /* reads.c */
command_run run_sets, run_del, run_save, run_apply, run_upsert, run_insert, run_remove,
    run_restrict, run_expire, run_remove_small;               /* writes.c */
command_run run_scan, run_packed_scan;                        /* cursors.c */
command_run run_info, run_dbsize, run_tables, run_table_info; /* figures.c */
command_run run_ping, run_echo, run_hello, run_auth, run_quit, run_select, run_client, run_config,
    run_multi, run_exec, run_discard; /* greetings.c */

#endif
