/* The server behind "embtier serve". struct server owns the store handle and all state that the
 * threads share.
 *
 * Threads:
 *   - The loop thread owns the sockets and sessions. It packs each client's pending requests
 *     into a job, and answers lookups itself if all their rows are in memory.
 *   - Read workers run the reads that may block.
 *   - One write worker runs all pending writes, commits once for the group, and only then
 *     releases their replies.
 *   - The maintenance thread follows commits, applies deltas and commits periodically.
 *   - The HTTP thread serves /metrics and /ready.
 *
 * A client's jobs run one after another, so its replies keep their order. Jobs of different clients
 * that are ready together run as one batch.
 *
 * Lock order: write_lock, then change_lock, then task_errors_lock. The worker pool's lock,
 * logins_lock and shard_lock are never held together with these. */
#ifndef EMBTIER_SERVER_SERVER_H
#define EMBTIER_SERVER_SERVER_H

#include "credentials.h"
#include "tools/common/cli.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

/* The Redis version whose replies the server imitates. Clients choose their features by it. */
#define REDIS_VERSION "7.0.0"

struct server_options {
    embtier_store_options store;
    bool writable, follow;
    const char *deltas; /* The folder of --deltas, or NULL. */
    struct credentials *credentials;
    /* By default a write is answered after its commit. With --commit-every it is answered at
     * once. */
    bool defers_commits;
    double commit_every_s;
    uint64_t max_request_bytes, max_queued_bytes, max_clients;
    int listener, unix_listener, metrics_listener; /* Listening sockets, or -1. */
    unsigned port;
};

/* ---- Jobs ---- */

/* The thread on which a command runs. A job takes the highest lane of its commands. */
enum lane {
    LANE_LOOP,   /* The loop thread. The command does not touch the store. */
    LANE_LOOKUP, /* The loop thread, or a read worker if the lookup would block. */
    LANE_READ,   /* A read worker. */
    LANE_WRITE   /* The write worker. */
};

/* Consecutive requests of one client, and their replies. One thread at a time owns a job. */
struct job {
    STAILQ_ENTRY(job) link;
    /* Only the loop thread may use this. It is NULL once the client has gone. */
    struct session *session;
    struct job *next; /* The same client's next job. Only the loop thread may use this. */
    struct buffer text, spans, entries, reply;
    /* Replies that needed no job, to be sent between this job's and the next's. */
    struct buffer trailer;
    size_t count;
    size_t estimated_bytes; /* An estimate of the size of its requests and their rows. */
    enum lane lane;
    int protocol;
    bool transaction;
    bool isolated;   /* No other client may see half of the job's writes. */
    bool many_calls; /* The job makes several engine calls, so a change between them would show. */
    bool no_rerun;  /* The job has side effects, such as moving a cursor, and must not run twice. */
    bool adds_rows; /* The job has a write that needs disk space. */
    bool saves;     /* The job is a SAVE. */
    bool is_chained; /* The job is the next of another job. */
    double start_s;
};
STAILQ_HEAD(jobs, job);

/* Limits on estimated_bytes: for a job of several requests, for a batch of several jobs, and for a
 * group of batches that share one commit. */
enum { JOB_BYTES = 1 << 20, BATCH_BYTES = 2 << 20, GROUP_BYTES = 16 << 20 };

/* ---- The server ---- */

/* The latency histogram's first bound is 50 us, and each later bound doubles. */
enum { LATENCY_STEPS = 16 };
#define FIRST_LATENCY_S 50e-6

struct server_counters {
    _Atomic uint64_t clients, connections, refused_clients, dropped_clients, queued_bytes;
    _Atomic uint64_t failed_logins;
    _Atomic uint64_t requests, errors, batches, bytes_in, bytes_out;
    _Atomic uint64_t deltas, maintenance_errors;
    _Atomic uint64_t latencies[LATENCY_STEPS + 1], latency_ns;
};

/* The background tasks whose failures make the server not ready. */
enum task { TASK_COMMIT, TASK_FOLLOW, TASK_DELTAS, TASK_COUNT };
enum { TASK_ERROR_BYTES = 768 };

struct server {
    struct server_options options;
    embtier_store *store;
    double start_s;
    _Atomic bool stopping;
    _Atomic size_t widest_row_bytes;
    struct server_counters counters;

    /* Held over a batch of writes and over a commit, so that a commit contains only whole jobs. No
     * lookup takes it. It guards unsaved and commit_failed. */
    pthread_mutex_t write_lock;
    bool unsaved;       /* The store has changed since its last commit. */
    bool commit_failed; /* The last attempt to commit those changes failed. */
    /* Held while the write worker changes rows. Readers take it to exclude those changes. */
    pthread_mutex_t change_lock;
    /* Sequence counters for all writes and for isolated ones. Each is incremented before and after
     * a batch, under change_lock, so it is odd during the batch. */
    _Atomic uint64_t writes, isolated_writes;

    /* Guards task_errors, which holds why each task is failing, or "". */
    pthread_mutex_t task_errors_lock;
    char task_errors[TASK_COUNT][TASK_ERROR_BYTES];

    /* Guards the two fields after it, which bound the log's lines about failed logins. */
    pthread_mutex_t logins_lock;
    double logins_period_start_s;
    unsigned logins_in_period;

    TAILQ_HEAD(, session) sessions; /* Oldest first. Only the loop thread may use this. */
    struct cursors *cursors;
    struct deltas *deltas;
    /* The maintenance thread is moving to another commit. It is set under change_lock, but the move
     * itself runs without that lock, so that no read waits for all of it. */
    atomic_bool moving;
    atomic_bool reload_wanted; /* SIGHUP has arrived, and the maintenance thread has yet to act. */
    void *meta; /* The trainer's commit metadata, which each commit carries forward. */
    size_t meta_bytes;

    int64_t run_id; /* Random and positive. By it, a client can tell that the server restarted. */
    struct tickets *tickets; /* Only the write worker uses them. NULL until the first is issued. */
    /* Guards checked_place: the last index and count of shards that the keys were found to fit. */
    pthread_mutex_t shard_lock;
    int64_t checked_place[2];
    atomic_bool is_whole; /* A client has written to this server as its only one. */
};

/* ---- loop.c ---- */

/* Serves until SIGTERM or SIGINT, and returns the exit status. The calling thread becomes
 * the loop thread. on_ready is called once the store is open. */
int server_run(const struct server_options *options, void (*on_ready)(const struct server *));

/* ---- server.c ----  Unless noted, any thread may call these, and they need no lock. */

/* Initializes a server whose options and store are set, before other threads start. Returns false
 * if memory runs out. */
bool server_init(struct server *server);
void server_destroy(struct server *server);
/* Reads the last commit's metadata, for later commits to carry. Returns false if memory runs out.
 * Needs write_lock once other threads run. */
bool server_read_meta(struct server *server);
/* Recomputes widest_row_bytes. Call it whenever the tables may have changed. */
void server_measure_rows(struct server *server);
/* Returns the size of a row as a lookup returns it. */
size_t server_row_bytes(const embtier_table_info *info);
/* Commits with the existing metadata, or does nothing if there are no changes. Needs write_lock. */
embtier_status server_commit(struct server *server);
/* Records why a task is failing, or "" if it works. Returns whether that differs from the last
 * record. It takes task_errors_lock. */
bool server_set_task_error(struct server *server, enum task task, const char *failure);
/* Records the outcome of one attempt at a task. A failure is counted, and logged as "cannot <what>"
 * unless it repeats the last one. */
void server_record_task(struct server *server, enum task task, embtier_status status,
                        const char *what);
bool server_task_is_failing(struct server *server, enum task task);
/* Returns whether the server should receive traffic. If not, cause_out says why. It does no I/O. */
bool server_is_ready(struct server *server, char cause_out[TASK_ERROR_BYTES]);
/* Counts a failed login, and logs it unless too many came lately. The cause must hold nothing that
 * the client sent, because that may be a password. */
void server_record_failed_login(struct server *server, const char *peer, const char *cause);

/* ---- commands/cursors.c ----  The cursors have their own lock. */

struct cursors *cursors_new(void);
void cursors_expire(struct cursors *cursors);
void cursors_free(struct cursors *cursors);

/* ---- commands/once.c ---- */

void tickets_free(struct tickets *tickets);

/* ---- commands/metrics.c ----  Any thread may call these. */

void metrics_record_latency(struct server *server, double seconds, size_t requests);
/* Appends all metrics in Prometheus's text format. Returns false on failure. */
bool metrics_print(struct server *server, struct buffer *text);

#endif
