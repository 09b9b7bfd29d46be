/* embtier serve: its flags, and its ports. */
#include "commands.h"
#include "tools/server/server.h"
#include "tools/server/unix_socket.h"

#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static struct {
    const char *address, *unix_path, *unix_mode;
    uint64_t port, metrics_port;
    bool has_port, has_address, has_metrics, has_max_clients;
} given = {.address = "127.0.0.1", .port = 6379};

static void check_listening(const struct credentials *credentials)
{
    if (!credentials->cert_file != !credentials->key_file ||
        (credentials->ca_file && !credentials->cert_file))
        cli_usage_error("TLS needs both --tls-cert-file and --tls-key-file");
    if (given.unix_mode && !given.unix_path) cli_usage_error("--unixsocketperm needs --unixsocket");
    const char *mode = given.unix_mode = given.unix_mode ? given.unix_mode : "600";
    if (!*mode || mode[strspn(mode, "01234567")] || strtoul(mode, NULL, 8) > 0777)
        cli_usage_error("--unixsocketperm is '%s', but must be octal, such as 660", mode);
    /* A port that nobody asked for would let in the users whom the socket's mode keeps out. */
    given.has_port |= !given.unix_path || given.has_address || credentials->cert_file;
}

static const char *parse(struct server_options *options, int argc, char **argv)
{
    embtier_store_options *store = &options->store;
    struct credentials *credentials = options->credentials;
    uint64_t threads = 1;
    int policy = 0, pmem_kind = 0;
    const struct cli_flag flags[] = {
        {"port", "P", "for Redis clients; 0 takes a free one (6379)", .count = &given.port,
         .max = 65535, .given = &given.has_port},
        {"bind", "ADDRESS",
         "to listen on; any but loopback needs a password\nor client certificates (127.0.0.1)",
         .text = &given.address, .given = &given.has_address},
        {"unixsocket", "PATH", "listen there, and on a port only if one is asked for",
         .text = &given.unix_path},
        {"unixsocketperm", "MODE", "of that socket, in octal (600)", .text = &given.unix_mode},
        {"password-file", "FILE", "holds the password; or set EMBTIER_PASSWORD",
         .text = &credentials->password_file},
        {"tls-cert-file", "FILE", "speak only TLS on the ports, with this certificate chain",
         .text = &credentials->cert_file},
        {"tls-key-file", "FILE", "holds its private key", .text = &credentials->key_file},
        {"tls-ca-cert-file", "FILE", "require a client certificate that one of these signed",
         .text = &credentials->ca_file},
        {"metrics-port", "P", "serve /metrics and /ready over HTTP there",
         .count = &given.metrics_port, .max = 65535, .given = &given.has_metrics},
        {"writable", NULL, "take writes, as the store's one writer", .on = &options->writable},
        {"create", NULL, "with --writable, make an empty store if there is none",
         .on = &store->create},
        {"commit-every", "SECONDS",
         "answer writes before their commit, and commit this often;\n0 leaves it to SAVE and "
         "SIGTERM (commit, then answer)",
         .real = &options->commit_every_s, .given = &options->defers_commits},
        {"follow", NULL, "move to each new commit of the store's writer", .on = &options->follow},
        {"deltas", "DIR", "follow by applying the deltas that appear there",
         .text = &options->deltas},
        {"moved", NULL, "accept copies of the attached files, at the same paths",
         .on = &store->moved},
        {"dram", "SIZE", "for cached rows (1GiB, or half the container's memory)",
         .bytes = &store->dram_bytes},
        {"policy", "P", "{list} (lfu)", .choices = embtier_names(EMBTIER_LIST_POLICIES),
         .choice = &policy},
        {"hot-set", "FILE", "list the cached keys there at the end, and reload them at the start",
         .text = &store->hot_set_path},
        {"pmem", "SIZE", "a tier between DRAM and the SSD", .bytes = &store->pmem_bytes},
        {"pmem-path", "DIR", "where it is", .text = &store->pmem_path},
        {"pmem-kind", "K", "{list} (memkind)", .choices = embtier_names(EMBTIER_LIST_PMEM_KINDS),
         .choice = &pmem_kind},
        {"threads", "T", "that work on one batch (1)", .count = &threads, .min = 1,
         .max = EMBTIER_MAX_THREADS},
        {"max-request", "SIZE", "of one request, and of the rows of one reply (64MiB)",
         .bytes = &options->max_request_bytes, .min = JOB_BYTES, .max = 1 << 30},
        {"max-queued", "SIZE",
         "of all clients' waiting requests and replies; past it,\nslow clients are "
         "dropped (512MiB)",
         .bytes = &options->max_queued_bytes},
        {"max-clients", "N", "connections at once (10000)", .count = &options->max_clients,
         .min = 1, .given = &given.has_max_clients},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "STORE [--port P] [--dram SIZE] [--writable] [--follow] [options]",
        .about =
            "Serves a store to Redis clients. A key is table:id, a value is the row's\n"
            "little-endian bytes, and an absent key is nil. It is read-only and on loopback\n"
            "unless told otherwise. SIGTERM or Ctrl-C stops it, after a commit if it is writable.\n"
            "SIGHUP moves it to the store's newest commit, or has a writable one commit.\n"
            "It also reads the password file and the certificates again.",
        .examples = "  embtier serve /data/model --dram 8GiB --follow --metrics-port 9100\n"
                    "  embtier serve /data/copy --deltas /data/incoming\n"
                    "  embtier serve /data/model --writable --bind 0.0.0.0 --password-file secret\n"
                    "  redis-cli MGET users:17 users:42\n",
        .flags = flags,
        .operand_count = 1};
    const char *path = cli_parse(&usage, argc, argv)[0];
    check_listening(credentials);
    if (store->create && !options->writable) cli_usage_error("--create needs --writable");
    if (options->writable && (options->follow || options->deltas))
        cli_usage_error("a store has one writer, so --writable goes with neither --follow nor "
                        "--deltas; run a second server to follow this one");
    if (options->defers_commits && !options->writable)
        cli_usage_error("--commit-every needs --writable");
    if (options->max_queued_bytes < 4 * options->max_request_bytes)
        cli_usage_error("--max-queued is %s, but must be four times --max-request, or %s; change "
                        "either",
                        cli_bytes(options->max_queued_bytes).text,
                        cli_bytes(4 * options->max_request_bytes).text);
    store->policy = (embtier_policy)policy;
    store->pmem_kind = (embtier_pmem_kind)pmem_kind;
    store->threads = (uint32_t)threads;
    options->follow &= !options->deltas;
    store->readonly = !options->writable && !options->deltas;
    return path;
}

/* Raises the descriptor limit, and caps the clients so that a quarter of it is left for the store
 * and the metrics. */
static bool fit_clients(uint64_t *max_clients)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
    uint64_t allowed = limit.rlim_cur > 64 ? (limit.rlim_cur - 64) / 4 * 3 + 1 : 1;
    if (*max_clients <= allowed) return true;
    if (given.has_max_clients)
        return REFUSE("ulimit -Hn is %s, which leaves room for %s clients; raise it, or lower "
                      "--max-clients",
                      cli_count(limit.rlim_cur).text, cli_count(allowed).text);
    cli_note("taking at most %s clients, since ulimit -Hn is %s", cli_count(allowed).text,
             cli_count(limit.rlim_cur).text);
    *max_clients = allowed;
    return true;
}

static bool is_loopback(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

/* Returns a listening socket, or -1 after printing the reason. A port of 0 is replaced with the one
 * that the kernel chose. */
static int listen_on(const struct addrinfo *found, uint64_t *port, const char *flag)
{
    struct sockaddr_in6 address; /* The port has the same offset in IPv4 and IPv6. */
    socklen_t bytes = found->ai_addrlen;
    memcpy(&address, found->ai_addr, bytes);
    address.sin6_port = htons((uint16_t)*port);
    int listener = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (listener >= 0 &&
        setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(listener, (struct sockaddr *)&address, bytes) == 0 &&
        listen(listener, SOMAXCONN) == 0 &&
        getsockname(listener, (struct sockaddr *)&address, &bytes) == 0) {
        *port = ntohs(address.sin6_port);
        return listener;
    }
    cli_fail("cannot listen on %s, port %u: %s; choose another with --%s", given.address,
             (unsigned)*port, strerror(errno), errno == EADDRNOTAVAIL ? "bind" : flag);
    if (listener >= 0) close(listener);
    return -1;
}

/* Binds the ports before the store opens, so that a port in use fails at once. Early clients wait
 * in the backlog. */
static bool open_ports(struct server_options *options)
{
    struct addrinfo *found = NULL;
    int error =
        getaddrinfo(given.address, "0", &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error)
        cli_usage_error("--bind '%s' is not an address: %s", given.address, gai_strerror(error));
    if (!options->credentials->has_password && !options->credentials->ca_file &&
        !is_loopback(found->ai_addr)) {
        freeaddrinfo(found);
        cli_usage_error(
            "other machines can reach %s, so it needs a password; give --password-file, "
            "or set EMBTIER_PASSWORD",
            given.address);
    }
    bool ok =
        (!given.has_port || (options->listener = listen_on(found, &given.port, "port")) >= 0) &&
        (!given.has_metrics ||
         (options->metrics_listener = listen_on(found, &given.metrics_port, "metrics-port")) >= 0);
    options->port = given.has_port ? (unsigned)given.port : 0;
    freeaddrinfo(found);
    return ok;
}

static void announce(const struct server *server)
{
    const struct server_options *options = &server->options;
    embtier_stats stats = {0};
    embtier_get_stats(server->store, &stats, sizeof stats);
    const char *mode = options->writable                    ? "writable"
                       : options->follow || options->deltas ? "following"
                                                            : "read-only";
    if (cli_json) {
        const struct cli_field fields[] = {
            {"store", cli_json_text(options->store.path)},
            {"address", cli_json_text(given.address)},
            {"port", given.has_port ? cli_json_count(given.port) : json_null()},
            {"tls", json_boolean(options->credentials->cert_file)},
            {"unixsocket", cli_json_text(given.unix_path)},
            {"metrics_port", given.has_metrics ? cli_json_count(given.metrics_port) : json_null()},
            {"mode", json_string(mode)},
            {"commit", cli_json_count(stats.commit)},
            {"rows", cli_json_count(stats.rows)},
            {0}};
        cli_print_json(cli_json_object(fields));
    } else {
        printf("Serving %s rows on ", cli_count(stats.rows).text);
        if (given.has_port)
            printf("%s, port %u%s%s", given.address, options->port,
                   options->credentials->cert_file ? ", with TLS" : "",
                   given.unix_path ? ", and on " : "");
        if (given.unix_path) cli_print_text(stdout, given.unix_path);
        printf(" (%s)", mode);
        if (given.has_metrics)
            printf("; /metrics and /ready on port %u", (unsigned)given.metrics_port);
        putchar('\n');
    }
    fflush(stdout);
}

int serve_main(int argc, char **argv)
{
    struct credentials credentials = {0};
    struct unix_socket local = {.listener = -1};
    struct server_options options = {.credentials = &credentials,
                                     .max_request_bytes = 64 << 20,
                                     .max_queued_bytes = 512 << 20,
                                     .max_clients = 10000,
                                     .listener = -1,
                                     .metrics_listener = -1};
    embtier_store_options_init(&options.store, sizeof options.store);
    options.store.create = false;
    options.store.max_batch = 0; /* A trainer's max_batch need not fit the server's cache. */
    options.store.path = parse(&options, argc, argv);
    bool ok = credentials_open(&credentials) && fit_clients(&options.max_clients) &&
              open_ports(&options) &&
              (!given.unix_path || unix_socket_open(&local, given.unix_path,
                                                    (mode_t)strtoul(given.unix_mode, NULL, 8)));
    options.unix_listener = local.listener;
    int status = ok ? server_run(&options, announce) : CLI_FAILED;
    unix_socket_close(&local);
    credentials_close(&credentials);
    return status;
}
