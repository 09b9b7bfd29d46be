/* Renders a plan as text, as JSON and as an HTML page. */
#ifndef EMBTIER_PLANNER_REPORT_H
#define EMBTIER_PLANNER_REPORT_H

#include "plan.h"

/* ---- report.c: content that the text and the page share ---- */

enum { MAX_CELLS = 20, VERIFIED_FIGURES = 4 };

struct table_row {
    size_t count;
    const char *titles[MAX_CELLS];
    struct cli_number cells[MAX_CELLS];
};

struct sentence {
    char text[SENTENCE_BYTES];
};

/* Returns a point's row of the table. A tier that no point has gets no column. */
struct table_row report_point_row(const struct plan *plan, const struct point *point);
/* Returns a row that compares one prediction for the best point with what --verify measured. */
struct table_row report_verified_row(const struct plan *plan, size_t figure);
extern const char report_legend[];

struct sentence report_workload(const struct plan *plan);
struct sentence report_sources(const struct plan *plan);
/* The next four sentences describe the best point. */
struct sentence report_outcome(const struct plan *plan);
struct sentence report_purchase(const struct plan *plan);
struct sentence report_flags(const struct plan *plan);
struct sentence report_python(const struct plan *plan);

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
