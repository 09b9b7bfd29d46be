/* Draws one metric against DRAM size as SVG, with a line per policy and a ring at the best
 * point. */
#include "number_text.h"
#include "report.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 360, HEIGHT = 250, LEFT = 48, RIGHT = 332, TOP = 28, BOTTOM = 222, X_TICKS = 5 };
/* An entry of the legend is as wide as its name, plus a margin for its sample line and a gap. */
enum { LETTER_WIDTH = 6, LEGEND_MARGIN = 32 };

static const struct {
    const char *title;
    struct cli_number (*to_text)(double);
} charts[CHART_COUNT] = {[CHART_HIT_RATE] = {"Steady hit rate, at least", percent_text},
                         [CHART_SPEED] = {"Ids a second, at least", rate_text},
                         [CHART_COST] = {"Price", rate_text}};

struct axes {
    enum chart chart;
    double min_x, max_x, y_step, max_y;
};

static double value_of(const struct point *point, enum chart chart)
{
    const struct steady *low = &point->steady[OUTLOOK_LOW];
    return chart == CHART_HIT_RATE ? low->hit_rate
           : chart == CHART_SPEED  ? low->ids_per_s
                                   : low->price;
}

/* Sizes lie on a log scale. A size of 0 is drawn at half of a store's minimum. */
static double log_size(uint64_t bytes)
{
    return log2(fmax((double)bytes, EMBTIER_MIN_DRAM_BYTES / 2.0));
}

static double x_of(const struct axes *axes, uint64_t bytes)
{
    double span = axes->max_x - axes->min_x;
    return LEFT + (RIGHT - LEFT) * (span > 0 ? (log_size(bytes) - axes->min_x) / span : 0.5);
}

static double y_of(const struct axes *axes, double value)
{
    return BOTTOM - (BOTTOM - TOP) * value / axes->max_y;
}

/* All charts of one metric share a scale, whose step is 1, 2 or 5 times a power of ten. */
static void scale_values(struct axes *axes, const struct plan *plan)
{
    double max = plan->has_best ? value_of(&plan->best, axes->chart) : 0;
    for (size_t i = 0; i < plan_point_count(plan); i++)
        max = fmax(max, value_of(&plan->points[i], axes->chart));
    if (max == 0) max = 1;
    double power = pow(10, floor(log10(max / 5))), digit = max / 5 / power;
    axes->y_step = power * (digit <= 1 ? 1 : digit <= 2 ? 2 : digit <= 5 ? 5 : 10);
    axes->max_y = axes->y_step * ceil(max / axes->y_step);
}

static void write_axes(FILE *page, const struct axes *axes, const struct point *const *points,
                       size_t count)
{
    for (long step = 0; step <= lround(axes->max_y / axes->y_step); step++) {
        double value = (double)step * axes->y_step, y = y_of(axes, value);
        fprintf(page,
                "<path class=\"grid\" d=\"M%d %.1fH%d\"/><text x=\"%d\" y=\"%.1f\" "
                "text-anchor=\"end\">%s</text>\n",
                LEFT, y, RIGHT, LEFT - 6, y + 4, charts[axes->chart].to_text(value).text);
    }
    double free_from = 0;
    for (size_t i = 0; i < count; i++) {
        double x = x_of(axes, points[i]->dram_bytes);
        if (x < free_from) continue;
        fprintf(page,
                "<path class=\"grid\" d=\"M%.1f %dV%d\"/><text x=\"%.1f\" y=\"%d\" "
                "text-anchor=\"middle\">%s</text>\n",
                x, TOP, BOTTOM + 4, x, BOTTOM + 18, cli_bytes(points[i]->dram_bytes).text);
        free_from = x + (double)(RIGHT - LEFT) / X_TICKS;
    }
}

/* Draws one policy's line. points[i] + offset is that policy's point of the same size as
 * points[i]. */
static void write_line(FILE *page, const struct axes *axes, const struct point *const *points,
                       size_t count, size_t offset, int legend_x)
{
    const char *policy = cli_policy_name(points[0][offset].policy);
    fprintf(page,
            "<g class=\"%s\"><path class=\"line\" d=\"M%d 10h18\"/><text x=\"%d\" y=\"14\">%s"
            "</text>\n<polyline class=\"line\" points=\"",
            policy, legend_x, legend_x + 22, policy);
    for (size_t i = 0; i < count; i++)
        fprintf(page, "%.1f,%.1f ", x_of(axes, points[i]->dram_bytes),
                y_of(axes, value_of(points[i] + offset, axes->chart)));
    fputs("\"/>\n", page);
    for (size_t i = 0; i < count; i++) {
        double value = value_of(points[i] + offset, axes->chart);
        fprintf(page,
                "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"2.5\"><title>%s, %s: %s</title></circle>\n",
                x_of(axes, points[i]->dram_bytes), y_of(axes, value), policy,
                cli_bytes(points[i]->dram_bytes).text, charts[axes->chart].to_text(value).text);
    }
    fputs("</g>\n", page);
}

static int compare_dram(const void *a, const void *b)
{
    uint64_t first = (*(const struct point *const *)a)->dram_bytes,
             second = (*(const struct point *const *)b)->dram_bytes;
    return (first > second) - (first < second);
}

void chart_write(FILE *page, const struct plan *plan, enum chart chart, size_t first, size_t count)
{
    const struct point *points[MAX_LIST_SIZES] = {&plan->points[first]}, *best = &plan->best;
    for (size_t i = 0; i < count; i++) points[i] = &plan->points[first + i];
    qsort(points, count, sizeof(const struct point *), compare_dram);
    struct axes axes = {.chart = chart,
                        .min_x = log_size(points[0]->dram_bytes),
                        .max_x = log_size(points[count - 1]->dram_bytes)};
    scale_values(&axes, plan);
    fprintf(page,
            "<figure><figcaption>%s</figcaption>\n<svg viewBox=\"0 0 %d %d\" role=\"img\" "
            "aria-label=\"%s by the size of the cache\">\n",
            charts[chart].title, WIDTH, HEIGHT, charts[chart].title);
    write_axes(page, &axes, points, count);
    int legend_x = LEFT;
    for (size_t p = 0; p < plan->options.policy_count; p++) {
        write_line(page, &axes, points, count, p * plan->size_count, legend_x);
        const char *name = cli_policy_name(points[0][p * plan->size_count].policy);
        legend_x += LEGEND_MARGIN + LETTER_WIDTH * (int)strlen(name);
    }
    if (plan->has_best && best->gpu_bytes == points[0]->gpu_bytes &&
        best->pmem_bytes == points[0]->pmem_bytes)
        fprintf(page,
                "<circle class=\"best\" cx=\"%d\" cy=\"10\" r=\"5\"/><text x=\"%d\" y=\"14\">choice"
                "</text>\n<circle class=\"best\" cx=\"%.1f\" cy=\"%.1f\" r=\"7\"/>\n",
                RIGHT - 48, RIGHT - 38, x_of(&axes, best->dram_bytes),
                y_of(&axes, value_of(best, chart)));
    fputs("</svg></figure>\n", page);
}
