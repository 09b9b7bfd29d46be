/* A plan and a profile in the terminal. */
#include "report.h"

#include <string.h>
#include <sys/param.h>

enum { LABEL_COLUMNS = 12, TEXT_COLUMNS = 88 };

static void print_paragraph(const char *label, const char *text)
{
    do {
        size_t length = strlen(text);
        const char *gap = length > TEXT_COLUMNS ? memrchr(text, ' ', TEXT_COLUMNS) : NULL;
        if (length > TEXT_COLUMNS) length = gap ? (size_t)(gap - text) : strcspn(text, " ");
        char line[SENTENCE_BYTES];
        snprintf(line, sizeof line, "%.*s", (int)length, text);
        printf("%-*s", LABEL_COLUMNS, label);
        cli_print_text(stdout, line);
        putchar('\n');
        text += length + strspn(text + length, " ");
        label = "";
    } while (*text);
}

static void widen(int *widths, const struct table_row *row)
{
    for (size_t c = 0; c < row->count; c++)
        widths[c] = MAX(widths[c], (int)MAX(strlen(row->titles[c]), strlen(row->cells[c].text)));
}

static void print_row(const int *widths, const struct table_row *row, bool with_titles)
{
    for (int line = !with_titles; line < 2; line++) {
        for (size_t c = 0; c < row->count; c++)
            printf("%*s", widths[c] + 2 * (c > 0), line ? row->cells[c].text : row->titles[c]);
        putchar('\n');
    }
}

static void print_points(const struct plan *plan)
{
    int widths[MAX_CELLS] = {0};
    for (int prints = 0; prints < 2; prints++)
        for (size_t i = 0; i < plan_point_count(plan); i++) {
            struct table_row row = report_point_row(plan, &plan->points[i]);
            bool first = i % plan->size_count == 0;
            widen(widths, &row);
            if (prints && first) printf("\nPolicy %s\n", cli_policy_name(plan->points[i].policy));
            if (prints) print_row(widths, &row, first);
        }
}

void report_print_text(const struct plan *plan)
{
    print_paragraph("Workload", report_workload(plan).text);
    print_paragraph("Machine", report_sources(plan).text);
    print_points(plan);
    putchar('\n');
    print_paragraph("Columns", report_legend);
    putchar('\n');
    for (size_t i = 0; i < plan->warning_count; i++)
        print_paragraph("Warning", plan->warnings[i].message);
    if (plan->warning_count) putchar('\n');
    if (!plan->has_best) {
        print_paragraph("No choice", plan->advice);
        return;
    }
    printf("%-*s%s\n", LABEL_COLUMNS, "Choose", report_flags(plan).text);
    printf("%-*s%s\n", LABEL_COLUMNS, "", report_python(plan).text);
    print_paragraph("Why", report_outcome(plan).text);
    print_paragraph("Buy", report_purchase(plan).text);
    if (plan->measured) putchar('\n');
    for (size_t figure = 0; plan->measured && figure < VERIFIED_FIGURES; figure++) {
        struct table_row row = report_verified_row(plan, figure);
        print_row((int[MAX_CELLS]){9, 11, 11, 12}, &row, figure == 0);
    }
}

void report_print_profile(const struct profile *profile)
{
    for (int figure = 0; figure < FIGURE_COUNT; figure++)
        printf("%-28s%12.10g  %s\n", figure_infos[figure].name, profile->values[figure],
               profile_source(profile, figure));
}
