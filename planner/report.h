/* Renders a plan as text, as JSON and as an HTML page. */
#ifndef EMBTIER_PLANNER_REPORT_H
#define EMBTIER_PLANNER_REPORT_H

#include "plan.h"

/* ---- report_tables.c: the tables that the text and the page share ---- */

enum { MAX_CELLS = 16 };

struct table_row {
    const char *label; /* It may be a user's text. The titles and cells are not. */
    bool is_choice;
    size_t count;
    const char *titles[MAX_CELLS];
    struct cli_number cells[MAX_CELLS];
};

/* The caller frees rows. */
struct table {
    const char *label_title; /* NULL if the rows have no labels. */
    struct table_row *rows;
    size_t count;
};

/* Returns a policy's points, with the best one among them: their steady state and price, or else
 * the details of their replay. A tier that no point has gets no column. */
struct table report_points(const struct plan *plan, embtier_policy policy, bool in_detail);
extern const char report_legend[], report_details_legend[];
/* Returns a row for each of the plan's tables, at the best point. */
struct table report_tables(const struct plan *plan);
/* Compares the predictions for the best point with what --verify measured. */
struct table report_verified(const struct plan *plan);
struct table report_profile(const struct profile *profile);

/* ---- report.c: the sentences that all reports share ---- */

/* Returns the policy whose points a report shows first. */
static inline embtier_policy report_policy(const struct plan *plan)
{
    return plan->has_best ? plan->best.policy : plan->options.first_policy;
}

/* Returns the one sentence that a report opens with. */
struct sentence report_summary(const struct plan *plan);
struct sentence report_redis(const struct plan *plan);
struct sentence report_workload(const struct plan *plan);
struct sentence report_sources(const struct plan *plan);
/* The remaining sentences describe the best point. */
struct sentence report_outcome(const struct plan *plan);
struct sentence report_sizes(const struct plan *plan);
struct sentence report_publish(const struct plan *plan);
struct sentence report_flags(const struct plan *plan);
struct sentence report_python(const struct plan *plan);
struct sentence report_command(const struct plan *plan); /* The command that starts a server. */

/* ---- report_text.c, report_json.c and report_page.c ---- */

void report_print_text(const struct plan *plan);
void report_print_profile(const struct profile *profile);
json_t *report_json(const struct plan *plan);
/* Fails if the page cannot be written, or would replace an input file. */
int report_check_page(const struct plan *plan);
int report_write_page(const struct plan *plan);

/* ---- chart.c ---- */

enum chart { CHART_HIT_RATE, CHART_SPEED, CHART_COST, CHART_COUNT };

/* Draws the points of one GPU and PMEM size: count of them, starting at index first in each
 * policy's list. */
void chart_write(FILE *page, const struct plan *plan, enum chart chart, size_t first, size_t count);

#endif
