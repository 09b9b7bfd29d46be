/* Kills a writable server with SIGKILL, again and again, while several clients write to it. Each
 * client has keys of its own and a model of them. After a kill, those keys must equal the model
 * after some whole request or transaction, no earlier than the last that was acknowledged. The
 * requests follow from the seed; the timing cannot.
 *
 *   test_server_kills [kills=10] [seed=1] [commit_every=SECONDS]
 *
 * With commit_every the server acknowledges early, so the test must fail. The store is made in the
 * current directory, and kept if the test fails. */
#include <inttypes.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "faults/harness.h"
#include "model/rng.h"
#include "scratch.h"

enum { CLIENTS = 6, TABLES = 2, KEYS = 24, DIM = 64, MAX_PIPELINE = 4, MAX_ACKS_A_LIFE = 60 };

static const char *const TABLE_NAMES[TABLES] = {"a", "b"};

/* Every column of a row has the same whole number, above 0. An absent key has 0. */
struct rows {
    float values[TABLES][KEYS];
};

struct client {
    int64_t first_key;
    struct rng rng;
    int socket;
    pthread_t thread;
    /* The model before the pipeline under way, and after each of its requests or transactions. */
    struct rows states[MAX_PIPELINE + 1];
    size_t sent, acknowledged;
};

static _Atomic uint64_t acknowledged_total;

/* ---- Requests ---- */

static void put_bytes(FILE *out, const void *data, size_t bytes)
{
    fprintf(out, "$%zu\r\n", bytes);
    fwrite(data, 1, bytes, out);
    fputs("\r\n", out);
}

static void put_text(FILE *out, const char *text)
{
    put_bytes(out, text, strlen(text));
}

static void put_command(FILE *out, const char *name, int arguments)
{
    fprintf(out, "*%d\r\n", 1 + arguments);
    put_text(out, name);
}

static void put_key(FILE *out, size_t table, int64_t key)
{
    char text[32];
    snprintf(text, sizeof text, "%s:%" PRId64, TABLE_NAMES[table], key);
    put_text(out, text);
}

static void put_row(FILE *out, float value)
{
    float row[DIM];
    for (size_t i = 0; i < DIM; i++) row[i] = value;
    put_bytes(out, row, sizeof row);
}

static void put_packed(FILE *out, const char *name, int arguments, size_t table, int64_t key)
{
    put_command(out, name, arguments);
    put_text(out, TABLE_NAMES[table]);
    put_bytes(out, &key, sizeof key);
}

/* Adds a write of a random kind to the pipeline and to the model. */
static void put_write(struct client *client, FILE *out, struct rows *rows)
{
    enum { SET, SETNX, MSET, DEL, UPSERT, INSERT, APPLY, REMOVE, KINDS };
    size_t table = rng_below(&client->rng, TABLES), place = rng_below(&client->rng, KEYS);
    int64_t key = client->first_key + (int64_t)place;
    float value = (float)(1 + rng_below(&client->rng, 1000000));
    float *stored = &rows->values[table][place];
    uint64_t kind = rng_below(&client->rng, KINDS);
    switch (kind) {
    case SET:
    case SETNX:
        put_command(out, kind == SET ? "SET" : "SETNX", 2);
        put_key(out, table, key);
        put_row(out, value);
        if (kind == SET || *stored == 0) *stored = value;
        break;
    case MSET:
    case DEL:
        put_command(out, kind == MSET ? "MSET" : "DEL", kind == MSET ? 2 * TABLES : TABLES);
        for (size_t t = 0; t < TABLES; t++) {
            put_key(out, t, key);
            if (kind == MSET) put_row(out, value);
            rows->values[t][place] = kind == MSET ? value : 0;
        }
        break;
    case UPSERT:
    case INSERT:
        put_packed(out, kind == UPSERT ? "EMB.UPSERT" : "EMB.INSERT", 3, table, key);
        put_row(out, value);
        if (kind == UPSERT || *stored == 0) *stored = value;
        break;
    case APPLY:
        put_packed(out, "EMB.APPLY", 3, table, key);
        put_row(out, -1);
        *stored += 1;
        break;
    default:
        put_packed(out, "EMB.REMOVE", 2, table, key);
        *stored = 0;
    }
}

/* Adds a write or a transaction, and returns the number of lines in its replies. */
static size_t put_request(struct client *client, FILE *out, struct rows *rows)
{
    if (!rng_one_in(&client->rng, 3)) {
        put_write(client, out, rows);
        return 1;
    }
    size_t writes = 2 + rng_below(&client->rng, 6);
    put_command(out, "MULTI", 0);
    for (size_t i = 0; i < writes; i++) put_write(client, out, rows);
    put_command(out, "EXEC", 0);
    return 2 + 2 * writes;
}

/* Returns false once the server is gone. */
static bool read_lines(FILE *in, size_t count)
{
    for (char line[512]; count > 0; count--) {
        if (!fgets(line, sizeof line, in)) return false;
        check(line[0] != '-', "the server replied %s", line);
    }
    return true;
}

static void *write_until_killed(void *argument)
{
    struct client *client = argument;
    FILE *in = fdopen(client->socket, "r"), *out = fdopen(dup(client->socket), "w");
    check(in && out, "no stream");
    char pending[32768];
    setvbuf(out, pending, _IOFBF, sizeof pending);
    do {
        size_t lines[MAX_PIPELINE], count = 1 + rng_below(&client->rng, MAX_PIPELINE);
        client->states[0] = client->states[client->acknowledged];
        for (size_t i = 0; i < count; i++) {
            client->states[i + 1] = client->states[i];
            lines[i] = put_request(client, out, &client->states[i + 1]);
        }
        fflush(out);
        client->sent = count;
        client->acknowledged = 0;
        for (size_t i = 0; i < count && read_lines(in, lines[i]); i++) {
            client->acknowledged++;
            acknowledged_total++;
        }
    } while (client->acknowledged == client->sent);
    fclose(in);
    fclose(out);
    return NULL;
}

/* ---- The server ---- */

static pid_t start_server(const char *path, const char *commit_every, uint16_t *port_out)
{
    int ends[2];
    check(pipe(ends) == 0, "no pipe");
    pid_t server = fork();
    check(server >= 0, "no fork");
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(ends[1], STDOUT_FILENO);
        execl(EMBTIER_PROGRAM, "embtier", "serve", path, "--writable", "--port", "0", "--dram",
              "1MiB", commit_every ? "--commit-every" : NULL, commit_every, NULL);
        _exit(127);
    }
    close(ends[1]);
    char line[256] = "";
    const char *port = read(ends[0], line, sizeof line - 1) > 0 ? strstr(line, "port ") : NULL;
    check(port, "the server did not start on %s", path);
    *port_out = (uint16_t)strtoul(port + strlen("port "), NULL, 10);
    close(ends[0]);
    return server;
}

static void write_and_kill(struct client *clients, pid_t server, uint16_t port, struct rng *rng)
{
    struct sockaddr_in address = {AF_INET, htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    /* Waiting for replies, not for a time, spreads the kills alike on fast and slow machines. */
    uint64_t wanted = acknowledged_total + 1 + rng_below(rng, MAX_ACKS_A_LIFE);
    for (struct client *client = clients; client < clients + CLIENTS; client++) {
        client->socket = socket(AF_INET, SOCK_STREAM, 0);
        check(connect(client->socket, (struct sockaddr *)&address, sizeof address) == 0 &&
                  pthread_create(&client->thread, NULL, write_until_killed, client) == 0,
              "cannot start a client");
    }
    int status = 0;
    for (; acknowledged_total < wanted; usleep(100))
        check(waitpid(server, &status, WNOHANG) == 0, "the server ended, with status %d", status);
    usleep((useconds_t)rng_below(rng, 3000));
    kill(server, SIGKILL);
    check(waitpid(server, &status, 0) == server && WIFSIGNALED(status) &&
              WTERMSIG(status) == SIGKILL,
          "the server ended, with status %d", status);
    for (size_t c = 0; c < CLIENTS; c++) pthread_join(clients[c].thread, NULL);
}

/* ---- The store ---- */

static embtier_store *open_store(const char *path, bool readonly)
{
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = path;
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    options.threads = 1;
    options.readonly = readonly;
    embtier_store *store;
    check_ok(embtier_open(&options, &store));
    return store;
}

/* An apply subtracts its gradient, and an absent key starts from 0. */
static void make_store(const char *path)
{
    embtier_optimizer sgd;
    embtier_initializer zero;
    embtier_table_options options;
    embtier_optimizer_init(&sgd, sizeof sgd, EMBTIER_SGD);
    embtier_initializer_init(&zero, sizeof zero, EMBTIER_CONSTANT);
    embtier_table_options_init(&options, sizeof options);
    sgd.lr = 1;
    options.dim = DIM;
    options.optimizer = &sgd;
    options.initializer = &zero;
    embtier_store *store = open_store(path, false);
    embtier_table *table;
    for (size_t t = 0; t < TABLES; t++)
        check_ok(embtier_table_create(store, TABLE_NAMES[t], &options, &table));
    check_ok(embtier_close(store));
}

static bool holds(embtier_store *store, const struct client *client, const struct rows *expected)
{
    int64_t keys[KEYS];
    float rows[KEYS][DIM];
    for (size_t k = 0; k < KEYS; k++) keys[k] = client->first_key + (int64_t)k;
    for (size_t t = 0; t < TABLES; t++) {
        embtier_table *table;
        check_ok(embtier_table_open(store, TABLE_NAMES[t], &table));
        check_ok(embtier_lookup(table, keys, KEYS, rows, NULL));
        for (size_t k = 0; k < KEYS; k++)
            for (size_t i = 0; i < DIM; i++)
                if (rows[k][i] != expected->values[t][k]) return false;
    }
    return true;
}

/* Advances the client's model to the state that the store holds. Returns whether that is past the
 * last acknowledgement, which means that the kill came between a commit and its replies. */
static bool catch_up(struct client *client, embtier_store *store, uint64_t life)
{
    size_t acknowledged = client->acknowledged;
    while (!holds(store, client, &client->states[client->acknowledged]))
        check(client->acknowledged++ < client->sent,
              "kill %" PRIu64 " lost an acknowledged write or tore a transaction, among the keys "
              "from %" PRId64,
              life + 1, client->first_key);
    return client->acknowledged > acknowledged;
}

int main(int argc, char **argv)
{
    (void)argc;
    require_known_arguments(argv, "kills seed commit_every ");
    uint64_t kills = number_argument(argv, "kills", 10), seed = number_argument(argv, "seed", 1);
    const char *commit_every = text_argument(argv, "commit_every", NULL);
    set_replay("kills=%" PRIu64 " seed=%" PRIu64, kills, seed);
    signal(SIGPIPE, SIG_IGN);
    unsetenv("EMBTIER_PASSWORD");
    char path[] = "server-kills-XXXXXX";
    check(mkdtemp(path), "cannot make a directory here");
    make_store(path);

    static struct client clients[CLIENTS];
    struct rng rng = {seed};
    for (size_t c = 0; c < CLIENTS; c++)
        clients[c] = (struct client){.first_key = (int64_t)c * KEYS, .rng = {rng_next(&rng)}};
    uint64_t before_replies = 0;
    for (uint64_t life = 0; life < kills; life++) {
        uint16_t port;
        pid_t server = start_server(path, commit_every, &port);
        write_and_kill(clients, server, port, &rng);
        /* Open read-only, so that the next server performs the recovery. */
        embtier_store *store = open_store(path, true);
        bool ahead = false;
        for (size_t c = 0; c < CLIENTS; c++) ahead |= catch_up(&clients[c], store, life);
        before_replies += ahead;
        embtier_abandon(store);
    }
    check(acknowledged_total > 0, "no write was acknowledged");
    check_ok(embtier_verify(path, NULL));
    printf("%" PRIu64 " kills of a server, %" PRIu64 " of them between a commit and its replies, "
           "lost none of %" PRIu64 " acknowledged writes and transactions\n",
           kills, before_replies, (uint64_t)acknowledged_total);
    tree_remove(path);
    return path_exists(path);
}
