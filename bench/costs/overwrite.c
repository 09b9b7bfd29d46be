/* Measures space amplification and write amplification over a long run of overwrites. */
#include "bench/compare/ours.h"
#include "cases.h"

#include <fts.h>
#include <math.h>
#include <sys/stat.h>

struct disk_use {
    double bytes, largest_file_bytes;
};

/* Counts allocated blocks rather than file sizes, to include space reserved past a file's end. */
static struct disk_use measure(struct harness *harness)
{
    struct disk_use use = {0};
    FTS *walk = fts_open((char *[]){harness->ours.dir, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    for (FTSENT *entry; walk && (entry = fts_read(walk));) {
        if (entry->fts_info != FTS_F) continue;
        double bytes = 512.0 * (double)entry->fts_statp->st_blocks;
        use.bytes += bytes;
        use.largest_file_bytes = fmax(use.largest_file_bytes, bytes);
    }
    if (walk) fts_close(walk);
    if (use.bytes == 0) harness_ok(harness, NULL, "cannot measure the store's directory");
    return use;
}

static double written_over_dirty(embtier_stats from, embtier_stats to)
{
    return (double)(to.ssd_bytes_written - from.ssd_bytes_written) /
           (double)(to.dirty_bytes - from.dirty_bytes);
}

static bool overwrite(struct costs *costs, double exponent)
{
    enum { SPARE_SEGMENTS = 4, MAX_COMMITS_A_PASS = 100 };
    struct harness harness;
    costs_begin(costs, &harness, costs->shape.keys);
    struct side *ours = &harness.ours;
    harness_open(&harness, ours, (uint32_t)costs->threads);
    harness_load(&harness, ours);

    /* The cache absorbs writes to hot rows, so the run's length is measured in bytes that reach the
     * log. */
    uint64_t live_bytes = costs->shape.keys * costs->shape.dim * sizeof(float);
    uint64_t wanted = costs->passes * live_bytes, dirty = 0, commits = 0;
    embtier_stats start = ours_stats(ours->self), halfway = start, now = start;
    struct disk_use worst = {0}, last = {0};
    while (!harness.failed && dirty < wanted && commits < costs->passes * MAX_COMMITS_A_PASS) {
        harness_progress(&harness, "overwriting", dirty, wanted);
        if (dirty <= wanted / 2) halfway = now;
        harness_overwrite(&harness, ours, costs->shape.keys / 4, exponent);
        harness_flush(&harness, ours);
        commits++;
        last = measure(&harness);
        worst.bytes = fmax(worst.bytes, last.bytes);
        worst.largest_file_bytes = fmax(worst.largest_file_bytes, last.largest_file_bytes);
        now = ours_stats(ours->self);
        dirty = now.dirty_bytes - start.dirty_bytes;
    }
    harness_wait_idle(&harness, ours); /* Pending compaction counts as writes too. */
    now = ours_stats(ours->self);
    if (!costs_end(&harness)) return false;

    double live = (double)live_bytes;
    costs_figure(costs, "commits", (double)commits, 0);
    costs_figure(costs, "dirty_over_live", (double)dirty / live, 0);
    costs_figure(costs, "compacted_segments", (double)now.compacted_segments, 0);
    costs_figure(costs, "largest_file_bytes", worst.largest_file_bytes, 0);
    costs_figure(costs, "disk_over_live_last", last.bytes / live, 0);
    costs_figure(costs, "disk_over_live_worst", worst.bytes / live,
                 2 + SPARE_SEGMENTS * worst.largest_file_bytes / live);
    costs_figure(costs, "written_over_dirty", written_over_dirty(start, now), 2.5);
    costs_figure(costs, "written_over_dirty_second_half", written_over_dirty(halfway, now), 2.5);
    return true;
}

bool costs_overwrite_zipf(struct costs *costs)
{
    return overwrite(costs, costs->shape.zipf);
}

bool costs_overwrite_uniform(struct costs *costs)
{
    return overwrite(costs, 0);
}
