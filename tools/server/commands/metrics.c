/* The commands and metrics that describe the server and its tables: INFO, DBSIZE, EMB.TABLES,
 * EMB.INFO and the Prometheus text. */
#include "tools/common/description.h"
#include "tools/server/commands.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* A value that INFO reports as field, and Prometheus as name. A name that ends in _total is a
 * counter. */
struct metric {
    const char *section, *field;
    char name[80];
    const char *help;
    uint64_t value;
};

enum { MAX_METRICS = 96 };

/* The engine's counters that are not exported under their own names. gather reports the first three
 * in other forms. Any counter that is not listed here is exported. */
static const char *const withheld_counters[] = {"lookups",
                                                "absent",
                                                "background_failures",
                                                "misses",
                                                "oversized_calls",
                                                "evictions",
                                                "compacted_segments",
                                                "compacted_rows",
                                                "prefetched_rows",
                                                "ssd_waits",
                                                NULL};

/* Appends the engine's counters to a list of metrics that ends with a zeroed entry. */
static void add_engine_counters(const embtier_stats *stats, struct metric *metrics)
{
    size_t count = 0;
    while (metrics[count].section) count++;
    embtier_counter counter;
    for (size_t i = 0;
         count + 1 < MAX_METRICS && embtier_get_counter(i, &counter, sizeof counter) == EMBTIER_OK;
         i++) {
        if (withheld_counters[name_index(withheld_counters, counter.name)] ||
            counter.offset >= sizeof *stats)
            continue;
        struct metric *metric = &metrics[count++];
        *metric = (struct metric){"Stats", counter.name, .help = counter.help};
        snprintf(metric->name, sizeof metric->name, "%s_total", counter.name);
        memcpy(&metric->value, (const char *)stats + counter.offset, sizeof metric->value);
    }
}

static uint64_t age_s(uint64_t time_ns)
{
    uint64_t now_s = (uint64_t)time(NULL), then_s = time_ns / 1000000000;
    return time_ns && now_s > then_s ? now_s - then_s : 0;
}

/* Fills metrics_out with the current values, followed by a zeroed entry. */
static void gather(const struct server *server, const embtier_stats *stats, bool ready,
                   struct metric *metrics_out)
{
    const struct server_counters *counters = &server->counters;
    const struct metric metrics[MAX_METRICS] = {
        {"Server", "uptime_in_seconds", "uptime_seconds", "Time since the store was opened.",
         (uint64_t)(cli_seconds() - server->start_s)},
        {"Server", "ready", "ready", "1 while /ready answers 200.", ready},
        {"Clients", "connected_clients", "clients", "Connections now.", counters->clients},
        {"Clients", "maxclients", "max_clients", "The limit on connections.",
         server->options.max_clients},
        {"Clients", "queued_bytes", "queued_bytes", "Requests and replies that wait in memory.",
         counters->queued_bytes},
        {"Memory", "used_memory_rss", "resident_bytes", "Resident size.",
         cli_process_bytes(0, "VmRSS:")},
        {"Memory", "dram_budget_bytes", "dram_budget_bytes", "The cache's budget.",
         stats->dram_budget_bytes},
        {"Memory", "ssd_index_bytes", "ssd_index_bytes", "RAM that finds keys on the SSD.",
         stats->ssd_index_bytes},
        {"Persistence", "packed_rows", "packed_rows", "Rows that are in packed files.",
         stats->packed_rows},
        {"Persistence", "commit", "commit", "The number of the last commit.", stats->commit},
        {"Persistence", "origin_commit", "origin_commit",
         "The commit that first had the rows being served. A rollback brings back an older one.",
         stats->origin_commit},
        {"Persistence", "origin_age_seconds", "origin_age_seconds",
         "Time since that commit was made, or 0 if that is not known.",
         age_s(stats->origin_time_ns)},
        {"Persistence", "refusing_writes", "refusing_writes",
         "1 after a sync failed, until a restart.", stats->refusing_writes},
        {"Persistence", "writes_paused", "writes_paused",
         "1 while writes to disk fail, as when it is full.", stats->writes_paused},
        {"Persistence", "damaged_rows", "damaged_rows", "Rows that are known to be damaged.",
         stats->damaged_rows},
        {"Persistence", "damaged_files", "damaged_files", "Files that are known to be damaged.",
         stats->damaged_files},
        {"Persistence", "background_failures", "background_failures_total",
         "Failures of the store's own writing, compacting and removing of files.",
         stats->background_failures},
        {"Persistence", "deltas_applied", "deltas_total", "Deltas applied.", counters->deltas},
        {"Persistence", "upkeep_errors", "upkeep_errors_total",
         "Failed tries to commit, to follow a commit or to apply a delta.",
         counters->maintenance_errors},
        {"Stats", "total_connections_received", "connections_total", "Connections accepted.",
         counters->connections},
        {"Stats", "rejected_connections", "refused_clients_total",
         "Connections refused for --max-clients.", counters->refused_clients},
        {"Stats", "failed_logins", "failed_logins_total",
         "Wrong passwords, and TLS handshakes that failed.", counters->failed_logins},
        {"Stats", "evicted_clients", "dropped_clients_total", "Clients dropped for --max-queued.",
         counters->dropped_clients},
        {"Stats", "total_commands_processed", "requests_total", "Requests.", counters->requests},
        {"Stats", "total_error_replies", "errors_total", "Error replies.", counters->errors},
        {"Stats", "total_net_input_bytes", "received_bytes_total", "Bytes from clients.",
         counters->bytes_in},
        {"Stats", "total_net_output_bytes", "sent_bytes_total", "Bytes to clients.",
         counters->bytes_out},
        {"Stats", "batches", "batches_total",
         "Lookups of the engine, each for one or more requests.", counters->batches},
        {"Stats", "keyspace_hits", "found_keys_total", "Keys looked up that were present.",
         stats->lookups > stats->absent ? stats->lookups - stats->absent : 0},
        {"Stats", "keyspace_misses", "absent_keys_total", "Keys looked up that were absent.",
         stats->absent},
    };
    memcpy(metrics_out, metrics, sizeof metrics);
    add_engine_counters(stats, metrics_out);
}

/* Visits each table, skipping any that is dropped meanwhile. */
static void each_table(const struct server *server, struct buffer *out,
                       void (*visit)(struct buffer *out, const embtier_table_info *info))
{
    embtier_table *tables[EMBTIER_MAX_TABLES];
    embtier_table_info info;
    size_t count = 0;
    embtier_table_list(server->store, tables, EMBTIER_MAX_TABLES, &count);
    for (size_t t = 0; t < count; t++)
        if (embtier_get_table_info(tables[t], &info, sizeof info) == EMBTIER_OK) visit(out, &info);
}

/* ---- Commands ---- */

static bool begin_section(const struct request *request, const char *name, struct buffer *text)
{
    bool wanted = request->count == 1;
    for (size_t i = 1; i < request->count; i++) {
        struct word word = request_word(request, i);
        wanted |= word_is(word, name) || word_is(word, "default") || word_is(word, "all") ||
                  word_is(word, "everything");
    }
    if (wanted) buffer_print(text, "%s# %s\r\n", buffer_size(text) ? "\r\n" : "", name);
    return wanted;
}

bool run_info(struct context *context, const struct request *request)
{
    static const char *const sections[] = {"Server", "Clients",     "Memory",  "Persistence",
                                           "Stats",  "Replication", "Cluster", "Keyspace"};
    embtier_stats stats;
    struct metric metrics[MAX_METRICS];
    struct buffer text = {0};
    if (!context_ok(context, embtier_get_stats(context->server->store, &stats, sizeof stats)))
        return false;
    char cause[TASK_ERROR_BYTES];
    gather(context->server, &stats, server_is_ready(context->server, cause), metrics);
    for (size_t s = 0; s < COUNT_OF(sections); s++) {
        const char *section = sections[s];
        if (!begin_section(request, section, &text)) continue;
        if (strcmp(section, "Server") == 0)
            buffer_print(&text,
                         "redis_version:" REDIS_VERSION "\r\nembtier_version:%s\r\nio_path:%s\r\n"
                         "redis_mode:standalone\r\nprocess_id:%d\r\ntcp_port:%u\r\n",
                         embtier_version(), stats.io_path, getpid(), context->server->options.port);
        if (strcmp(section, "Server") == 0 && *cause)
            buffer_print(&text, "not_ready_cause:%s\r\n", cause);
        /* redis-cli --stat shows these two. */
        if (strcmp(section, "Clients") == 0) buffer_print(&text, "blocked_clients:0\r\n");
        if (strcmp(section, "Memory") == 0)
            buffer_print(&text, "used_memory:%" PRIu64 "\r\n", cli_process_bytes(0, "VmRSS:"));
        if (strcmp(section, "Cluster") == 0) buffer_print(&text, "cluster_enabled:0\r\n");
        if (strcmp(section, "Persistence") == 0)
            buffer_print(&text, "loading:0\r\nstore_id:%016" PRIx64 "\r\n", stats.store_id);
        if (strcmp(section, "Replication") == 0) buffer_print(&text, "role:master\r\n");
        if (strcmp(section, "Keyspace") == 0 && stats.rows)
            buffer_print(&text, "db0:keys=%" PRIu64 ",expires=0,avg_ttl=0\r\n", stats.rows);
        for (const struct metric *metric = metrics; metric->section; metric++)
            if (strcmp(metric->section, section) == 0)
                buffer_print(&text, "%s:%" PRIu64 "\r\n", metric->field, metric->value);
    }
    return reply_verbatim(request, &text);
}

bool run_dbsize(struct context *context, const struct request *request)
{
    embtier_stats stats;
    if (!context_ok(context, embtier_get_stats(context->server->store, &stats, sizeof stats)))
        return false;
    return reply_count(request, stats.rows);
}

static void add_name(struct buffer *names, const embtier_table_info *info)
{
    buffer_add(names, &info->name, sizeof info->name);
}

bool run_tables(struct context *context, const struct request *request)
{
    struct buffer list = {0}, *reply = &request->job->reply;
    each_table(context->server, &list, add_name);
    const char *const *names = buffer_front(&list);
    size_t count = buffer_size(&list) / sizeof *names;
    resp_number(reply, '*', (int64_t)count);
    for (size_t i = 0; i < count; i++) resp_text(reply, names[i]);
    reply->failed |= list.failed;
    request->job->many_calls = true;
    buffer_free(&list);
    return true;
}

bool run_table_info(struct context *context, const struct request *request)
{
    const struct table *table = context_table(context, request_word(request, 1));
    if (!table) return false;
    json_t *json = table_info_json(&table->info);
    char *text = json_dumps(json, JSON_COMPACT);
    json_decref(json);
    if (!text) return context_fail(context, "OOM there is no memory for the reply");
    resp_text(&request->job->reply, text);
    free(text);
    return true;
}

/* ---- Metrics ---- */

void metrics_record_latency(struct server *server, double seconds, size_t requests)
{
    size_t step = 0;
    while (step < LATENCY_STEPS && seconds > FIRST_LATENCY_S * (1 << step)) step++;
    server->counters.latencies[step] += requests;
    server->counters.latency_ns += (uint64_t)(seconds * 1e9) * requests;
}

static void print_head(struct buffer *text, const char *name, const char *type, const char *help)
{
    buffer_print(text, "# HELP embtier_%s %s\n# TYPE embtier_%s %s\n", name, help, name, type);
}

static void print_latency(const struct server_counters *counters, struct buffer *text)
{
    print_head(text, "request_seconds", "histogram", "From reading a request to having its reply.");
    uint64_t total = 0;
    for (size_t step = 0; step <= LATENCY_STEPS; step++) {
        char bound[32] = "+Inf";
        if (step < LATENCY_STEPS)
            snprintf(bound, sizeof bound, "%g", FIRST_LATENCY_S * (1 << step));
        total += counters->latencies[step];
        buffer_print(text, "embtier_request_seconds_bucket{le=\"%s\"} %" PRIu64 "\n", bound, total);
    }
    buffer_print(text, "embtier_request_seconds_sum %.9f\n", 1e-9 * (double)counters->latency_ns);
    buffer_print(text, "embtier_request_seconds_count %" PRIu64 "\n", total);
}

/* A table's name has no control characters, so JSON quoting yields only escapes that are valid in a
 * Prometheus label. */
static void print_table_metric(struct buffer *text, const char *name, const char *table,
                               uint64_t value)
{
    json_t *label = cli_json_text(table);
    char *quoted = json_dumps(label, JSON_ENCODE_ANY);
    if (quoted) buffer_print(text, "embtier_%s{table=%s} %" PRIu64 "\n", name, quoted, value);
    text->failed |= !quoted;
    free(quoted);
    json_decref(label);
}

static void print_rows(struct buffer *text, const embtier_table_info *info)
{
    print_table_metric(text, "rows", info->name, info->rows);
}

static void print_step(struct buffer *text, const embtier_table_info *info)
{
    print_table_metric(text, "step", info->name, info->step);
}

bool metrics_print(struct server *server, struct buffer *text)
{
    embtier_stats stats;
    embtier_tier_stats tier;
    struct metric metrics[MAX_METRICS];
    if (embtier_get_stats(server->store, &stats, sizeof stats) != EMBTIER_OK) return false;
    char cause[TASK_ERROR_BYTES];
    gather(server, &stats, server_is_ready(server, cause), metrics);
    for (const struct metric *metric = metrics; metric->section; metric++) {
        const char *name = metric->name;
        print_head(text, name, strstr(name, "_total") ? "counter" : "gauge", metric->help);
        buffer_print(text, "embtier_%s %" PRIu64 "\n", name, metric->value);
    }
    print_head(text, "store_info", "gauge", "1, with the store's id as a label.");
    buffer_print(text, "embtier_store_info{id=\"%016" PRIx64 "\"} 1\n", stats.store_id);
    print_latency(&server->counters, text);
    print_head(text, "tier_hits_total", "counter", "Keys looked up that a tier served.");
    for (embtier_tier t = EMBTIER_TIER_DRAM; t <= EMBTIER_TIER_PMEM; t++)
        if (embtier_get_tier_stats(server->store, t, &tier, sizeof tier) == EMBTIER_OK)
            buffer_print(text, "embtier_tier_hits_total{tier=\"%s\"} %" PRIu64 "\n", tier.name,
                         tier.hits);
    print_head(text, "rows", "gauge", "Keys in a table.");
    each_table(server, text, print_rows);
    print_head(text, "step", "gauge", "A table's applies so far.");
    each_table(server, text, print_step);
    return !text->failed;
}
