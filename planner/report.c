/* Builds the sentences that the text, JSON and HTML reports share. */
#include "report.h"

#include "number_text.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* A difference in price below this share is within the plan's error. */
#define LEAST_SAVING 0.01
/* The summary mentions a range of prices that is wider than this share. */
#define WIDE_RANGE 0.1

static void append_machines(struct sentence *sentence, const struct plan *plan)
{
    const struct point *best = &plan->best;
    uint64_t machines = best->steady[plan->outlook].machines;
    if (machines == 1)
        sentence_append(sentence, "one machine with at least ");
    else
        sentence_append(sentence, "%s machines, each with at least ", cli_count(machines).text);
    if (best->gpu_bytes)
        sentence_append(sentence, "%s of GPU memory, ", cli_bytes(best->gpu_bytes).text);
    sentence_append(sentence, "%s of RAM",
                    cli_bytes(best->ram_bytes + best->publish_ram_bytes).text);
    if (best->pmem_bytes)
        sentence_append(sentence, ", %s of PMEM", cli_bytes(best->pmem_bytes).text);
    sentence_append(sentence, " and %s of SSD", cli_bytes(best->drive_bytes).text);
}

/* A manager may read only the summary, so it names what would make the whole plan wrong. */
static void append_doubt(struct sentence *sentence, const struct plan *plan)
{
    bool lacks_size = false;
    for (size_t t = 0; t < plan->options.run.table_count; t++)
        lacks_size |= !plan_given_rows(plan, t);
    if (plan_has_warning(plan, "sorted"))
        sentence_append(sentence, "; but do not rely on this, for the trace seems to be sorted");
    else if (plan_has_warning(plan, "unrepeated"))
        sentence_append(sentence, "; but do not rely on this, for ids hardly ever come twice");
    else if (plan->wanted_ids && lacks_size)
        sentence_append(sentence,
                        "; but %s was not given, so this counts only the rows that the trace "
                        "names",
                        plan->options.run.table_count > 1 ? "the size of some tables"
                                                          : "the table's size");
}

struct sentence report_summary(const struct plan *plan)
{
    const char *currency = plan->options.currency;
    struct sentence sentence = {{0}};
    if (!plan->has_best) {
        sentence_append(&sentence,
                        "Buy nothing yet: no machine in this plan is shown to reach the target.");
        return sentence;
    }
    double price = plan->best.steady[plan->outlook].price, redis_price = plan->redis.price;
    double saving = redis_price - price;
    sentence_append(&sentence, "Buy ");
    append_machines(&sentence, plan);
    sentence_append(&sentence, ", for about %s %s", amount_text(price).text, currency);
    if (saving > LEAST_SAVING * redis_price)
        sentence_append(&sentence, ": that saves %s %s (%.0f%%) against", amount_text(saving).text,
                        currency, floor(100 * saving / redis_price));
    else if (saving < -LEAST_SAVING * redis_price)
        sentence_append(&sentence, ": that saves nothing, and costs %s %s more than",
                        amount_text(-saving).text, currency);
    else
        sentence_append(&sentence, ": that saves nothing, and costs about the same as");
    sentence_append(&sentence, " holding everything in RAM, as Redis would");
    if (plan->outlook != OUTLOOK_LOW &&
        (plan->options.target_hit_rate || plan->options.target_ids_per_s))
        sentence_append(&sentence, ", and it may fall short of the target");
    else if (plan->least_price < (1 - WIDE_RANGE) * price)
        sentence_append(&sentence, ", though a longer trace may bring the price down to %s %s",
                        amount_text(plan->least_price).text, currency);
    append_doubt(&sentence, plan);
    sentence_append(&sentence, ".");
    return sentence;
}

struct sentence report_redis(const struct plan *plan)
{
    const struct redis_purchase *redis = &plan->redis;
    struct sentence sentence = {{0}};
    sentence_append(
        &sentence,
        "Redis would need %s of RAM %s %s machine%s, for about %s %s. That is for one copy of "
        "the rows under short keys, with no disk and no room for a new version.",
        cli_bytes(redis->ram_bytes).text, redis->machines == 1 ? "on" : "in all, spread over",
        cli_count(redis->machines).text, redis->machines == 1 ? "" : "s",
        amount_text(redis->price).text, plan->options.currency);
    if (plan->options.serves && plan->options.target_ids_per_s)
        sentence_append(&sentence, " It is taken to answer as fast as embtier does from memory.");
    return sentence;
}

struct sentence report_workload(const struct plan *plan)
{
    const struct run_options *run = &plan->options.run;
    const struct sample *sample = &plan->sample;
    struct sentence sentence = {{0}};
    if (run->trace.path)
        sentence_append(&sentence, "%.300s",
                        strcmp(run->trace.path, "-") ? run->trace.path : "Standard input");
    else
        sentence_append(&sentence, "Zipf %g", run->exponent);
    if (run->column_list) sentence_append(&sentence, ", columns %.300s", run->column_list);
    sentence_append(&sentence, ": %s ids in batches of %s; %s%s are distinct. ",
                    cli_count(sample->total.ids).text, cli_count(run->batch_ids).text,
                    sample->one_in > 1 ? "about " : "", cli_count(plan->distinct_ids).text);
    sentence_append(&sentence, "%s %s rows", run->trains ? "Training" : "Lookups of",
                    cli_count(plan->table_rows).text);
    if (run->dim) sentence_append(&sentence, " of dim %u", run->dim);
    if (run->table_count > 1) sentence_append(&sentence, " in %zu tables", run->table_count);
    if (run->optimizer_name && (run->trains || strcmp(run->optimizer_name, "sgd") != 0))
        sentence_append(&sentence, " with %s", run->optimizer_name);
    sentence_append(&sentence, ", on %u thread%s.", run->store.threads,
                    run->store.threads == 1 ? "" : "s");
    return sentence;
}

/* Appends whether the figures from first to last were measured, assumed, or some of each. */
static void append_source(struct sentence *sentence, const struct profile *profile,
                          const char *what, enum figure first, enum figure last)
{
    int measured = 0, count = (int)(last - first) + 1;
    for (enum figure figure = first; figure <= last; figure++)
        measured += profile_is_measured(profile, figure);
    sentence_append(sentence, "%s %s; ", what,
                    measured == count ? "measured"
                    : measured        ? "partly assumed"
                                      : "assumed");
}

struct sentence report_sources(const struct plan *plan)
{
    const struct profile *profile = &plan->profile;
    struct sentence sentence = {{0}};
    if (plan->options.profile_path)
        sentence_append(&sentence, "From %.300s: ", plan->options.profile_path);
    else
        sentence_append(&sentence, "This one: ");
    append_source(&sentence, profile, "CPU", THREAD_GAIN, READ_REQUEST_NS);
    append_source(&sentence, profile, "DRAM", DRAM_NS, FIRST_TOUCH_NS_PER_KIB);
    append_source(&sentence, profile, "SSD", SSD_LATENCY_US, SSD_WRITE_MB_PER_S);
    if (has_tier(&plan->options.pmem))
        append_source(&sentence, profile, "PMEM", PMEM_SLOWDOWN, PMEM_SLOWDOWN);
    if (has_tier(&plan->options.gpu))
        append_source(&sentence, profile, "GPU", GPU_CALL_US, GPU_LINK_MB_PER_S);
    if (plan->options.serves)
        append_source(&sentence, profile, "server and network", SERVE_NS, NETWORK_MB_PER_S);
    const double *values = profile->values;
    sentence_append(&sentence, "endurance assumed. Prices are in %s: %s for a bare machine, ",
                    plan->options.currency, amount_text(values[PRICE_MACHINE]).text);
    if (has_tier(&plan->options.gpu))
        sentence_append(&sentence, "%g a GiB of GPU memory, ", values[PRICE_GPU]);
    if (has_tier(&plan->options.pmem))
        sentence_append(&sentence, "%g a GiB of PMEM, ", values[PRICE_PMEM]);
    sentence_append(&sentence, "%g a GiB of RAM, and %g a GiB of SSD.", values[PRICE_DRAM],
                    values[PRICE_SSD]);
    return sentence;
}

struct sentence report_outcome(const struct plan *plan)
{
    const struct point *best = &plan->best;
    const struct steady *steady = &best->steady[plan->outlook];
    struct sentence sentence = plan->advice;
    sentence_append(&sentence, " With a cache of %s, %s hits %s%s, at %s ids a second.",
                    cli_bytes(best->dram_bytes).text, steady->machines > 1 ? "each replica" : "it",
                    plan->outlook == OUTLOOK_LOW && steady->hit_rate < 1 ? "at least " : "",
                    percent_text(steady->hit_rate).text, rate_text(steady->ids_per_s).text);
    if (best->ram_bytes < best->dram_bytes)
        sentence_append(&sentence, " Part of that budget is never used, and needs no RAM.");
    if (!best->sizing.batch_fits)
        sentence_append(&sentence,
                        " A whole batch does not fit its first tier, so declare no max_batch.");
    return sentence;
}

struct sentence report_publish(const struct plan *plan)
{
    const struct point *best = &plan->best;
    struct sentence sentence = {{0}};
    sentence_append(
        &sentence,
        "Of each machine's SSD, %s is room for a publish: the version before the live one, the "
        "build, and the new version. So is %s of its RAM. A publish empties the cache, so a "
        "replica starts again at %s ids a second.",
        cli_bytes(best->publish_disk_bytes).text, cli_bytes(best->publish_ram_bytes).text,
        rate_text(point_host_ids_per_s(plan, best, point_ids_per_s_at(plan, best, 0))).text);
    return sentence;
}

struct sentence report_sizes(const struct plan *plan)
{
    const struct point *best = &plan->best;
    struct sentence sentence = {{0}};
    sentence_append(&sentence, "The rows take %s of disk, and their index %s of RAM",
                    cli_bytes(best->disk_bytes).text, cli_bytes(best->index_bytes).text);
    if (!plan->options.run.trains)
        sentence_append(&sentence, " once they are packed, or %s if the keys are consecutive",
                        cli_bytes(best->sizing.dense_index_bytes).text);
    else if (best->sizing.logged_rows < plan->table_rows)
        sentence_append(&sentence, ", or %s once they are packed for serving",
                        cli_bytes(best->sizing.packed_index_bytes).text);
    sentence_append(&sentence, ".");
    if (plan->options.run.trains && best->drive_bytes > best->disk_bytes)
        sentence_append(&sentence,
                        " The rest of the SSD is to endure %s TB a day at %s ids a second.",
                        amount_text(best->written_bytes_per_day / 1e12).text,
                        rate_text(point_wear_ids_per_s(plan, best)).text);
    sentence_append(&sentence, " The operating system and your model need RAM of their own.");
    return sentence;
}

struct sentence report_flags(const struct plan *plan)
{
    const struct point *best = &plan->best;
    struct sentence sentence = {{0}};
    if (best->gpu_bytes) sentence_append(&sentence, "--gpu %s ", size_text(best->gpu_bytes).text);
    sentence_append(&sentence, "--dram %s ", size_text(best->dram_bytes).text);
    if (best->pmem_bytes)
        sentence_append(&sentence, "--pmem %s ", size_text(best->pmem_bytes).text);
    if (best->pmem_bytes && plan->options.run.pmem_kind)
        sentence_append(&sentence, "--pmem-kind %s ", run_pmem_kinds[plan->options.run.pmem_kind]);
    sentence_append(&sentence, "--policy %s", cli_policy_name(best->policy));
    return sentence;
}

struct sentence report_command(const struct plan *plan)
{
    struct sentence sentence = {{0}};
    sentence_append(&sentence, "embtier serve STORE %.200s%s --threads %u", report_flags(plan).text,
                    plan->best.pmem_bytes ? " --pmem-path DIR" : "",
                    plan->options.run.store.threads);
    return sentence;
}

struct sentence report_python(const struct plan *plan)
{
    const struct point *best = &plan->best;
    struct sentence sentence = {"embtier.open(path, "};
    if (best->gpu_bytes)
        sentence_append(&sentence, "gpu=\"%s\", ", size_text(best->gpu_bytes).text);
    sentence_append(&sentence, "dram=\"%s\", ", size_text(best->dram_bytes).text);
    int kind = plan->options.run.pmem_kind;
    if (best->pmem_bytes)
        sentence_append(&sentence, "pmem=\"%s\", %s%s", size_text(best->pmem_bytes).text,
                        kind == RUN_KMEM ? "" : "pmem_path=pmem_path, ",
                        kind == EMBTIER_PMEM_LIBPMEM ? "pmem_kind=\"libpmem\", " : "");
    sentence_append(&sentence, "policy=\"%s\"", cli_policy_name(best->policy));
    /* A store's max_batch applies to each of its tables, so several tables keep their own. */
    if (plan->options.run.table_count == 1 || !best->sizing.batch_fits)
        sentence_append(&sentence, ", max_batch=%" PRIu64,
                        best->sizing.batch_fits ? plan->options.run.batch_ids : 0);
    sentence_append(&sentence, ")");
    return sentence;
}
