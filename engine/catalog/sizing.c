/* How many rows a budget holds, and the budget that some rows need. */
#include "engine/catalog/sizing.h"

#include <inttypes.h>
#include <math.h>

#include "engine/access/batch.h"
#include "engine/gpu/gpu_stage.h"
#include "tiers/ssd/packer.h"

/* Hashing spreads a batch unevenly, so a stripe is sized for its mean share plus this many standard
 * deviations. It gets more once in 30,000 batches, and then a few rows are read twice. */
#define DEVIATIONS 4.0

/* Returns the pages that each stripe needs for its share of a batch. */
static uint64_t pages_for_batch(struct cache_geometry geometry, uint32_t row_bytes,
                                uint64_t max_batch)
{
    double share = (double)max_batch / (1 << geometry.stripe_bits);
    uint64_t rows = min_u64((uint64_t)ceil(share + DEVIATIONS * sqrt(share)), max_batch);
    struct slab_shape shape = slab_shape(row_bytes, &geometry);
    return pages_needed(shape, geometry.page_shift, rows, LOAD_ROOMY);
}

static uint64_t batch_pages(struct cache_geometry geometry, const embtier_table *table)
{
    return table->max_batch ? pages_for_batch(geometry, table->layout.row_bytes, table->max_batch)
                            : 0;
}

/* The inverse of pages_for_batch: returns the largest batch that fits that many pages in each
 * stripe. */
static uint64_t batch_that_fits(struct cache_geometry geometry, const embtier_table *table,
                                uint32_t pages)
{
    struct slab_shape shape = slab_shape(table->layout.row_bytes, &geometry);
    uint64_t rows = pages_hold(shape, geometry.page_shift, pages, LOAD_ROOMY);
    double root = sqrt((double)rows + DEVIATIONS * DEVIATIONS / 4) - DEVIATIONS / 2;
    return geometry.stripe_bits
               ? max_u64(rows, (uint64_t)(root * root * (1 << geometry.stripe_bits)))
               : rows;
}

static uint64_t all_batch_pages(struct cache_geometry geometry, struct table_span kept,
                                struct table_span added)
{
    uint64_t pages = 0;
    for (size_t t = 0; t < kept.count; t++) pages += batch_pages(geometry, kept.tables[t]);
    for (size_t t = 0; t < added.count; t++) pages += batch_pages(geometry, added.tables[t]);
    return pages;
}

/* The first tier is DRAM, unless the store has only PMEM. */
static bool starts_in_pmem(const embtier_store_options *options)
{
    return options->dram_bytes == 0 && options->pmem_bytes > 0;
}

static uint32_t pages_in(struct cache_geometry geometry, bool pmem)
{
    return pmem ? geometry.pmem_pages : geometry.dram_pages;
}

/* Returns the geometry that the store would have with another budget for one tier. */
static struct cache_geometry geometry_with(embtier_store_options options, bool pmem, uint64_t bytes)
{
    *(pmem ? &options.pmem_bytes : &options.dram_bytes) = bytes;
    return geometry_make(&options);
}

/* Returns the next budget to try in a search for one to recommend: about 1.6% more, in whole
 * MiB. */
static uint64_t next_budget(uint64_t bytes)
{
    return round_up(bytes + max_u64(bytes / 64, 1), MIB);
}

/* Fails if a tier has a budget but cannot hold one slab of the table. Beside a larger tier, it
 * would otherwise go unused, silently. */
static embtier_status check_tier(const embtier_store_options *options,
                                 const struct table_definition *definition, bool pmem)
{
    uint64_t bytes = pmem ? options->pmem_bytes : options->dram_bytes, enough = bytes;
    uint32_t row_bytes = definition_row_layout(definition).row_bytes;
    for (struct cache_geometry trial = geometry_make(options);
         bytes && slab_shape(row_bytes, &trial).pages > pages_in(trial, pmem);)
        trial = geometry_with(*options, pmem, enough = next_budget(enough));
    if (enough == bytes) return EMBTIER_OK;
    const char *tier = pmem ? "pmem" : "dram";
    return fail(EMBTIER_FULL,
                "table '%s': %s = %s, split as finely as the larger tier, holds 0 rows of %u B; "
                "raise %s to at least %" PRIu64 " MiB, or make it 0",
                definition->name, tier, size_text(bytes).text, row_bytes, tier, enough / MIB);
}

static embtier_status check_tiers(const embtier_store_options *options,
                                  const struct table_definition *definition)
{
    if (options->pmem_bytes == 0) return EMBTIER_OK;
    embtier_status status = check_tier(options, definition, true);
    return status == EMBTIER_OK ? check_tier(options, definition, false) : status;
}

/* Checks that the GPU's budget holds a batch of every table. */
static embtier_status check_gpu(const embtier_store *store, struct table_span kept,
                                struct table_span added)
{
    uint64_t bytes = store->options.gpu_bytes, needed = 0;
    const embtier_table *largest = added.tables[0];
    for (size_t t = 0; t < kept.count; t++) needed += gpu_stage_min_bytes(kept.tables[t]);
    for (size_t t = 0; t < added.count; t++) {
        needed += gpu_stage_min_bytes(added.tables[t]);
        if (gpu_stage_min_bytes(added.tables[t]) > gpu_stage_min_bytes(largest))
            largest = added.tables[t];
    }
    if (needed <= bytes) return EMBTIER_OK;
    uint64_t others = needed - gpu_stage_min_bytes(largest);
    return fail(EMBTIER_FULL,
                "table '%s': gpu = %s holds %" PRIu64 " rows of %u B%s, but max_batch is %" PRIu64
                "; raise gpu to at least %" PRIu64 " MiB%s",
                largest->definition.name, size_text(bytes).text,
                gpu_stage_batch_that_fits(largest, bytes - min_u64(others, bytes)),
                largest->layout.row_bytes, others ? " beside the other tables' batches" : "",
                largest->max_batch, divide_up(needed, MIB),
                largest->max_batch ? ", or lower max_batch" : "");
}

embtier_status sizing_check_batches(const embtier_store *store, struct table_span kept,
                                    struct table_span added)
{
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < added.count && status == EMBTIER_OK; t++)
        status = check_tiers(&store->options, &added.tables[t]->definition);
    if (status != EMBTIER_OK || added.count == 0) return status;
    if (store->gpu_stage) return check_gpu(store, kept, added);
    struct cache_geometry geometry = store->geometry;
    bool pmem = starts_in_pmem(&store->options);
    uint64_t pages = all_batch_pages(geometry, kept, added), tier_pages = pages_in(geometry, pmem);
    if (pages <= tier_pages) return EMBTIER_OK;

    /* The rest builds the message, which names the largest added table and a budget that would
     * do. */
    const embtier_table *largest = added.tables[0];
    for (size_t t = 1; t < added.count; t++)
        if (batch_pages(geometry, added.tables[t]) > batch_pages(geometry, largest))
            largest = added.tables[t];
    uint64_t bytes = pmem ? store->options.pmem_bytes : store->options.dram_bytes;
    uint64_t others = pages - batch_pages(geometry, largest), enough = bytes;
    for (struct cache_geometry trial = geometry;
         all_batch_pages(trial, kept, added) > pages_in(trial, pmem) && enough < MAX_CACHE_BYTES;)
        trial = geometry_with(store->options, pmem, enough = next_budget(enough));
    const char *tier = pmem ? "pmem" : "dram";
    return fail(
        EMBTIER_FULL,
        "table '%s': %s = %s holds %" PRIu64 " rows of %u B%s, but max_batch is %" PRIu64
        "; raise %s to at least %" PRIu64 " MiB, or lower max_batch",
        largest->definition.name, tier, size_text(bytes).text,
        batch_that_fits(geometry, largest, (uint32_t)(tier_pages - min_u64(others, tier_pages))),
        largest->layout.row_bytes, others ? " beside the other tables' batches" : "",
        largest->max_batch, tier, enough / MIB);
}

/* Returns whether a DRAM budget of that many bytes lets the cache hold all the rows, and a
 * batch. */
static bool budget_suffices(const embtier_store_options *options,
                            const struct table_definition *definition, uint64_t rows,
                            uint64_t bytes)
{
    struct cache_geometry geometry = geometry_with(*options, false, bytes);
    uint32_t row_bytes = definition_row_layout(definition).row_bytes;
    struct slab_shape shape = slab_shape(row_bytes, &geometry);
    double held = (double)pages_hold(shape, geometry.page_shift,
                                     geometry.dram_pages + geometry.pmem_pages, LOAD_FULL);
    /* With nowhere to spill, the fullest stripe decides. */
    if (!options->path && geometry.stripe_bits)
        held = fmax(held - (DEVIATIONS + 1) * sqrt(held), 0);
    return (uint64_t)held << geometry.stripe_bits >= rows &&
           (options->gpu_bytes ||
            pages_for_batch(geometry, row_bytes, definition->max_batch) <= geometry.dram_pages);
}

embtier_status sizing_dram_for_rows(const embtier_store_options *options,
                                    const struct table_definition *definition, uint64_t rows,
                                    uint64_t *dram_bytes_out)
{
    uint64_t low = EMBTIER_MIN_DRAM_BYTES / PAGE_BYTES, high = MAX_CACHE_BYTES / PAGE_BYTES;
    if (!budget_suffices(options, definition, rows, MAX_CACHE_BYTES))
        return fail(EMBTIER_INVALID, "%" PRIu64 " rows of %u B need more than %s, the largest dram",
                    max_u64(rows, definition->max_batch),
                    definition_row_layout(definition).row_bytes, size_text(MAX_CACHE_BYTES).text);
    while (low < high) {
        uint64_t middle = (low + high) / 2;
        if (budget_suffices(options, definition, rows, middle * PAGE_BYTES))
            high = middle;
        else
            low = middle + 1;
    }
    *dram_bytes_out = low * PAGE_BYTES;
    return EMBTIER_OK;
}

/* Estimates the resident DRAM of a cache that fills that many pages of each stripe. Each stripe
 * fills from its own start. With huge pages, it also touches about half of one at each end. */
static uint64_t dram_touched(const embtier_store_options *options, struct cache_geometry geometry,
                             uint64_t pages)
{
    uint64_t stripe_bytes = pages << geometry.page_shift;
    if (pages_can_be_huge()) stripe_bytes += HUGE_PAGE_BYTES;
    uint64_t cache_bytes =
        options->dram_bytes - min_u64(geometry.buffer_bytes, options->dram_bytes);
    return min_u64(stripe_bytes << geometry.stripe_bits, cache_bytes);
}

uint64_t sizing_log_key_limit(const embtier_store_options *options, uint64_t rows)
{
    uint64_t threshold = options->pack_above_rows;
    if (rows <= threshold) return UINT64_MAX;
    return max_u64(rows / 7 + threshold / 6,
                   threshold - min_u64(threshold, 2 * (rows - threshold)));
}

/* Adds what the table takes on the SSD while it trains, and once it is packed for serving. It has
 * that share of all rows. */
static void describe_ssd(const embtier_store_options *options, struct row_layout row, uint64_t rows,
                         double share, embtier_sizing *sizing)
{
    enum { FOOTER_BYTES_PER_RECORD = 12, SLACK_SEGMENTS = 3, TRAINED_SPREAD = (1 << 24) - 1 };
    const struct packed served = {.kind = SEGMENT_HASHED}, dense = {.kind = SEGMENT_DENSE};
    const struct packed trained = {.kind = SEGMENT_HASHED,
                                   .has_state = true,
                                   .high = {TRAINED_SPREAD, TRAINED_SPREAD, UINT16_MAX}};
    uint64_t logged = min_u64(rows, sizing_log_key_limit(options, rows));
    /* A key that is in the log leaves a dead record in the base, until its range is packed. */
    uint64_t in_base = logged < rows ? rows : 0,
             base_bytes = packed_usual_bytes(&trained, row, in_base);
    uint64_t log_bytes = logged * (row.record_bytes + FOOTER_BYTES_PER_RECORD);
    uint64_t live_bytes = log_bytes + packed_usual_bytes(&trained, row, rows - logged);
    uint64_t segment_bytes =
        options->segment_bytes ? options->segment_bytes : segment_bytes_for(live_bytes);
    sizing->logged_rows += logged;
    sizing->ssd_index_bytes +=
        ssd_usual_index_bytes(logged) + packed_usual_ram_bytes(&trained, in_base);
    sizing->disk_bytes += live_bytes / 100 * COMMIT_PERCENT + SLACK_SEGMENTS * segment_bytes;
    if (in_base) {
        /* Tables pack one at a time. */
        uint64_t ram_bytes = packer_usual_bytes(row, logged, segment_bytes);
        sizing->packing_ram_bytes = max_u64(sizing->packing_ram_bytes, ram_bytes);
        /* The whole base is rewritten once for every twice the log's limit of keys. */
        uint64_t write_bytes = base_bytes / max_u64(2 * logged, 1);
        /* The rows of a large range also go through the sort's temporary files. */
        if (2 * logged / SSD_PARTITIONS * row.record_bytes > ram_bytes)
            write_bytes += row.record_bytes;
        sizing->packing_write_bytes += (uint64_t)(share * (double)write_bytes);
    }
    sizing->packed_index_bytes += packed_usual_ram_bytes(&served, rows);
    sizing->packed_disk_bytes += packed_usual_bytes(&served, row, rows);
    sizing->dense_index_bytes += packed_usual_ram_bytes(&dense, rows);
    sizing->dense_disk_bytes += packed_usual_bytes(&dense, row, rows);
}

embtier_status sizing_describe(const embtier_store_options *options,
                               const struct table_definition *definitions, const uint64_t *rows,
                               size_t table_count, embtier_sizing *sizing_out)
{
    struct cache_geometry geometry = geometry_make(options);
    uint64_t all_rows = 0, batch_pages = 0, batch_gpu_bytes = 0, filled_pages = 0;
    for (size_t t = 0; t < table_count; t++) all_rows += max_u64(rows[t], 1);
    /* These are means over all rows. A row's room is the share of the host's cache that it takes.
     */
    double stored_bytes = 0, row_bytes = 0, set_bytes = 0, room = 0, dram_share = 0;
    *sizing_out = (embtier_sizing){.stripes = 1u << geometry.stripe_bits,
                                   .keys_per_thread = MIN_CHUNK_KEYS,
                                   .reads_per_thread = IO_REQUESTS_PER_THREAD,
                                   .max_read_bytes = SSD_MAX_READ_BYTES};
    for (size_t t = 0; t < table_count; t++) {
        const struct table_definition *definition = &definitions[t];
        struct row_layout layout = definition_row_layout(definition);
        embtier_status status = check_tiers(options, definition);
        if (status != EMBTIER_OK) return status;
        double share = (double)max_u64(rows[t], 1) / (double)all_rows;
        struct filling full = cache_filling(&geometry, layout.row_bytes, UINT64_MAX);
        stored_bytes += share * row_format(definition->row_type, definition->dim).stored_bytes;
        row_bytes += share * layout.row_bytes;
        set_bytes += share * (double)gpu_set_bytes(layout.row_bytes);
        room += share / fmax((double)full.rows, 0.1);
        dram_share += share * (double)full.dram_rows / fmax((double)full.rows, 1);
        filled_pages += cache_filling(&geometry, layout.row_bytes,
                                      divide_up(rows[t], 1 << geometry.stripe_bits))
                            .pages;
        batch_pages += pages_for_batch(geometry, layout.row_bytes, definition->max_batch);
        batch_gpu_bytes += gpu_stage_bytes_for_batch(layout.row_bytes, definition->max_batch);
        describe_ssd(options, layout, rows[t], share, sizing_out);
    }
    /* Each further table leaves about a page unused, in its last slab and in its index. */
    double pages = geometry.dram_pages + geometry.pmem_pages;
    uint64_t host_rows = (uint64_t)round(fmax(1 - (double)(table_count - 1) / pages, 0.1) / room);
    uint64_t dram_rows = (uint64_t)round(dram_share * (double)host_rows);
    uint64_t gpu_sets =
        gpu_bytes_for_caches(options->gpu_bytes, batch_gpu_bytes) / (uint64_t)round(set_bytes);
    sizing_out->stored_bytes = (uint32_t)round(stored_bytes);
    sizing_out->row_bytes = (uint32_t)round(row_bytes);
    sizing_out->record_bytes = sizing_out->row_bytes + RECORD_EXTRA_BYTES;
    sizing_out->batch_fits = options->gpu_bytes
                                 ? batch_gpu_bytes <= options->gpu_bytes
                                 : batch_pages <= pages_in(geometry, starts_in_pmem(options));
    sizing_out->gpu_rows = min_u64(gpu_sets, GPU_MAX_SETS) * GPU_WAYS;
    sizing_out->dram_rows = dram_rows << geometry.stripe_bits;
    sizing_out->pmem_rows = (host_rows - dram_rows) << geometry.stripe_bits;
    sizing_out->dram_touched_bytes = dram_touched(options, geometry, filled_pages);
    return EMBTIER_OK;
}
