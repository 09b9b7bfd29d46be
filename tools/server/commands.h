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
struct context {
    struct server *server;
    bool may_wait;   /* False on the loop. */
    bool would_wait; /* So the jobs must run again, on a worker. */
    char error[1024];
    char refusal[1024]; /* While commits fail, the reply to the writes that need disk space. */
    struct block *blocks;
    size_t table_count;
    struct table tables[EMBTIER_MAX_TABLES];
};

/* Run the request and write its reply; or write nothing, set the work's error and give false. */
typedef bool command_run(struct context *context, const struct request *request);
/* The same for neighbours that have this function, and so share a call of the engine. After a
 * failure it gets them again, in halves. */
typedef bool command_run_many(struct context *context, const struct request *requests,
                              size_t count);

enum command_trait {
    OWN_JOB = 1 << 0,        /* It is a job of its own, and never in a transaction. */
    NEVER_QUEUED = 1 << 1,   /* It runs at once, in a transaction too. */
    NO_AUTH = 1 << 2,        /* It needs no password. */
    ISOLATED = 1 << 3,       /* See struct job. */
    PAIRS = 1 << 4,          /* Its arguments are a key, a value, a key, and so on. */
    ONE_KEY = 1 << 5,        /* Its first argument is its only key. */
    PACKED = 1 << 6,         /* Its arguments are a table and keys, and then: */
    POOLED = 1 << 7,         /* offsets; */
    WITH_ROWS = 1 << 8,      /* rows or gradients; */
    LOOKUP_OPTIONS = 1 << 9, /* the options of a lookup; */
    APPLY_OPTIONS = 1 << 10, /* those of an apply; */
    FOUND_OPTION = 1 << 11,  /* and FOUND. */
    ADDS_NO_ROWS = 1 << 12   /* It is a write that adds no row, so it runs while commits fail. */
};

struct command {
    const char *name;
    int arity; /* Words, with the name. Negative for "at least". */
    enum lane lane;
    unsigned traits;
    command_run *run; /* One of these two is set. */
    command_run_many *run_many;
};

/* ---- commands/list.c ---- */

const struct command *command_named(struct word name);

/* ---- jobs.c ---- */

struct job *job_new(struct session *session, int protocol);
/* What a request would add to a job's weight. */
size_t request_estimate_bytes(const struct server *server, const struct request *request,
                              size_t text_bytes);
void job_add(struct job *job, const struct request *request, size_t text_bytes, size_t estimate);
/* The memory that a job and those after it hold, apart from what a worker writes. */
size_t job_bytes(const struct job *job);
void job_free(struct job *job);

/* Move as many jobs from the front of a list as may run together. */
void jobs_take(struct jobs *from, struct jobs *batch_out);
/* Write the jobs' replies. Gives false, with none written, if that needs a wait and the work may
 * not. */
bool jobs_run(struct context *context, struct jobs *jobs);
/* After jobs that write have run, and before their replies go out: commit, if the replies would
 * promise that. If the commit fails, an error takes the place of each such reply. */
void jobs_commit(struct context *context, struct jobs *jobs);

/* ---- commands/work.c ----  Those that can fail set the work's error. */

struct context *context_new(struct server *server, bool may_wait);
void context_clear(struct context *context);

/* These give false. */
bool context_fail(struct context *context, const char *format, ...) CLI_PRINTF(2);
bool context_fail_syntax(struct context *context);
bool context_fail_integer(struct context *context);
bool context_fail_arity(struct context *context, const char *name);

bool context_ok(struct context *context, embtier_status status);
/* The same, with the consequence said before the engine's message. */
bool context_ok_or(struct context *context, embtier_status status, const char *consequence);
/* Give the word's place among names, which are separated by spaces. */
bool context_choice(struct context *context, struct word word, const char *names,
                    unsigned *index_out);
void *context_alloc(struct context *context, size_t bytes);
/* Whether a reply with that many bytes of rows is within the limit. */
bool context_may_reply(struct context *context, const struct request *request, size_t bytes);
struct table *context_table(struct context *context, struct word name);

/* ---- commands/keys.c ---- */

struct key {
    struct table *table; /* NULL if it names none. */
    size_t position;     /* In the table's keys. */
};

/* Read the "table:id" keys of those requests that are not PACKED, in order, and share them out
 * among the work's tables. Each table gets room for found. */
struct key *keys_gather(struct context *context, const struct request *requests, size_t count);
size_t keys_of(const struct request *request);
/* Give each of the work's tables room for rows. */
bool keys_alloc_rows(struct context *context);

/* ---- commands/packed.c ---- */

struct packed {
    struct table *table;
    embtier_feature feature; /* A WITH_ROWS command's rows are its gradients. */
    embtier_call_options options;
    size_t rows_bytes; /* A row for each key, or for each bag. */
};

bool packed_read(struct context *context, const struct request *request, struct packed *packed_out);

/* ---- The commands themselves ---- */

/* These two give true. */
static inline bool reply_ok(const struct request *request)
{
    resp_status(&request->job->reply, "OK");
    return true;
}

static inline bool reply_count(const struct request *request, uint64_t count)
{
    resp_number(&request->job->reply, ':', (int64_t)count);
    return true;
}

command_run_many run_lookups, run_exists;                     /* commands/reads.c */
command_run run_contains, run_prefetch, run_weight_gradients; /* commands/reads.c */
command_run_many run_sets;                                    /* commands/writes.c */
command_run run_set_if, run_del, run_save, run_apply, run_upsert, run_insert, run_remove,
    run_restrict, run_expire, run_remove_small;               /* commands/writes.c */
command_run run_scan, run_packed_scan;                        /* commands/cursors.c */
command_run run_info, run_dbsize, run_tables, run_table_info; /* commands/figures.c */
command_run run_ping, run_echo, run_hello, run_auth, run_quit, run_select, run_client, run_config,
    run_multi, run_exec, run_discard; /* commands/greetings.c */

#endif
