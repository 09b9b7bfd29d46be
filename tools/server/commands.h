/* The command table, the jobs that carry requests, and the context in which commands run.
 *
 * A command runs on the thread that its lane selects (see enum lane), and uses only that thread's
 * context. A LANE_WRITE command runs with write_lock and change_lock held. Other commands must not
 * rely on any lock. */
#ifndef EMBTIER_SERVER_COMMANDS_H
#define EMBTIER_SERVER_COMMANDS_H

#include "server.h"

struct table {
    embtier_table *handle;
    embtier_table_info info;
    size_t name_bytes, row_bytes;
    bool has_longest_name; /* No other table's name begins with this name and a colon. */
    /* The remaining fields hold this table's share of the keys that keys_gather parsed. */
    size_t key_count;
    int64_t *keys;
    char *rows;
    uint8_t *found;
    /* For a write to a text table, the keys' ids. */
    char *texts;
    int64_t *text_offsets;
};

/* The store's tables, as keys_list_tables last found them. */
struct table_list {
    size_t count, colon_name_count;
    embtier_table *handles[EMBTIER_MAX_TABLES];
    struct word colon_names[EMBTIER_MAX_TABLES]; /* The names that hold a colon. */
};

/* One thread's state for running commands. The memory and tables that it hands out last until the
 * command returns. */
struct context {
    struct server *server;
    bool may_wait;   /* False on the loop thread, which must not block. */
    bool would_wait; /* A lookup needed to block, so the jobs must run again on a worker. */
    char error[1024];
    char refusal[1024]; /* While commits fail, the error for writes that need disk space. */
    struct block *blocks;
    struct table_list list; /* This outlasts the command. */
    size_t table_count;
    struct table tables[EMBTIER_MAX_TABLES];
};

/* Runs a request and writes its reply. On failure it writes nothing, sets the context's error and
 * returns false. */
typedef bool command_run(struct context *context, const struct request *request);
/* Runs consecutive requests that share this function, in one call of the engine. It fails as
 * command_run does, and is then called again on each half of the requests. */
typedef bool command_run_many(struct context *context, const struct request *requests,
                              size_t count);

enum command_trait {
    OWN_JOB = 1 << 0,      /* The command is a job of its own, and is refused in a transaction. */
    NEVER_QUEUED = 1 << 1, /* The command runs at once, even after MULTI. */
    NO_AUTH = 1 << 2,      /* The command needs no password. */
    ISOLATED = 1 << 3,     /* No client may see half of the command's writes. */
    PAIRS = 1 << 4,        /* The arguments alternate between keys and values. */
    ONE_KEY = 1 << 5,      /* The first argument is the only key. */
    /* The arguments start with a table and an array of keys. The next five traits add to them. */
    PACKED = 1 << 6,
    POOLED = 1 << 7,         /* An array of offsets follows. */
    WITH_ROWS = 1 << 8,      /* An array of rows or gradients follows. */
    LOOKUP_OPTIONS = 1 << 9, /* The options of a lookup may follow. */
    APPLY_OPTIONS = 1 << 10, /* The options of an apply may follow. */
    FOUND_OPTION = 1 << 11,  /* The FOUND option may follow. */
    /* The command is a write that adds no row, so it may run while commits fail. */
    ADDS_NO_ROWS = 1 << 12,
    ALL_KEYS = 1 << 13,     /* Every argument is a key. */
    TEXT_OPTIONS = 1 << 14, /* The texts of a PACKED command's keys may follow. */
    FAST = 1 << 15          /* COMMAND flags it as fast, because Redis does. */
};

struct command {
    const char *name;
    int arity; /* The number of words, including the name. -N means at least N. */
    enum lane lane;
    unsigned traits;
    /* These three are for COMMAND DOCS. Commas separate the arguments in usage, where brackets mark
     * an optional one and "..." one that may repeat. */
    const char *group, *usage, *summary;
    command_run *run; /* Exactly one of run and run_many is set. */
    command_run_many *run_many;
};

/* ---- commands/list.c ---- */

extern const struct command commands[];
extern const size_t command_count;

const struct command *command_named(struct word name);

static inline bool arity_allows(int arity, size_t word_count)
{
    return arity > 0 ? word_count == (size_t)arity : word_count >= (size_t)-arity;
}

struct subcommand {
    const char *name; /* With its command's, as in "client|list". */
    int arity;
    command_run *run;
};

/* Returns the entry that the request's first argument names, or NULL with the context's error set.
 * The list ends with a zeroed entry. */
const struct subcommand *subcommand_of(struct context *context, const struct request *request,
                                       const struct subcommand *all);

/* ---- jobs.c ----  The loop thread builds and frees jobs. */

struct job *job_new(struct session *session, int protocol);
/* Returns what a request would add to a job's estimated_bytes. */
size_t request_estimate_bytes(const struct server *server, const struct request *request,
                              size_t text_bytes);
void job_add(struct job *job, const struct request *request, size_t text_bytes, size_t estimate);
/* Returns the memory that a job and those chained after it hold. It excludes their replies, which a
 * worker may be writing. */
size_t job_bytes(const struct job *job);
void job_free(struct job *job);

/* Moves as many jobs from the front of a list as may run in one batch. The caller needs the list's
 * lock, if it has one. */
void jobs_take(struct jobs *from, struct jobs *batch_out);
/* Runs a batch and writes its replies. Returns false if the context may not wait and the batch
 * would have to; the batch must then run again on a worker. It takes write_lock and change_lock as
 * needed, so the caller must hold neither. */
bool jobs_run(struct context *context, struct jobs *jobs);
/* Commits after a group of write jobs has run, if their replies promise durability. If the commit
 * fails, each acknowledgement becomes an error. Only the write worker calls this, with no lock
 * held; it takes write_lock. */
void jobs_commit(struct context *context, struct jobs *jobs);

/* ---- commands/context.c ----  A function that fails sets the context's error. */

struct context *context_new(struct server *server, bool may_wait);
void context_clear(struct context *context);

/* The context_fail functions return false. context_ok returns whether status is EMBTIER_OK. */
bool context_fail(struct context *context, const char *format, ...) CLI_PRINTF(2);
bool context_fail_syntax(struct context *context);
bool context_fail_integer(struct context *context);
bool context_fail_arity(struct context *context, const char *name);

bool context_ok(struct context *context, embtier_status status);
/* Works as context_ok does, and puts consequence before the engine's message. */
bool context_ok_or(struct context *context, embtier_status status, const char *consequence);
/* Finds the word's index in names, which is a list separated by spaces. */
bool context_choice(struct context *context, struct word word, const char *names,
                    unsigned *index_out);
/* Returns memory aligned to a cache line, which context_clear frees, or NULL. */
void *context_alloc(struct context *context, size_t bytes);
/* Returns whether a reply with that many bytes of rows is within --max-request. */
bool context_may_reply(struct context *context, const struct request *request, size_t bytes);
/* Returns whether a request may ask about that many commands or clients. */
enum { MAX_LISTED_NAMES = 1024 };
bool context_may_list(struct context *context, size_t count);
struct table *context_table(struct context *context, struct word name);

/* ---- commands/keys.c ---- */

struct key {
    struct table *table; /* NULL if the key names no existing table. */
    size_t position;     /* The key's index in the table's keys. */
};

static inline bool is_key_separator(char byte)
{
    return byte == ':' || byte == '\t';
}

static inline struct word key_id(const struct table *table, struct word key)
{
    return (struct word){key.text + table->name_bytes + 1, key.bytes - table->name_bytes - 1};
}

/* Updates the context's list of tables, by which keys are split. Returns whether it changed. */
bool keys_list_tables(struct context *context);
/* Returns the length of the table's name in a key, or the key's length if it names none. */
size_t key_name_bytes(const struct context *context, struct word key);

/* Parses the "table:id" keys of all requests that are not PACKED, and groups them by table in the
 * context. Allocates each table's found array. Returns the keys in request order, or NULL. */
struct key *keys_gather(struct context *context, const struct request *requests, size_t count);
/* In an int64 table, digits mean their number, unless only their hash has a row, as after training
 * in Keras. Call this once the tables' found arrays are filled, and fill them again if it changed a
 * key. So keys that are found cost nothing more. */
bool keys_try_hashes(struct context *context, const struct request *requests, size_t count,
                     const struct key *keys, bool *changed_out);
/* Does keys_gather, and then keys_try_hashes. */
struct key *keys_gather_to_write(struct context *context, const struct request *requests,
                                 size_t count);
size_t keys_of(const struct request *request);
/* Allocates the rows of each of the context's tables. */
bool keys_alloc_rows(struct context *context);

/* ---- commands/packed.c ---- */

struct packed {
    struct table *table;
    embtier_feature feature; /* A WITH_ROWS command's rows are in its gradients field. */
    embtier_call_options options;
    struct word texts;
    size_t rows_bytes; /* The size of one row per key, or per bag if pooled. */
};

bool packed_read(struct context *context, const struct request *request, struct packed *packed_out);

/* ---- The commands themselves ---- */

/* The reply functions return true, so that a command can return their result. */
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

/* Also frees the text. */
static inline bool reply_verbatim(const struct request *request, struct buffer *text)
{
    struct job *job = request->job;
    resp_verbatim(&job->reply, job->protocol, buffer_front(text), buffer_size(text));
    job->reply.failed |= text->failed;
    buffer_free(text);
    return true;
}

command_run_many run_lookups, run_exists, run_types, run_strlens, run_ttls; /* commands/reads.c */
command_run run_memory, run_contains, run_prefetch, run_weight_gradients;   /* commands/reads.c */
command_run_many run_sets;                                                  /* commands/writes.c */
command_run run_set_if, run_del, run_save, run_apply, run_upsert, run_insert, run_remove,
    run_restrict, run_expire, run_remove_small; /* commands/writes.c */
command_run run_apply_many;                     /* commands/writes.c */
command_run run_create, run_drop, run_tag, run_keep, run_untag, run_rollback,
    run_versions;                                             /* commands/catalog.c */
command_run run_shard, run_join;                              /* commands/shard.c */
command_run run_once;                                         /* commands/once.c */
command_run run_scan, run_packed_scan, run_texts;             /* commands/cursors.c */
command_run run_info, run_dbsize, run_tables, run_table_info; /* commands/metrics.c */
command_run run_ping, run_echo, run_hello, run_auth, run_quit, run_select, run_config, run_multi,
    run_exec, run_discard; /* commands/connection.c */
command_run run_client;    /* commands/client.c */
command_run run_command;   /* commands/describe.c */

/* Returns a new ticket for EMB.ONCE, or 0 with the context's error set. It needs write_lock. */
int64_t ticket_issue(struct context *context);

bool client_set_name(struct context *context, struct session *session, struct word name);

#endif
