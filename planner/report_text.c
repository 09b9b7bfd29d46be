/* A plan and a profile in the terminal. */
#include "report.h"

#include <stdlib.h>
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

static void print_line(const int *widths, int label_width, const char *label,
                       const struct table_row *row, bool titles)
{
    if (label) {
        cli_print_text(stdout, label);
        printf("%*s", label_width - (int)strlen(label), "");
    }
    for (size_t c = 0; c < row->count; c++)
        printf("%*s", widths[c] + 2 * (c > 0 || label),
               titles ? row->titles[c] : row->cells[c].text);
    puts(row->is_choice && !titles ? "  <-" : "");
}

/* Prints a table and an empty line, and frees it. */
static void print_table(struct table table)
{
    int widths[MAX_CELLS] = {0};
    int label_width = table.label_title ? (int)strlen(table.label_title) : 0;
    for (const struct table_row *row = table.rows; row < table.rows + table.count; row++) {
        if (row->label) label_width = MAX(label_width, (int)strlen(row->label));
        for (size_t c = 0; c < row->count; c++)
            widths[c] =
                MAX(widths[c], (int)MAX(strlen(row->titles[c]), strlen(row->cells[c].text)));
    }
    print_line(widths, label_width, table.label_title, table.rows, true);
    for (const struct table_row *row = table.rows; row < table.rows + table.count; row++)
        print_line(widths, label_width, row->label, row, false);
    putchar('\n');
    free(table.rows);
}

static void print_choice(const struct plan *plan)
{
    bool serves = plan->options.serves;
    printf("%-*s%s\n", LABEL_COLUMNS, "Choose",
           (serves ? report_command(plan) : report_flags(plan)).text);
    if (!serves) printf("%-*s%s\n", LABEL_COLUMNS, "", report_python(plan).text);
    print_paragraph("Why", report_outcome(plan).text);
    print_paragraph("Sizes", report_sizes(plan).text);
    if (serves) print_paragraph("Publishing", report_publish(plan).text);
}

void report_print_text(const struct plan *plan)
{
    print_paragraph("Summary", report_summary(plan).text);
    if (plan->has_best)
        print_choice(plan);
    else
        print_paragraph("No choice", plan->advice.text);
    print_paragraph("Compared", report_redis(plan).text);
    for (size_t i = 0; i < plan->warning_count; i++)
        print_paragraph("Warning", plan->warnings[i].message);
    putchar('\n');
    print_paragraph("Workload", report_workload(plan).text);
    print_paragraph("Machine", report_sources(plan).text);
    print_paragraph("Policy", cli_policy_name(report_policy(plan)));
    putchar('\n');
    print_table(report_points(plan, report_policy(plan), false));
    if (plan->options.run.table_count > 1) print_table(report_tables(plan));
    if (plan->measured) print_table(report_verified(plan));
    print_paragraph("Columns", report_legend);
    print_paragraph("", "--html and --json have every policy, and more figures.");
}

void report_print_profile(const struct profile *profile)
{
    for (int figure = 0; figure < FIGURE_COUNT; figure++)
        printf("%-28s%12.10g  %s\n", figure_infos[figure].name, profile->values[figure],
               profile_source(profile, figure));
}
