/* Accumulates the demo's scores, and prints them. */
#include "report.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static const double MIB = 1 << 20;

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void report_prediction(struct report *report, float probability, bool clicked)
{
    /* The square root spreads out the small probabilities, which dominate a click log. */
    report->scores[clicked][(size_t)(sqrtf(fminf(probability, 1)) * (SCORE_BINS - 1))]++;
    report->impressions++;
}

/* Returns the probability that a click scored above a non-click, or NaN until both have
 * occurred. */
static double auc(const struct report *report)
{
    double clicks = 0, others = 0, ordered_pairs = 0;
    for (size_t bin = 0; bin < SCORE_BINS; bin++) {
        double bin_others = (double)report->scores[0][bin];
        double bin_clicks = (double)report->scores[1][bin];
        ordered_pairs += bin_clicks * (others + bin_others / 2);
        clicks += bin_clicks;
        others += bin_others;
    }
    return clicks * others > 0 ? ordered_pairs / (clicks * others) : NAN;
}

void report_progress(struct report *report, uint64_t done, uint64_t total)
{
    double now_s = seconds_now();
    if (now_s - report->drawn_s < 0.1) return;
    report->drawn_s = now_s;
    if (!isatty(STDERR_FILENO)) return;
    fputc('\r', stderr);
    if (total > 0) {
        double share = fmin((double)done / (double)total, 1);
        fprintf(stderr, "[%-30.*s] %3.0f%%  ", (int)(share * 30), "##############################",
                100 * share);
    }
    fprintf(stderr, "%" PRIu64 " impressions  AUC %.4f\033[K", report->impressions, auc(report));
}

void report_training(const struct report *report)
{
    if (isatty(STDERR_FILENO)) fputs("\r\033[K", stderr);
    double elapsed_s = seconds_now() - report->start_s, area = auc(report);
    printf("Trained on %" PRIu64 " impressions in %.1f s (%.0f a second)\n", report->impressions,
           elapsed_s, (double)report->impressions / elapsed_s);
    if (isnan(area))
        puts("Progressive AUC is undefined, as all labels are the same");
    else
        printf("Progressive AUC %.4f (each impression scored before it was learned from)\n", area);
}

embtier_status report_tiers(embtier_store *store, embtier_table *table)
{
    embtier_stats stats;
    embtier_table_info info;
    embtier_status status = embtier_get_stats(store, &stats, sizeof stats);
    if (status == EMBTIER_OK) status = embtier_get_table_info(table, &info, sizeof info);
    if (status != EMBTIER_OK) return status;

    double percent = 100 / (double)stats.lookups;
    printf("\n  %-8s %12s %10s %14s %7s\n", "tier", "rows", "MiB", "hits", "share");
    for (embtier_tier which = EMBTIER_TIER_DRAM; which <= EMBTIER_TIER_SSD; which++) {
        embtier_tier_stats tier;
        status = embtier_get_tier_stats(store, which, &tier, sizeof tier);
        if (status == EMBTIER_NOT_FOUND) continue;
        if (status != EMBTIER_OK) return status;
        printf("  %-8s %12" PRIu64 " %10.1f %14" PRIu64 " %6.1f%%\n", tier.name, tier.rows,
               (double)tier.bytes / MIB, tier.hits, (double)tier.hits * percent);
    }
    printf("  %-32s %14" PRIu64 " %6.1f%%\n\n", "new ids", stats.absent,
           (double)stats.absent * percent);
    printf("Table: %" PRIu64 " rows, %.1f MiB, on a DRAM budget of %.1f MiB\n", info.rows,
           (double)(info.rows * (info.dim + info.slot_floats) * sizeof(float)) / MIB,
           (double)stats.dram_budget_bytes / MIB);
    printf("Paths: I/O %s%s, SIMD %s, policy %s, threads %" PRIu32 "\n", stats.io_path,
           stats.direct_io ? " with O_DIRECT" : "", stats.simd_path, stats.policy, stats.threads);
    return EMBTIER_OK;
}
