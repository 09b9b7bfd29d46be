/* The server of "embtier serve", as its files share it.
 *
 * One thread, the loop, owns the sockets. It packs each client's waiting requests into a job. A
 * client's jobs run one after another, so its replies keep their order. Jobs that are ready
 * together run together: on the loop if their rows are all in memory, and otherwise on a worker.
 * One worker does all the writing: it runs the writes that wait, commits once for all of them, and
 * only then hands back their replies. A last thread follows commits, or makes the timed ones. */
#ifndef EMBTIER_SERVER_SERVER_H
#define EMBTIER_SERVER_SERVER_H

#include "resp.h"
#include "tools/common/cli.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

/* The Redis whose replies these are. Clients choose their features by it. */
#define REDIS_VERSION "7.0.0"

enum { MAX_PASSWORD_BYTES = 512 };

struct server_options {
    embtier_store_options store;
    bool writable, follow;
    const char *deltas;   /* A folder, or NULL. */
    const char *password; /* NULL for none. */
    /* By default a write is answered after its commit. --commit-every answers it at once. */
    bool defers_commits;
    double commit_every_s;
    uint64_t max_request_bytes, max_queued_bytes, max_clients;
    int listener, metrics_listener; /* Listening sockets. The second may be -1. */
    unsigned port;
};

/* ---- Jobs ---- */

/* Where a command may run. A job goes to the last lane that any of its commands needs. */
enum lane {
    LANE_LOOP,   /* It does not touch the store. */
    LANE_LOOKUP, /* On the loop, unless it would have to wait. */
    LANE_READ,
    LANE_WRITE
};

struct job {
    STAILQ_ENTRY(job) link;
    struct session *session; /* Only the loop may follow it. */
    struct job *next;        /* The same client's following job. Only the loop may follow it. */
    struct buffer text, spans, entries, reply;
    struct buffer trailer; /* The replies between this job's and the next's, which needed no job. */
    size_t count;
    size_t estimated_bytes; /* The most that its requests and their rows may come to. */
    enum lane lane;
    int protocol;
    bool transaction;
    bool isolated;   /* No other client may see half of its writes. */
    bool many_calls; /* A change between two of its engine calls would show. */
    bool no_rerun;   /* It may not run again. */
    bool adds_rows;  /* It has a write that needs disk space. */
    bool saves;      /* It is a SAVE. */
    bool is_chained; /* It is the next of another job. */
    double start_s;
};
STAILQ_HEAD(jobs, job);

/* The most weight in a job of several requests, and in a batch of several jobs; and the weight at
 * which the writing worker stops adding batches to a commit. */
enum { JOB_BYTES = 1 << 20, BATCH_BYTES = 2 << 20, GROUP_BYTES = 16 << 20 };

/* ---- The server ---- */

/* Bounds of the latency histogram: 50 us, doubling. */
enum { LATENCY_STEPS = 16 };
#define FIRST_LATENCY_S 50e-6

struct server_counters {
    _Atomic uint64_t clients, connections, refused_clients, dropped_clients, queued_bytes;
    _Atomic uint64_t requests, errors, batches, bytes_in, bytes_out;
    _Atomic uint64_t deltas, maintenance_errors, delta_writer_failures;
    _Atomic uint64_t latencies[LATENCY_STEPS + 1], latency_ns;
};

/* The kinds of work that the server does beside answering. */
enum task { TASK_COMMIT, TASK_FOLLOW, TASK_DELTAS, TASK_COUNT };
enum { TASK_ERROR_BYTES = 768 };

struct server {
    struct server_options options;
    embtier_store *store;
    double start_s;
    _Atomic bool stopping;
    _Atomic size_t widest_row_bytes;
    struct server_counters counters;

    /* Held over a batch of writes and over a commit, which therefore holds whole jobs. No lookup
     * takes it. It is taken before changing, and it guards the two flags. */
    pthread_mutex_t write_lock;
    bool unsaved;       /* The store has changed since its last commit. */
    bool commit_failed; /* The last try to commit those changes failed. */
    /* Held while rows change: by the writing worker, and in a move to another commit. */
    pthread_mutex_t change_lock;
    /* Each rises before and after a batch of such jobs, so it is odd during one. */
    _Atomic uint64_t writes, isolated_writes;

    /* Why each chore is failing, or an empty string. */
    pthread_mutex_t task_errors_lock;
    char task_errors[TASK_COUNT][TASK_ERROR_BYTES];

    struct cursors *cursors;
    struct deltas *deltas;
    void *meta; /* The trainer's, for each commit to carry on. */
    size_t meta_bytes;
};

/* ---- loop.c ---- */

/* Serve until SIGTERM, SIGINT or SIGHUP, and give the exit status. on_ready is called once the
 * store is open. */
int server_run(const struct server_options *options, void (*on_ready)(const struct server *));

/* ---- server.c ---- */

/* Set up all but the options and the store, which must be there. False if memory is short. */
bool server_init(struct server *server);
void server_destroy(struct server *server);
/* After the tables may have changed. */
void server_measure_rows(struct server *server);
/* The bytes of a row, as a lookup gives it. */
size_t server_row_bytes(const embtier_table_info *info);
/* Needs writing. It keeps the last meta, and does nothing if all is saved. */
embtier_status server_commit(struct server *server);
/* Record why a chore is failing, or with an empty string that it works. Gives whether that is
 * news. */
bool server_set_task_error(struct server *server, enum task task, const char *failure);
/* Record how a try at a chore went. A failure is counted, and logged as "cannot <what>" unless it
 * repeats the last. */
void server_record_task(struct server *server, enum task task, embtier_status status,
                        const char *what);
bool server_task_is_failing(struct server *server, enum task task);
/* Whether it should be sent requests. If not, cause_out says why. It does no I/O. */
bool server_is_ready(struct server *server, char cause_out[TASK_ERROR_BYTES]);
bool server_password_is(const struct server *server, struct word given);

/* ---- commands/cursors.c ---- */

struct cursors *cursors_new(void);
void cursors_expire(struct cursors *cursors);
void cursors_free(struct cursors *cursors);

/* ---- commands/figures.c ---- */

void metrics_record_latency(struct server *server, double seconds, size_t requests);
/* In Prometheus's text format. */
bool metrics_print(struct server *server, struct buffer *text);

#endif
