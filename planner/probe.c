/* The experiments of tierbench probe. Each per-row cost is measured on narrow and on wide rows,
 * which separates its fixed part from its part per KiB. */
#include "probe.h"

#include "probe_rig.h"
#include "report.h"
#include "tools/workload/run_options.h"

#include <limits.h>
#include <math.h>
#include <sys/mman.h>

enum { NARROW, WIDE, WIDTHS };
static const uint32_t dims[WIDTHS] = {8, 128};

enum { BATCH_IDS = 4096, TIMINGS = 24 };

struct probe {
    const struct probe_options *options;
    struct profile *profile;
    char path[PATH_MAX];
};

static struct rig rig_of(const struct probe *probe, int width, uint64_t rows, uint64_t dram_bytes)
{
    struct rig rig = {
        .dim = dims[width], .rows = rows, .seconds = probe->options->seconds / TIMINGS};
    embtier_store_options_init(&rig.options, sizeof rig.options);
    rig.options.io_path = probe->options->io_path;
    rig.options.dram_bytes = dram_bytes;
    rig.options.threads = 1;
    return rig;
}

/* Fits a fixed cost and a cost per KiB to the two timings. floats is the number of floats that a
 * row has per weight. */
static void set_row_ns(struct profile *profile, enum figure fixed, const double *ns, double floats)
{
    double narrow_kib = dims[NARROW] * floats / 256, wide_kib = dims[WIDE] * floats / 256;
    double per_kib = fmax((ns[WIDE] - ns[NARROW]) / (wide_kib - narrow_kib), 0);
    profile_set_measured(profile, fixed, ns[NARROW] - per_kib * narrow_kib);
    profile_set_measured(profile, fixed + 1, per_kib);
}

static bool probe_memory(const struct probe *probe)
{
    double lookup_ns[WIDTHS], dram_ns[WIDTHS], sum_ns[WIDTHS], update_ns[WIDTHS];
    for (int width = 0; width < WIDTHS; width++) {
        struct rig rig = rig_of(probe, width, 128 * MIB / (8 * dims[width] + 64), 160 * MIB);
        rig.optimizer = EMBTIER_ADAGRAD;
        struct timing near, far, few, many;
        bool ok = rig_open(&rig) && rig_time(&rig, BATCH_IDS, BATCH_IDS, false, &near) &&
                  rig_time(&rig, rig.rows, BATCH_IDS, false, &far) &&
                  rig_time(&rig, BATCH_IDS / 16, BATCH_IDS, true, &few) &&
                  rig_time(&rig, BATCH_IDS, BATCH_IDS, true, &many);
        rig_close(&rig);
        if (!ok) return false;
        lookup_ns[width] = near.seconds * 1e9 / BATCH_IDS;
        dram_ns[width] = far.seconds * 1e9 / BATCH_IDS - lookup_ns[width];
        update_ns[width] =
            fmax((many.seconds - few.seconds) * 1e9 / (many.distinct_ids - few.distinct_ids), 0);
        sum_ns[width] = (few.seconds * 1e9 - few.distinct_ids * update_ns[width]) / BATCH_IDS;
    }
    set_row_ns(probe->profile, LOOKUP_NS, lookup_ns, 1);
    set_row_ns(probe->profile, DRAM_NS, dram_ns, 1);
    set_row_ns(probe->profile, SUM_NS, sum_ns, 1);
    set_row_ns(probe->profile, UPDATE_NS, update_ns, 2);
    return true;
}

/* Measures the cost of page faults. In a virtual machine, recently freed pages can fault a hundred
 * times faster than others. A store meets both kinds, so this experiment runs first and averages
 * two rounds. */
static void probe_first_touch(struct profile *profile)
{
    size_t bytes = 128 * MIB;
    double seconds = 0;
    for (int round = 0; round < 2; round++) {
        volatile char *memory =
            mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED) return;
        madvise((void *)memory, bytes, MADV_HUGEPAGE);
        seconds -= cli_seconds();
        for (size_t i = 0; i < bytes; i += 4096) memory[i] = 1;
        seconds += cli_seconds();
        munmap((void *)memory, bytes);
    }
    profile_set_measured(profile, FIRST_TOUCH_NS_PER_KIB, seconds / 2 * 1e9 * 1024 / (double)bytes);
}

static bool probe_threads(const struct probe *probe)
{
    embtier_store_options defaults;
    embtier_store_options_init(&defaults, sizeof defaults);
    double seconds[2];
    for (int all = 0; defaults.threads > 1 && all < 2; all++) {
        struct rig rig = rig_of(probe, WIDE, 32768, 64 * MIB);
        if (all) rig.options.threads = defaults.threads;
        struct timing lookup, apply;
        bool ok = rig_open(&rig) && rig_time(&rig, rig.rows, BATCH_IDS, false, &lookup) &&
                  rig_time(&rig, rig.rows, BATCH_IDS, true, &apply);
        rig_close(&rig);
        if (!ok) return false;
        seconds[all] = lookup.seconds + apply.seconds;
        if (all)
            profile_set_measured(probe->profile, THREAD_GAIN,
                                 (seconds[0] / seconds[1] - 1) / (defaults.threads - 1));
    }
    return true;
}

/* Measures latency with single rows, bandwidth with batches so dense that whole files are read, and
 * IOPS with scattered rows. All threads issue the reads, so that the disk sets the limit if it can.
 */
static bool probe_ssd(const struct probe *probe)
{
    struct profile *profile = probe->profile;
    struct rig rig = rig_of(probe, WIDE, 1 << 19, 8 * MIB);
    embtier_store_options defaults;
    embtier_store_options_init(&defaults, sizeof defaults);
    rig.options.path = probe->path;
    rig.options.threads = defaults.threads;
    struct timing single, dense, apart;
    embtier_stats stats;
    bool ok = rig_open(&rig) && rig_time(&rig, rig.rows, 1, false, &single) &&
              rig_time(&rig, rig.rows, rig.rows / 4, false, &dense);
    rig.seconds *= 6;
    ok = ok && rig_time(&rig, rig.rows, 2048, false, &apart);
    if (ok && embtier_get_stats(rig.store, &stats, sizeof stats) == EMBTIER_OK && !stats.direct_io)
        cli_note("this file system refuses O_DIRECT, so the probe timed the page cache; name "
                 "another disk with --dir");
    rig_close(&rig);
    if (!ok) return false;
    profile_set_measured(profile, SSD_WRITE_MB_PER_S, rig.loaded_bytes / rig.load_s / 1e6);
    profile_set_measured(profile, SSD_LATENCY_US, single.ssd_seconds / single.waits * 1e6);
    profile_set_measured(profile, SSD_READ_MB_PER_S, dense.bytes_read / dense.ssd_seconds / 1e6);
    double request_s =
        fmax(apart.ssd_seconds -
                 profile_read_seconds(profile, apart.waits, 0,
                                      apart.bytes_read - apart.requests * SSD_PAGE_BYTES, 1),
             apart.ssd_seconds / 2) /
        apart.requests;
    profile_set_measured(profile, SSD_READS_PER_S, 1 / request_s);
    profile_set_measured(profile, READ_REQUEST_NS,
                         fmin(apart.system_seconds / apart.requests,
                              request_s * profile_speedup(profile, defaults.threads)) *
                             1e9);
    return true;
}

/* Measures the CPU cost of misses and writes, on tables so small that I/O is the lesser part of a
 * batch. */
static bool probe_misses(const struct probe *probe)
{
    struct profile *profile = probe->profile;
    double miss_ns[WIDTHS], write_ns[WIDTHS];
    for (int width = 0; width < WIDTHS; width++) {
        struct rig rig = rig_of(probe, width, width == WIDE ? 16384 : 65536,
                                width == WIDE ? 3 * MIB : 3 * MIB / 2);
        rig.options.path = probe->path;
        struct timing timing;
        bool ok = rig_open(&rig) && rig_time(&rig, rig.rows, BATCH_IDS, false, &timing);
        rig_close(&rig);
        if (!ok) return false;
        double cpu_s =
            fmax(timing.seconds - profile_read_seconds(profile, timing.waits, timing.requests,
                                                       timing.bytes_read, 1),
                 timing.seconds - timing.ssd_seconds);
        miss_ns[width] =
            (cpu_s * 1e9 - BATCH_IDS * profile_row_ns(profile, LOOKUP_NS, 4.0 * dims[width])) /
            timing.misses;
        write_ns[width] = rig.load_cpu_s * 1e9 / (double)rig.rows / 2;
    }
    set_row_ns(profile, MISS_NS, miss_ns, 1);
    set_row_ns(profile, WRITE_NS, write_ns, 1);
    return true;
}

int probe_machine(const struct probe_options *options, struct profile *profile)
{
    struct probe probe = {.options = options, .profile = profile};
    const char *scratch = cli_scratch(options->directory);
    if (!scratch) return CLI_FAILED;
    snprintf(probe.path, sizeof probe.path, "%s/probe", scratch);
    cli_progress_wait("Probing");
    probe_first_touch(profile);
    bool ok =
        probe_memory(&probe) && probe_threads(&probe) && probe_ssd(&probe) && probe_misses(&probe);
    cli_progress_end();
    return ok ? CLI_OK : CLI_FAILED;
}

int probe_main(int argc, char **argv)
{
    struct probe_options options = {.seconds = 8};
    int io_path = 0;
    const struct cli_flag flags[] = {
        {"dir", "DIR", "on the disk to measure (default: the current one); it needs 300 MiB",
         .text = &options.directory},
        {"io-path", "P", "{list}", .listed_default = "auto",
         .choices = embtier_names(EMBTIER_LIST_IO_PATHS), .choice = &io_path},
        {"seconds", "S", "of timed calls (default 8)", .real = &options.seconds, .min = 0.01,
         .max = 3600},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "[FLAGS]",
        .about = "Measures this machine's CPU, memory and disk through the engine. With --json it\n"
                 "prints the profile that 'tierbench plan --profile' reads, which you may edit.",
        .examples = "  tierbench probe --dir /mnt/nvme --json > server.json\n",
        .flags = flags};
    cli_parse(&usage, argc, argv);
    options.io_path = (embtier_io_path)io_path;
    struct profile profile;
    profile_init(&profile);
    if (probe_machine(&options, &profile) != CLI_OK) return CLI_FAILED;
    if (cli_json) return cli_print_json(profile_json(&profile));
    report_print_profile(&profile);
    return CLI_OK;
}
