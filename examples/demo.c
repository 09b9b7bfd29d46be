/* Train a factorization machine on a table far larger than its DRAM budget, then reopen the store
 * and check its rows. A step is one lookup, the model's own arithmetic, and one apply. */
#include "clicks.h"
#include "flags.h"
#include "report.h"

#include <embtier.h>
#include <errno.h>
#include <ftw.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

/* An id's row is its linear weight, then DIM - 1 factors. */
enum { DIM = 32, BATCH = 32, BATCH_KEYS = BATCH * FIELDS };

/* There are 19 pairs of fields per field. At full weight the pairs would swamp the linear terms,
 * and overfit. */
static const float PAIR_WEIGHT = 0.1F;

static embtier_store *store;
static struct clicks clicks;
static char store_path[PATH_MAX];
static volatile sig_atomic_t interrupted;

static _Noreturn void die(const char *message)
{
    fprintf(stderr, "\ndemo: %s\n", message);
    exit(1);
}

static void check(embtier_status status)
{
    if (status != EMBTIER_OK) die(embtier_last_error());
    if (interrupted) die("interrupted");
}

/* The logit is the sum of the linear weights, and of the dot product of each pair's factors. */
static float predict(float rows[FIELDS][DIM], float sums_out[DIM])
{
    float squares[DIM] = {0};
    memset(sums_out, 0, DIM * sizeof(float));
    for (size_t field = 0; field < FIELDS; field++)
        for (size_t j = 0; j < DIM; j++) {
            sums_out[j] += rows[field][j];
            squares[j] += rows[field][j] * rows[field][j];
        }
    float pairs = 0;
    for (size_t j = 1; j < DIM; j++) pairs += (sums_out[j] * sums_out[j] - squares[j]) / 2;
    return 1 / (1 + expf(-sums_out[0] - PAIR_WEIGHT * pairs));
}

/* Replaces each row with the gradient of the log loss. error is the prediction minus the label. */
static void backpropagate(float rows[FIELDS][DIM], const float sums[DIM], float error)
{
    for (size_t field = 0; field < FIELDS; field++) {
        for (size_t j = 0; j < DIM; j++)
            rows[field][j] = error * PAIR_WEIGHT * (sums[j] - rows[field][j]);
        rows[field][0] = error;
    }
}

static void train(embtier_table *table)
{
    static struct report report;
    static int64_t keys[BATCH_KEYS];
    static float rows[BATCH][FIELDS][DIM];
    bool clicked[BATCH];
    report.start_s = seconds_now();
    for (size_t count = BATCH; count == BATCH;) {
        count = 0;
        while (count < BATCH && clicks_next(&clicks, &keys[count * FIELDS], &clicked[count]))
            count++;
        if (clicks.failed) exit(1);

        check(embtier_lookup(table, keys, count * FIELDS, rows, NULL));
        for (size_t i = 0; i < count; i++) {
            float sums[DIM], probability = predict(rows[i], sums);
            report_prediction(&report, probability, clicked[i]);
            backpropagate(rows[i], sums, probability - (float)clicked[i]);
        }
        check(embtier_apply(table, keys, count * FIELDS, (const float *)rows, NULL));
        report_progress(&report, clicks.done, clicks.total);
    }
    if (report.impressions == 0) die("the file has no impressions");
    report_training(&report);
}

static embtier_table *create_table(void)
{
    embtier_optimizer adagrad;
    embtier_optimizer_init(&adagrad, sizeof adagrad, EMBTIER_ADAGRAD);
    adagrad.lr = 0.06;
    adagrad.initial_accumulator = 1; /* This keeps the first update of a rare id small. */

    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.dim = DIM;
    options.optimizer = &adagrad;
    options.max_batch = BATCH_KEYS;

    embtier_table *table;
    check(embtier_table_create(store, "ids", &options, &table));
    return table;
}

/* Returns a digest of every key, weight and Adagrad slot. It is a sum because a scan's order is
 * unspecified. */
static uint64_t digest_rows(embtier_table *table)
{
    static int64_t keys[BATCH_KEYS];
    static float weights[BATCH_KEYS][DIM], slots[BATCH_KEYS][DIM];
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.slots = (float *)slots;

    embtier_scan *scan;
    uint64_t digest = 0;
    check(embtier_scan_open(table, &scan));
    for (size_t count = 1; count > 0;) {
        check(embtier_scan_next(scan, BATCH_KEYS, keys, weights, &count, &options));
        for (size_t i = 0; i < count; i++) {
            int64_t parts[] = {keys[i], embtier_hash_text((char *)weights[i], sizeof weights[i]),
                               embtier_hash_text((char *)slots[i], sizeof slots[i])};
            digest += (uint64_t)embtier_hash_text((char *)parts, sizeof parts);
        }
    }
    embtier_scan_close(scan);
    return digest;
}

static void reopen_and_compare(const embtier_store_options *options, uint64_t digest)
{
    embtier_status status = embtier_close(store); /* This commits, and frees even if that fails. */
    store = NULL;
    check(status);

    double start_s = seconds_now();
    embtier_table *table;
    check(embtier_open(options, &store));
    double open_s = seconds_now() - start_s;
    check(embtier_table_open(store, "ids", &table));
    if (digest_rows(table) != digest) die("the rows changed across the reopen");
    printf("Reopened in %.2f s: every row is bit-identical\n", open_s);
}

/* Returns the user's DRAM budget or, by default, a small fraction of what the table will need. */
static uint64_t choose_dram_bytes(const struct flags *flags)
{
    const uint64_t mib = 1 << 20, usual = 32 * mib, share_of_file = clicks.total / 16;
    if (flags->dram_bytes > 0) return flags->dram_bytes;
    if (flags->memory_only) return 4096 * mib;
    if (!flags->data || clicks.total == 0 || share_of_file > usual) return usual;
    return share_of_file > EMBTIER_MIN_DRAM_BYTES ? share_of_file : EMBTIER_MIN_DRAM_BYTES;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static void clean_up(void)
{
    clicks_close(&clicks);
    embtier_abandon(store);
    if (store_path[0]) nftw(store_path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void on_signal(int number)
{
    interrupted = number;
}

/* Creates a directory that is removed when the program ends or is interrupted. */
static const char *make_store_directory(const char *parent)
{
    snprintf(store_path, sizeof store_path, "%s/embtier-demo-XXXXXX", parent);
    const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal}, NULL);
    if (mkdtemp(store_path)) return store_path;
    fprintf(stderr, "demo: cannot make a directory in %s: %s\n", parent, strerror(errno));
    store_path[0] = '\0';
    exit(1);
}

int main(int argc, char **argv)
{
    struct flags flags = flags_parse(argc, argv);
    atexit(clean_up);
    if (!clicks_open(&clicks, flags.data, flags.impressions)) return 1;
    printf("Training a factorization machine on %s\n", flags.data ? flags.data : "made-up clicks");
    fflush(stdout);

    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = flags.memory_only ? NULL : make_store_directory(flags.dir);
    options.dram_bytes = choose_dram_bytes(&flags);
    check(embtier_open(&options, &store));

    embtier_table *table = create_table();
    train(table);
    check(report_tiers(store, table));

    uint64_t digest = digest_rows(table);
    printf("Digest of the rows: %016" PRIx64 "\n", digest);
    if (options.path) reopen_and_compare(&options, digest);
    return 0;
}
