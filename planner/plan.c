/* The steps of tierbench plan. */
#include "plan.h"

#include "probe.h"
#include "report.h"

#include <assert.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

void plan_warn(struct plan *plan, const char *kind, const char *format, ...)
{
    assert(plan->warning_count < MAX_WARNINGS);
    struct warning *warning = &plan->warnings[plan->warning_count++];
    va_list arguments;
    va_start(arguments, format);
    warning->kind = kind;
    vsnprintf(warning->message, sizeof warning->message, format, arguments);
    va_end(arguments);
}

bool plan_has_warning(const struct plan *plan, const char *kind)
{
    for (size_t i = 0; i < plan->warning_count; i++)
        if (strcmp(plan->warnings[i].kind, kind) == 0) return true;
    return false;
}

static int probe_here(struct plan *plan)
{
    const struct run_options *run = &plan->options.run;
    struct probe_options options = {
        .directory = run->directory, .io_path = run->store.io_path, .seconds = 4};
    return probe_machine(&options, &plan->profile);
}

static int make_plan(struct plan *plan, struct workload *workload)
{
    const struct plan_options *options = &plan->options;
    profile_init(&plan->profile);
    /* Check the inputs and outputs first, so that a mistake fails before the long pass. */
    if (options->profile_path && profile_read(&plan->profile, options->profile_path) != CLI_OK)
        return CLI_FAILED;
    if (options->prices) profile_set_prices(&plan->profile, options->prices);
    plan_check_currency(plan);
    if (options->html_path && report_check_page(plan) != CLI_OK) return CLI_FAILED;
    if ((!options->profile_path || options->verifies) && !cli_scratch(options->run.directory))
        return CLI_FAILED;
    bool spools = options->verifies && options->run.trace.path;
    if (!workload_open(workload, &options->run,
                       spools ? cli_scratch(options->run.directory) : NULL))
        return CLI_FAILED;

    int status = plan_sample_workload(plan, workload);
    if (status == CLI_OK && !options->profile_path) status = probe_here(plan);
    if (status != CLI_OK) return status;
    plan_list_points(plan);
    return plan_advise(plan);
}

int plan_main(int argc, char **argv)
{
    static struct plan plan;
    struct workload workload = {0};
    plan_parse_flags(&plan.options, argc, argv);
    int status = make_plan(&plan, &workload);
    sample_free(&plan.sample);
    if (status == CLI_OK) {
        /* Print the plan even if its verification or its HTML page fails. */
        if (plan.options.verifies) status = plan_verify(&plan, &workload);
        cli_progress_end();
        if (plan.options.html_path && report_write_page(&plan) != CLI_OK) status = CLI_FAILED;
        if (!cli_json)
            report_print_text(&plan);
        else if (cli_print_json(report_json(&plan)) != CLI_OK)
            status = CLI_FAILED;
    }
    workload_close(&workload);
    json_decref(plan.measured);
    free(plan.points);
    while (plan.point_table_count > 0) free(plan.point_tables[--plan.point_table_count]);
    free(plan.point_tables);
    free(plan.tables);
    free(plan.sample.tables);
    return status;
}
