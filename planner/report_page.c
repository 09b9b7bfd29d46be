/* Writes a plan as one self-contained HTML page, with no scripts. */
#include "report.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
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
    "body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; "
    "padding: 0 1rem; overflow-wrap: anywhere }\n"
    "h2 { font-size: 1.15rem; margin: 1.8rem 0 .4rem } .box h2 { margin-top: .8rem }\n"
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
    ".wide { overflow-x: auto } table { border-collapse: collapse; white-space: nowrap; "
    "font-variant-numeric: tabular-nums }\n"
    "th, td { text-align: right; padding: .15rem .7rem; border-bottom: 1px solid #8883 }\n"
    "</style>\n<h1>Capacity plan</h1>\n";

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

static void write_row(FILE *page, struct table_row row, size_t index, size_t count)
{
    if (index == 0) {
        fputs("<div class=\"wide\"><table>\n<tr>", page);
        for (size_t c = 0; c < row.count; c++) fprintf(page, "<th>%s</th>", row.titles[c]);
        fputs("</tr>\n", page);
    }
    fputs("<tr>", page);
    for (size_t c = 0; c < row.count; c++) fprintf(page, "<td>%s</td>", row.cells[c].text);
    fputs(index + 1 == count ? "</tr>\n</table></div>\n" : "</tr>\n", page);
}

static void write_choice(FILE *page, const struct plan *plan)
{
    if (plan->has_best) {
        fputs("<section class=\"box\"><h2>Recommendation</h2>\n", page);
        write_element(page, "strong", report_purchase(plan).text);
        write_element(page, "p", report_outcome(plan).text);
        write_element(page, "pre", report_flags(plan).text);
        write_element(page, "pre", report_python(plan).text);
    } else {
        fputs("<section class=\"box warning\"><h2>Nothing reaches the target</h2>\n", page);
        write_element(page, "p", plan->advice);
    }
    fputs("</section>\n", page);
    for (size_t i = 0; i < plan->warning_count; i++) {
        fputs("<section class=\"box warning\">", page);
        write_element(page, "p", plan->warnings[i].message);
        fputs("</section>\n", page);
    }
    write_element(page, "p", report_workload(plan).text);
    if (plan->measured) write_element(page, "h2", "Checked on the real engine");
    for (size_t figure = 0; plan->measured && figure < VERIFIED_FIGURES; figure++)
        write_row(page, report_verified_row(plan, figure), figure, VERIFIED_FIGURES);
}

static void write_charts(FILE *page, const struct plan *plan)
{
    size_t steps = plan_dram_count(plan);
    for (size_t first = 0; first < plan->size_count; first += steps) {
        const struct point *point = &plan->points[first];
        fputs("<h2>By DRAM size", page);
        if (point->gpu_bytes) fprintf(page, ", behind %s of GPU", cli_bytes(point->gpu_bytes).text);
        if (point->pmem_bytes)
            fprintf(page, ", over %s of PMEM", cli_bytes(point->pmem_bytes).text);
        fputs("</h2>\n<div class=\"charts\">\n", page);
        for (enum chart chart = 0; chart < CHART_COUNT; chart++)
            chart_write(page, plan, chart, first, steps);
        fputs("</div>\n", page);
    }
}

static void write_tables(FILE *page, const struct plan *plan)
{
    for (size_t i = 0; i < plan_point_count(plan); i++) {
        if (i % plan->size_count == 0)
            fprintf(page, "<h2>Policy %s</h2>\n", cli_policy_name(plan->points[i].policy));
        write_row(page, report_point_row(plan, &plan->points[i]), i % plan->size_count,
                  plan->size_count);
    }
    write_element(page, "p", report_legend);
    write_element(page, "h2", "Machine");
    write_element(page, "p", report_sources(plan).text);
    for (int figure = 0; figure < FIGURE_COUNT; figure++) {
        struct table_row row = {.count = 3, .titles = {"Figure", "Value", "Source"}};
        snprintf(row.cells[0].text, sizeof row.cells->text, "%s", figure_infos[figure].name);
        snprintf(row.cells[1].text, sizeof row.cells->text, "%.10g", plan->profile.values[figure]);
        snprintf(row.cells[2].text, sizeof row.cells->text, "%s",
                 profile_source(&plan->profile, figure));
        write_row(page, row, (size_t)figure, FIGURE_COUNT);
    }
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
    write_charts(page, plan);
    write_tables(page, plan);
    fputs("</html>\n", page);
    bool failed = ferror(page);
    return fclose(page) != 0 || failed ? fail_page(plan, errno) : CLI_OK;
}
