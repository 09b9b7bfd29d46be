/* Makes the single pass over the workload that builds the sample, and warns if the workload is
 * misleading. */
#include "plan.h"
#include "sortedness.h"
#include "tools/workload/workload.h"

#include <stdlib.h>
#include <sys/param.h>

struct intake {
    struct sample *sample;
    struct sortedness *columns; /* One per picked column. */
    struct workload *workload;
};

static bool consume(void *context, const struct trace_id *id)
{
    struct intake *intake = context;
    sample_add(intake->sample, id->table, id->key);
    sortedness_add(&intake->columns[id->column], id->value);
    return workload_add(intake->workload, (struct workload_id){id->key, (uint16_t)id->table});
}

static void warn_sorted(struct plan *plan, size_t position)
{
    const struct columns *columns = &plan->options.run.columns;
    const struct picked_column *column = &columns->picked[position];
    char name[128] = "its ids";
    if (column->name)
        snprintf(name, sizeof name, "column '%.100s'", column->name);
    else if (columns->count)
        snprintf(name, sizeof name, "column %zu", column->index + 1);
    plan_warn(plan, "sorted",
              "The trace seems sorted by %s: an id's uses stand together, and it never returns. "
              "That hides what a cache would do. Sort the trace by time.",
              name);
}

static int read_trace(struct plan *plan, struct workload *workload)
{
    size_t column_count = MAX(plan->options.run.columns.count, 1), sorted = 0;
    struct intake intake = {&plan->sample, cli_allocate(column_count, sizeof *intake.columns),
                            workload};
    bool ok = trace_read(&plan->options.run.trace, consume, &intake);
    while (sorted < column_count && !sortedness_holds(&intake.columns[sorted])) sorted++;
    if (ok && sorted < column_count) warn_sorted(plan, sorted);
    free(intake.columns);
    return ok ? CLI_OK : CLI_FAILED;
}

static void draw_ids(struct plan *plan, struct workload *workload)
{
    for (uint64_t done = 0; done < workload->id_count; done++) {
        struct workload_id id = workload_draw(workload);
        sample_add(&plan->sample, id.table, id.key);
        if (done % 65536 == 0) cli_progress("Drawing ids", done, workload->id_count);
    }
}

/* Gives each table its size, and warns of the first that has more ids than its given rows. */
static void size_tables(struct plan *plan)
{
    const struct run_options *run = &plan->options.run;
    bool has_warned = false;
    plan->tables = cli_allocate(run->table_count, sizeof *plan->tables);
    for (size_t t = 0; t < run->table_count; t++) {
        const struct interval *total = &plan->sample.tables[t].total;
        uint64_t given = run->tables[t].rows;
        uint64_t distinct_ids = MAX((uint64_t)total->first_uses, total->ids > 0);
        if (!run->trace.path) distinct_ids = MIN(distinct_ids, given);
        plan->tables[t] = (struct plan_table){total->ids, distinct_ids, MAX(given, distinct_ids)};
        plan->distinct_ids += distinct_ids;
        plan->table_rows += plan->tables[t].rows;
        if (has_warned || !given || (double)given >= 0.99 * (double)distinct_ids) continue;
        has_warned = true;
        char where[128] = "";
        if (run->table_paths.count)
            snprintf(where, sizeof where, " of table '%.100s'", run->tables[t].name);
        plan_warn(
            plan, "rows",
            "The trace names %s distinct ids%s, so the plan is for that many rows, not the %s "
            "given.",
            cli_count(distinct_ids).text, where, cli_count(given).text);
    }
}

/* Warns of the first table whose ids hardly ever come again, unless the trace is sorted. */
static void warn_if_unrepeated(struct plan *plan)
{
    enum { MIN_IDS = 10000 };
    const struct run_options *run = &plan->options.run;
    for (size_t t = 0; t < run->table_count && !plan_has_warning(plan, "sorted"); t++) {
        const struct interval *total = &plan->sample.tables[t].total;
        if (total->ids < MIN_IDS || total->first_uses < 0.99 * (double)total->ids) continue;
        char where[128] = "";
        if (run->table_paths.count)
            snprintf(where, sizeof where, " of table '%.100s'", run->tables[t].name);
        plan_warn(plan, "unrepeated",
                  "Hardly any id%s comes twice, which hides what a cache would do. Check that the "
                  "column does not hold ids of requests or unsplit lists, and that the log was not "
                  "sampled or deduplicated.",
                  where);
        return;
    }
}

int plan_sample_workload(struct plan *plan, struct workload *workload)
{
    const struct plan_options *options = &plan->options;
    if (!sample_init(&plan->sample, options->run.batch_ids, options->run.table_count))
        return cli_fail("out of memory for the sample");
    if (!options->run.trace.path)
        draw_ids(plan, workload);
    else if (read_trace(plan, workload) != CLI_OK)
        return CLI_FAILED;
    if (!sample_finish(&plan->sample)) return cli_fail("out of memory for the sample");
    size_tables(plan);
    if (options->run.trace.path) warn_if_unrepeated(plan);
    return CLI_OK;
}
