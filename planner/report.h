/* A plan as text, as JSON and as a page. */
#ifndef EMBTIER_PLANNER_REPORT_H
#define EMBTIER_PLANNER_REPORT_H

#include "plan.h"

/* ---- report.c: what the text and the page both say ---- */

enum { MAX_CELLS = 20, VERIFIED_FIGURES = 4 };

struct table_row {
    size_t count;
    const char *titles[MAX_CELLS];
    struct cli_number cells[MAX_CELLS];
};

struct sentence {
    char text[SENTENCE_BYTES];
};

/* A tier that no candidate has gets no column. */
struct table_row report_point_row(const struct plan *plan, const struct point *point);
/* One figure of the best point, beside what --verify measured. */
struct table_row report_verified_row(const struct plan *plan, size_t figure);
extern const char report_legend[];

struct sentence report_workload(const struct plan *plan);
struct sentence report_sources(const struct plan *plan);
/* These are of the best point. */
struct sentence report_outcome(const struct plan *plan);
struct sentence report_purchase(const struct plan *plan);
struct sentence report_flags(const struct plan *plan);
struct sentence report_python(const struct plan *plan);

/* ---- report_text.c, report_json.c and report_page.c ---- */

void report_print_text(const struct plan *plan);
void report_print_profile(const struct profile *profile);
json_t *report_json(const struct plan *plan);
/* Refuse a page that cannot be written, or that would replace an input. */
int report_check_page(const struct plan *plan);
int report_write_page(const struct plan *plan);

/* ---- chart.c ---- */

enum chart { CHART_HIT_RATE, CHART_SPEED, CHART_COST, CHART_COUNT };

/* The points of one GPU and PMEM size: count of them from first, in each policy's list. */
void chart_write(FILE *page, const struct plan *plan, enum chart chart, size_t first, size_t count);

#endif
