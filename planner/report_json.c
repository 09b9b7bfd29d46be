/* A plan as JSON. docs/reference/plans.md lists the fields. */
#include "report.h"

#include <math.h>
#include <sys/param.h>

static json_t *point_tables_json(const struct plan *plan, const struct point *point)
{
    json_t *tables = json_object();
    for (size_t t = 0; t < plan->options.run.table_count; t++) {
        const struct point_table *table = &point->tables[t];
        const struct cli_field fields[] = {{"hit_rate", json_real(table->hit_rate)},
                                           {"warm_hit_rate", json_real(table->warm_hit_rate)},
                                           {"first_miss_rate", json_real(table->first_miss_rate)},
                                           {"rows", cli_json_count(plan->tables[t].rows)},
                                           {"ssd_index_bytes", cli_json_count(table->index_bytes)},
                                           {"disk_bytes", cli_json_count(table->disk_bytes)},
                                           {0}};
        json_object_set_new(tables, plan->options.run.tables[t].name, cli_json_object(fields));
    }
    return tables;
}

static json_t *tables_json(const struct plan *plan)
{
    json_t *tables = json_object();
    for (size_t t = 0; t < plan->options.run.table_count; t++) {
        const struct run_table *table = &plan->options.run.tables[t];
        const struct plan_table *seen = &plan->tables[t];
        json_object_set_new(tables, table->name,
                            run_table_json(table, seen->ids, seen->distinct_ids, seen->rows));
    }
    return tables;
}

static json_t *range_json(json_t *low, json_t *high)
{
    return json_pack("{s:o, s:o}", "low", low, "high", high);
}

static json_t *point_json(const struct plan *plan, const struct point *point)
{
    const embtier_sizing *sizing = &point->sizing;
    const struct steady *low = &point->steady[OUTLOOK_LOW], *high = &point->steady[OUTLOOK_HIGH];
    const struct cli_field fields[] = {
        {"gpu_bytes", cli_json_count(point->gpu_bytes)},
        {"dram_bytes", cli_json_count(point->dram_bytes)},
        {"pmem_bytes", cli_json_count(point->pmem_bytes)},
        {"policy", json_string(cli_policy_name(point->policy))},
        {"steady_hit_rate", range_json(json_real(low->hit_rate), json_real(high->hit_rate))},
        {"steady_ids_per_s", range_json(json_real(low->ids_per_s), json_real(high->ids_per_s))},
        {"hit_rate", json_real(point->hit_rate)},
        {"gpu_hit_rate", json_real(point->gpu_hit_rate)},
        {"dram_hit_rate", json_real(point->dram_hit_rate)},
        {"pmem_hit_rate", json_real(point->pmem_hit_rate)},
        {"first_miss_rate", json_real(point->first_miss_rate)},
        {"warm_hit_rate", json_real(point->warm_hit_rate)},
        {"ids_per_s", json_real(point->ids_per_s)},
        {"warm_ids_per_s", json_real(point->warm_ids_per_s)},
        {"ssd_reads", json_real(point->ssd_reads)},
        {"mean_batch_reads", json_real(point->mean_batch_reads)},
        {"worst_batch_reads", json_real(point->worst_batch_reads)},
        {"mean_batch_rows_read", json_real(point->mean_batch_rows)},
        {"worst_batch_rows_read", json_real(point->worst_batch_rows)},
        {"gpu_rows", cli_json_count(sizing->gpu_rows)},
        {"dram_rows", cli_json_count(sizing->dram_rows)},
        {"pmem_rows", cli_json_count(sizing->pmem_rows)},
        {"batch_fits", json_boolean(sizing->batch_fits)},
        {"ram_bytes", cli_json_count(point->ram_bytes)},
        {"ssd_index_bytes", cli_json_count(point->index_bytes)},
        {"packed_index_bytes", cli_json_count(sizing->packed_index_bytes)},
        {"dense_index_bytes", cli_json_count(sizing->dense_index_bytes)},
        {"disk_bytes", cli_json_count(point->disk_bytes)},
        {"tb_written_per_day", json_real(point->written_bytes_per_day / 1e12)},
        {"drive_bytes", cli_json_count(point->drive_bytes)},
        {"publish_ram_bytes", cli_json_count(point->publish_ram_bytes)},
        {"publish_disk_bytes", cli_json_count(point->publish_disk_bytes)},
        {"cost", json_real(point->cost)},
        {"machines", cli_json_count(point->steady[plan->outlook].machines)},
        {"price", json_real(point->steady[plan->outlook].price)},
        {"sampled_one_in", cli_json_count(point->one_in)},
        {"tables", point_tables_json(plan, point)},
        {0}};
    return cli_json_object(fields);
}

static json_t *points_json(const struct plan *plan, size_t policy)
{
    json_t *list = json_array();
    for (size_t i = 0; i < plan->size_count; i++)
        json_array_append_new(list, point_json(plan, &plan->points[policy * plan->size_count + i]));
    return list;
}

static json_t *recommendation_json(const struct plan *plan)
{
    if (!plan->has_best) return json_null();
    json_t *best = point_json(plan, &plan->best);
    json_object_set_new(best, "flags", json_string(report_flags(plan).text));
    json_object_set_new(best, "python", json_string(report_python(plan).text));
    json_object_set_new(best, "command",
                        plan->options.serves ? json_string(report_command(plan).text)
                                             : json_null());
    double price = plan->best.steady[plan->outlook].price;
    json_object_set_new(best, "saving", json_real(plan->redis.price - price));
    json_object_set_new(best, "sure", json_boolean(plan->outlook == OUTLOOK_LOW));
    json_object_set_new(
        best, "dram_range",
        range_json(cli_json_count(MIN(plan->least.dram_bytes, plan->best.dram_bytes)),
                   cli_json_count(plan->best.dram_bytes)));
    json_object_set_new(best, "price_range",
                        range_json(json_real(fmin(plan->least_price, price)), json_real(price)));
    return best;
}

static json_t *redis_json(const struct redis_purchase *redis)
{
    return json_pack("{s:o, s:o, s:f}", "machines", cli_json_count(redis->machines), "ram_bytes",
                     cli_json_count(redis->ram_bytes), "price", redis->price);
}

json_t *report_json(const struct plan *plan)
{
    const struct run_options *run = &plan->options.run;
    json_t *policies = json_object(), *warnings = json_array();
    for (size_t p = 0; p < plan->options.policy_count; p++)
        json_object_set_new(policies, cli_policy_name(plan->options.first_policy + p),
                            points_json(plan, p));
    for (const struct warning *warning = plan->warnings;
         warning < plan->warnings + plan->warning_count; warning++)
        json_array_append_new(warnings, json_pack("{s:s, s:o}", "kind", warning->kind, "message",
                                                  cli_json_text(warning->message)));
    const struct cli_field fields[] = {
        {"summary", cli_json_text(report_summary(plan).text)},
        {"recommendation", recommendation_json(plan)},
        {"advice", json_string(plan->advice.text)},
        {"currency", cli_json_text(plan->options.currency)},
        {"redis", redis_json(&plan->redis)},
        {"wanted_ids", plan->wanted_ids ? cli_json_count(plan->wanted_ids) : json_null()},
        {"warnings", warnings},
        {"ids", cli_json_count(plan->sample.total.ids)},
        {"distinct_ids", cli_json_count(plan->distinct_ids)},
        {"table_rows", cli_json_count(plan->table_rows)},
        {"batches", cli_json_count(plan->sample.total.batches)},
        {"batch_distinct_ids", cli_json_count(plan->sample.total.uses)},
        {"mode", json_string(run->trains ? "train" : "lookup")},
        {"optimizer", cli_json_text(run->optimizer_name)},
        {"dim", run->dim ? cli_json_count(run->dim) : json_null()},
        {"tables", tables_json(plan)},
        {"batch", cli_json_count(run->batch_ids)},
        {"threads", cli_json_count(run->store.threads)},
        {"points", points_json(plan, 0)},
        {"policies", policies},
        {"profile", profile_json(&plan->profile)},
        {"measured", plan->measured ? json_incref(plan->measured) : json_null()},
        {0}};
    return cli_json_object(fields);
}
