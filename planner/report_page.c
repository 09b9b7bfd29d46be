/* Writes a plan as one self-contained HTML page, with no scripts. */
#include "report.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char head[] =
    "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src "
    "'unsafe-inline'\">\n"
    "<title>embtier capacity plan</title>\n<style>\n"
    ":root { color-scheme: light dark }\n"
    "body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 1.5rem auto; "
    "padding: 0 1rem; overflow-wrap: anywhere }\n"
    "h1 { font-size: clamp(1.15rem, 3vw, 1.6rem); line-height: 1.35; font-weight: 600 }\n"
    "h2 { font-size: 1.1rem; margin: 1.6rem 0 .4rem } .note { opacity: .75; font-size: .9em }\n"
    "details { border-top: 1px solid #8884; padding: .6rem 0 }\n"
    "summary { cursor: pointer; font-weight: 600 }\n"
    ".box { border-left: 4px solid #2a9d5c; background: #2a9d5c18; padding: .1rem 1rem; "
    "margin: 1rem 0 }\n"
    ".warning { border-color: #d98a00; background: #d98a0018 }\n"
    "pre { background: #8882; padding: .5rem .8rem; white-space: pre-wrap }\n"
    ".charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(19rem, 1fr)); "
    "gap: 1rem }\n"
    "figure { margin: 0 } figcaption { font-weight: 600 } svg { width: 100% }\n"
    "svg text { font-size: 11px; fill: currentColor } .grid { stroke: #8884 }\n"
    ".line { fill: none; stroke: currentColor; stroke-width: 2 } circle { fill: currentColor }\n"
    ".best { fill: none; stroke: #2a9d5c; stroke-width: 2.5 }\n"
    ".lfu { color: #2b7bd6 } .lru { color: #d9660b; stroke-dasharray: 6 3 }\n"
    ".timestamp { color: #a455c9; stroke-dasharray: 2 3 }\n"
    ".wide { overflow-x: auto; margin: .5rem 0 } table { border-collapse: collapse; "
    "overflow-wrap: normal; font-variant-numeric: tabular-nums }\n"
    "th, td { text-align: right; padding: .2rem .7rem; border-bottom: 1px solid #8883 }\n"
    "td { white-space: nowrap } .named tr > :first-child { text-align: left; white-space: normal "
    "}\n"
    ".choice { background: #2a9d5c30; font-weight: 600 }\n"
    "@media (max-width: 36rem) { table { font-size: 11px } "
    "th, td { padding: .2rem; white-space: normal } }\n"
    "</style>\n";

/* Writes an element with its text escaped, because some sentences name the user's files and
 * columns. */
static void write_element(FILE *page, const char *tag, const char *text)
{
    json_t *valid = cli_json_text(text);
    fprintf(page, "<%s>", tag);
    for (const char *c = json_string_value(valid); c && *c; c++)
        if (strchr("<>&\"", *c))
            fprintf(page, "&#%d;", *c);
        else
            fputc(*c, page);
    fprintf(page, "</%s>\n", tag);
    json_decref(valid);
}

/* Writes a table, and frees it. */
static void write_table(FILE *page, struct table table)
{
    fprintf(page, "<div class=\"wide%s\"><table>\n<tr>", table.label_title ? " named" : "");
    if (table.label_title) write_element(page, "th", table.label_title);
    for (size_t c = 0; c < table.rows->count; c++) write_element(page, "th", table.rows->titles[c]);
    for (const struct table_row *row = table.rows; row < table.rows + table.count; row++) {
        fputs(row->is_choice ? "</tr><tr class=\"choice\">" : "</tr><tr>", page);
        if (row->label) write_element(page, "td", row->label);
        for (size_t c = 0; c < row->count; c++) write_element(page, "td", row->cells[c].text);
    }
    fputs("</tr></table></div>\n", page);
    free(table.rows);
}

/* Writes what the page shows before anything is unfolded. */
static void write_choice(FILE *page, const struct plan *plan)
{
    write_element(page, "h1", report_summary(plan).text);
    fputs(plan->has_best ? "<section class=\"box\">" : "<section class=\"box warning\">", page);
    write_element(page, "p", plan->has_best ? report_outcome(plan).text : plan->advice.text);
    if (plan->has_best && plan->options.serves) write_element(page, "p", report_publish(plan).text);
    write_element(page, "p", report_redis(plan).text);
    fputs("</section>\n", page);
    for (size_t i = 0; i < plan->warning_count; i++) {
        fputs("<section class=\"box warning\">", page);
        write_element(page, "p", plan->warnings[i].message);
        fputs("</section>\n", page);
    }
    struct sentence title = {{0}};
    sentence_append(&title, "What each size of cache gives, with prices in %s",
                    plan->options.currency);
    write_element(page, "h2", title.text);
    write_table(page, report_points(plan, report_policy(plan), false));
    fprintf(page, "<p class=\"note\">%s%s The eviction policy is %s.</p>\n",
            plan->has_best ? "The marked row is the choice. " : "", report_legend,
            cli_policy_name(report_policy(plan)));
}

static void write_setup(FILE *page, const struct plan *plan)
{
    write_element(page, "pre",
                  (plan->options.serves ? report_command(plan) : report_flags(plan)).text);
    if (!plan->options.serves) write_element(page, "pre", report_python(plan).text);
    write_element(page, "p", report_sizes(plan).text);
}

static void write_workload(FILE *page, const struct plan *plan)
{
    write_element(page, "p", report_workload(plan).text);
    if (plan->options.run.table_count > 1) write_table(page, report_tables(plan));
}

static void write_verified(FILE *page, const struct plan *plan)
{
    write_table(page, report_verified(plan));
}

static void write_charts(FILE *page, const struct plan *plan)
{
    size_t steps = plan_dram_count(plan);
    for (size_t first = 0; first < plan->size_count; first += steps) {
        const struct point *point = &plan->points[first];
        fputs("<h2>By the size of the cache", page);
        if (point->gpu_bytes) fprintf(page, ", behind %s of GPU", cli_bytes(point->gpu_bytes).text);
        if (point->pmem_bytes)
            fprintf(page, ", over %s of PMEM", cli_bytes(point->pmem_bytes).text);
        fputs("</h2>\n<div class=\"charts\">\n", page);
        for (enum chart chart = 0; chart < CHART_COUNT; chart++)
            chart_write(page, plan, chart, first, steps);
        fputs("</div>\n", page);
    }
}

static void write_policies(FILE *page, const struct plan *plan)
{
    write_element(page, "p", report_details_legend);
    for (size_t p = 0; p < plan->options.policy_count; p++) {
        embtier_policy policy = (embtier_policy)(plan->options.first_policy + p);
        fprintf(page, "<h2>Policy %s</h2>\n", cli_policy_name(policy));
        if (policy != report_policy(plan)) write_table(page, report_points(plan, policy, false));
        write_table(page, report_points(plan, policy, true));
    }
}

static void write_machine(FILE *page, const struct plan *plan)
{
    write_element(page, "p", report_sources(plan).text);
    write_table(page, report_profile(&plan->profile));
}

static void write_folded(FILE *page, const struct plan *plan, const char *title,
                         void (*write_body)(FILE *, const struct plan *))
{
    fprintf(page, "<details><summary>%s</summary>\n", title);
    write_body(page, plan);
    fputs("</details>\n", page);
}

static int fail_page(const struct plan *plan, int error)
{
    return cli_fail("cannot write the page '%s': %s", plan->options.html_path, strerror(error));
}

static bool is_file(const char *path, const struct stat *file)
{
    struct stat other;
    return path && stat(strcmp(path, "-") ? path : "/dev/stdin", &other) == 0 &&
           other.st_dev == file->st_dev && other.st_ino == file->st_ino;
}

int report_check_page(const struct plan *plan)
{
    const char *path = plan->options.html_path;
    struct stat file;
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    if (stat(path, &file) != 0)
        return *path && errno == ENOENT && access(dirname(copy), W_OK) == 0
                   ? CLI_OK
                   : fail_page(plan, errno);
    if (S_ISDIR(file.st_mode)) return fail_page(plan, EISDIR);
    if (is_file(plan->options.run.trace.path, &file) || is_file(plan->options.profile_path, &file))
        return cli_fail("--html '%s' would replace one of the inputs; name another file", path);
    return access(path, W_OK) == 0 ? CLI_OK : fail_page(plan, errno);
}

int report_write_page(const struct plan *plan)
{
    FILE *page = fopen(plan->options.html_path, "we");
    if (!page) return fail_page(plan, errno);
    fputs(head, page);
    write_choice(page, plan);
    if (plan->has_best) write_folded(page, plan, "How to set it up", write_setup);
    write_folded(page, plan,
                 plan->options.run.table_count > 1 ? "The workload, and each table"
                                                   : "The workload",
                 write_workload);
    if (plan->measured) write_folded(page, plan, "Checked on the real engine", write_verified);
    write_folded(page, plan, "Charts", write_charts);
    write_folded(page, plan, "Every policy, in detail", write_policies);
    write_folded(page, plan, "The speeds and prices behind this plan", write_machine);
    fputs("</html>\n", page);
    bool failed = ferror(page);
    return fclose(page) != 0 || failed ? fail_page(plan, errno) : CLI_OK;
}
