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
    FILE *spool;
};

static bool consume(void *context, const struct trace_id *id)
{
    struct intake *intake = context;
    sample_add(intake->sample, id->key);
    sortedness_add(&intake->columns[id->column], id->value);
    return !intake->spool || fwrite_unlocked(&id->key, sizeof id->key, 1, intake->spool) == 1 ||
           workload_fail_spool();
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

static int read_trace(struct plan *plan, FILE *spool)
{
    size_t column_count = MAX(plan->options.run.columns.count, 1), sorted = 0;
    struct intake intake = {&plan->sample, cli_allocate(column_count, sizeof *intake.columns),
                            spool};
    bool ok = trace_read(&plan->options.run.trace, consume, &intake);
    while (sorted < column_count && !sortedness_holds(&intake.columns[sorted])) sorted++;
    if (ok && sorted < column_count) warn_sorted(plan, sorted);
    free(intake.columns);
    return ok ? CLI_OK : CLI_FAILED;
}

static void draw_ids(struct plan *plan)
{
    enum { CHUNK_KEYS = 1024 };
    const struct run_options *run = &plan->options.run;
    struct zipf zipf;
    int64_t keys[CHUNK_KEYS];
    zipf_init(&zipf, run->key_count, run->exponent, run->seed);
    for (uint64_t done = 0, total = run->batch_count * run->batch_ids; done < total;
         done += CHUNK_KEYS) {
        size_t count = MIN(CHUNK_KEYS, total - done);
        zipf_fill(&zipf, keys, count);
        for (size_t i = 0; i < count; i++) sample_add(&plan->sample, keys[i]);
        cli_progress("Drawing ids", done, total);
    }
}

int plan_sample_workload(struct plan *plan, FILE *spool)
{
    const struct plan_options *options = &plan->options;
    if (!sample_init(&plan->sample, options->run.batch_ids))
        return cli_fail("out of memory for the sample");
    if (!options->run.trace.path)
        draw_ids(plan);
    else if (read_trace(plan, spool) != CLI_OK)
        return CLI_FAILED;
    if (!sample_finish(&plan->sample)) return cli_fail("out of memory for the sample");

    plan->distinct_ids = (uint64_t)plan->sample.total.first_uses;
    if (options->run.key_count)
        plan->distinct_ids = MIN(plan->distinct_ids, options->run.key_count);
    plan->table_rows = MAX(MAX(options->run.key_count, options->table_rows), plan->distinct_ids);
    plan->tables = cli_allocate(1, sizeof *plan->tables);
    *plan->tables =
        (struct plan_table){plan->sample.total.ids, plan->distinct_ids, plan->table_rows};
    if (options->table_rows && (double)options->table_rows < 0.99 * (double)plan->distinct_ids)
        plan_warn(plan, "rows",
                  "The trace names %s distinct ids, so the plan is for that many rows, not the %s "
                  "given.",
                  cli_count(plan->distinct_ids).text, cli_count(options->table_rows).text);
    return CLI_OK;
}
