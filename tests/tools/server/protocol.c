/* A libFuzzer target: a client's bytes, through the parser and the commands, on a store in memory.
 * The replies must be well formed, and the same however the bytes are cut up on the way. */
#include "tools/server/session.h"

#include <stdlib.h>
#include <string.h>

static void require(bool holds, const char *what)
{
    if (holds) return;
    fprintf(stderr, "%s\n", what);
    abort();
}

static embtier_store *make_store(void)
{
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    options.threads = 1;
    embtier_store *store = NULL;
    require(embtier_open(&options, &store) == EMBTIER_OK, "no store");
    const char *const names[] = {"t", "h", "a:b", "a"};
    const embtier_row_type types[] = {EMBTIER_FLOAT32, EMBTIER_FLOAT16, EMBTIER_INT64,
                                      EMBTIER_FLOAT64};
    for (size_t t = 0; t < COUNT_OF(names); t++) {
        embtier_table *table;
        embtier_table_options table_options;
        embtier_table_options_init(&table_options, sizeof table_options);
        table_options.dim = t == 0 ? 2 : 1;
        table_options.row_type = types[t];
        table_options.key_type = t == 3 ? EMBTIER_KEY_TEXT : EMBTIER_KEY_INT64;
        require(embtier_table_create(store, names[t], &table_options, &table) == EMBTIER_OK &&
                    embtier_upsert(table, (int64_t[]){1, 2}, 2, (float[4]){0}, NULL) == EMBTIER_OK,
                "no table");
    }
    return store;
}

static struct buffer converse(const char *data, size_t bytes, size_t piece_bytes, unsigned mode)
{
    static struct context loop, worker = {.may_wait = true};
    static struct server server;
    struct credentials credentials = {
        .has_password = mode & 2, .lock = PTHREAD_MUTEX_INITIALIZER, .password = "secret"};
    server = (struct server){.options = {.writable = !(mode & 1),
                                         .credentials = &credentials,
                                         .max_request_bytes = JOB_BYTES},
                             .store = make_store()};
    require(server_init(&server), "no server");
    server.run_id = 1; /* Replies show it, and they must repeat. */
    loop.server = worker.server = &server;
    struct session session;
    session_init(&session, &server, -1);
    for (size_t done = 0; done < bytes; done += piece_bytes) {
        buffer_add(&session.input, data + done,
                   bytes - done < piece_bytes ? bytes - done : piece_bytes);
        for (struct job *job, *next = NULL; (job = next ? next : session_next(&session, &loop));) {
            next = job->next;
            struct jobs one = STAILQ_HEAD_INITIALIZER(one);
            STAILQ_INSERT_TAIL(&one, job, link);
            if (job->lane != LANE_LOOKUP || !jobs_run(&loop, &one)) jobs_run(&worker, &one);
            if (job->lane == LANE_WRITE) jobs_commit(&worker, &one);
            if (!job->transaction && job->count == 1 && !job->reply.failed)
                require(resp_reply_bytes(buffer_front(&job->reply)) == buffer_size(&job->reply),
                        "a reply is measured wrongly");
            session_finish(&session, &server, job);
        }
    }
    struct buffer replies = {0};
    buffer_move(&replies, &session.output);
    session_destroy(&session, &server);
    server_destroy(&server);
    embtier_abandon(server.store);
    return replies;
}

static void check_form(const char *at, size_t bytes)
{
    long owed = 0; /* The items that open arrays and maps still lack. */
    while (bytes > 0) {
        const char *end = memchr(at, '\n', bytes);
        require(end && end - at >= 2 && memchr(at, '\r', bytes) == end - 1, "a broken line");
        require(*at && strchr("+-:_$=*~%", *at), "an unknown type");
        long number = strtol(at + 1, NULL, 10);
        size_t length = (size_t)(end + 1 - at);
        owed -= owed > 0;
        if (*at == '*' || *at == '~' || *at == '%') owed += number * (*at == '%' ? 2 : 1);
        if ((*at == '$' || *at == '=') && number >= 0) {
            length += (size_t)number + 2;
            require(length <= bytes && memcmp(at + length - 2, "\r\n", 2) == 0, "a broken string");
        }
        at += length;
        bytes -= length;
    }
    require(owed == 0, "an array is cut short");
}

static bool mentions(const char *data, size_t bytes, const char *name)
{
    for (size_t i = 0; i + strlen(name) <= bytes; i++)
        if (word_is((struct word){data + i, strlen(name)}, name)) return true;
    return false;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes)
{
    if (bytes-- == 0) return 0;
    const char *data = (const char *)input + 1;
    struct buffer whole = converse(data, bytes, bytes, input[0]);
    struct buffer cut = converse(data, bytes, 1 + input[0] / 4 % 16, input[0]);
    check_form(buffer_front(&whole), buffer_size(&whole));
    check_form(buffer_front(&cut), buffer_size(&cut));
    /* The replies of INFO, CLIENT LIST and SCAN vary: they include the time, or list keys in no set
     * order. */
    if (buffer_size(&whole) && !mentions(data, bytes, "info") && !mentions(data, bytes, "list") &&
        !mentions(data, bytes, "scan"))
        require(buffer_size(&whole) == buffer_size(&cut) &&
                    memcmp(buffer_front(&whole), buffer_front(&cut), buffer_size(&cut)) == 0,
                "the replies depend on how the bytes arrive");
    buffer_free(&whole);
    buffer_free(&cut);
    return 0;
}
