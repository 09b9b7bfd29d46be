/* The outcome of a case of tierbench compare, as JSON and as text. */
#include "report.h"

#include "tools/common/cli.h"

#include <math.h>
#include <string.h>

static double median_rate(const struct side_result *result, size_t rounds)
{
    double sorted[MAX_ROUNDS];
    memcpy(sorted, result->rates, rounds * sizeof *sorted);
    return quantile(sorted, rounds, 0.5);
}

static json_t *report_result(const struct side_result *result, size_t rounds)
{
    json_t *rates = json_array();
    for (size_t i = 0; i < rounds; i++) json_array_append_new(rates, json_real(result->rates[i]));
    return json_pack("{s:f, s:o, s:f, s:f, s:I, s:I}", "rate", median_rate(result, rounds), "rates",
                     rates, "seconds", result->seconds, "background_s", result->background_s,
                     "ram_bytes", (json_int_t)result->ram_bytes, "compactions",
                     (json_int_t)result->compactions);
}

static json_t *report_run(const struct run *run, const struct schedule *schedule)
{
    json_t *report = json_pack("{s:i, s:o}", "threads", (int)run->threads, "embtier",
                               report_result(&run->ours, schedule->rounds));
    if (run->reads > 0) {
        double rows = (double)run->rows_read, seconds = run->ours.seconds;
        json_object_set_new(report, "ssd_reads_per_s", json_real((double)run->reads / seconds));
        json_object_set_new(report, "ssd_rows_per_s", json_real(rows / seconds));
        json_object_set_new(report, "ssd_rows_per_id", json_real(rows / (double)run->ids));
    }
    if (schedule->alone) return report;
    double ratio =
        median_rate(&run->ours, schedule->rounds) / median_rate(&run->peer, schedule->rounds);
    json_object_set_new(report, "peer", report_result(&run->peer, schedule->rounds));
    json_object_set_new(report, "peer_setting", json_string(run->peer_setting));
    json_object_set_new(report, "ratio", json_real(ratio));
    /* A median hides a compaction that falls in only a few turns, so report the totals too. */
    if (run->peer.seconds > 0)
        json_object_set_new(report, "ratio_of_totals",
                            json_real(run->peer.seconds / run->ours.seconds));
    return report;
}

static double number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static const char *text(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

json_t *report_case(const char *name, const char *peer, const char *unit, double target,
                    const struct schedule *schedule)
{
    json_t *runs = json_array();
    double ratio = INFINITY;
    for (size_t i = 0; i < schedule->run_count; i++) {
        json_t *run = report_run(&schedule->runs[i], schedule);
        ratio = fmin(ratio, number(run, "ratio"));
        json_array_append_new(runs, run);
    }
    return json_pack("{s:s, s:s?, s:o?, s:f, s:o?, s:s, s:o}", "name", name, "peer", peer, "ratio",
                     peer ? json_real(ratio) : NULL, "target", target, "met",
                     peer ? json_boolean(ratio >= target) : NULL, "unit", unit, "runs", runs);
}

static void print_result(const char *name, const json_t *result, const char *unit)
{
    double low = INFINITY, high = 0;
    const json_t *rates = json_object_get(result, "rates");
    for (size_t i = 0; i < json_array_size(rates); i++) {
        low = fmin(low, json_number_value(json_array_get(rates, i)));
        high = fmax(high, json_number_value(json_array_get(rates, i)));
    }
    printf("    %-10s %8.3fM %s (%.3f to %.3f)", name, number(result, "rate") / 1e6, unit,
           low / 1e6, high / 1e6);
    if (number(result, "ram_bytes") > 0)
        printf(", %s RAM", cli_bytes((uint64_t)number(result, "ram_bytes")).text);
    if (number(result, "background_s") > 0)
        printf(", %.0f compactions, %.0f%% settling", number(result, "compactions"),
               100 * number(result, "background_s") / number(result, "seconds"));
}

static void print_run(const json_t *run, const char *peer, const char *unit)
{
    printf("  %.0f thread%s", number(run, "threads"), number(run, "threads") == 1 ? "" : "s");
    if (peer) printf(": %.2fx", number(run, "ratio"));
    if (number(run, "ratio_of_totals") > 0)
        printf(" (%.2fx by total time)", number(run, "ratio_of_totals"));
    printf("\n");
    print_result("embtier", json_object_get(run, "embtier"), unit);
    if (number(run, "ssd_rows_per_s") > 0)
        printf("; SSD: %.0fK reads/s, %.0fK rows/s, %.1f%% of ids",
               number(run, "ssd_reads_per_s") / 1e3, number(run, "ssd_rows_per_s") / 1e3,
               100 * number(run, "ssd_rows_per_id"));
    printf("\n");
    if (!peer) return;
    print_result(peer, json_object_get(run, "peer"), unit);
    printf("%s%s\n", *text(run, "peer_setting") ? "; " : "", text(run, "peer_setting"));
}

void report_print(const json_t *outcome)
{
    const char *peer = text(outcome, "peer");
    printf("\n%s", text(outcome, "name"));
    if (peer)
        printf(": %.2fx %s, %s the target of %gx", number(outcome, "ratio"), peer,
               json_is_true(json_object_get(outcome, "met")) ? "meets" : "misses",
               number(outcome, "target"));
    printf("\n");
    const json_t *runs = json_object_get(outcome, "runs");
    for (size_t i = 0; i < json_array_size(runs); i++)
        print_run(json_array_get(runs, i), peer, text(outcome, "unit"));
    fflush(stdout);
}
