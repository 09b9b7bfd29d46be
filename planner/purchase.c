/* Turns a point into a purchase: the machines that it takes, their room for a publish, and their
 * price. It also prices the alternative of holding every row in Redis. */
#include "plan.h"

#include <math.h>
#include <sys/param.h>

/* A build's log has an entry in a footer for each record. */
#define FOOTER_BYTES_PER_ROW 12
/* A build also holds reserved disk space: under a quarter of its log, and about this at most. */
#define MAX_RESERVE_BYTES (70 * MIB)
/* The memory of `embtier publish`, beside its indexes: the program, and the least for a sort. */
#define PUBLISHER_BYTES (8 * MIB)
#define SORT_BYTES (28 * MIB)

/* What Redis 7 takes for a key, beside its value: 32 bytes for the hash table's entry, 16 for a key
 * of up to 14 characters, 16 for the value's object, and 8 to 16 for the buckets. */
#define REDIS_KEY_BYTES 76
#define REDIS_PROCESS_BYTES (12 * MIB)

/* Returns the time that a server's one network thread spends on an id, or that its link does. */
static double network_seconds(const struct plan *plan, const struct point *point)
{
    double bytes = 0;
    for (size_t t = 0; t < plan->options.run.table_count; t++) {
        const struct description *table = &plan->options.run.tables[t].description;
        size_t reply_bytes = row_type_is_plain(table->row_type)
                                 ? point->tables[t].sizing.stored_bytes
                                 : table->dim * sizeof(float);
        bytes += (double)plan->tables[t].ids / (double)plan->sample.total.ids * (double)reply_bytes;
    }
    return fmax(profile_row_ns(&plan->profile, SERVE_NS, bytes) * 1e-9,
                bytes / (plan->profile.values[NETWORK_MB_PER_S] * 1e6));
}

double point_host_ids_per_s(const struct plan *plan, const struct point *point, double ids_per_s)
{
    return plan->options.serves ? 1 / (1 / ids_per_s + network_seconds(plan, point)) : ids_per_s;
}

static uint64_t machines_for(const struct plan *plan, double ids_per_s)
{
    if (!plan->options.serves) return 1;
    return (uint64_t)fmax(ceil((double)plan->options.target_ids_per_s / ids_per_s), 1);
}

/* A publish has four copies on the disk at its peak: the live version, the one before it, the
 * build, and the packed copy of the build that becomes the new version. In memory, the server has
 * the old and the new index, and the publisher has the build's, the new one and a sort. */
static void add_publish_room(const struct plan *plan, struct point *point)
{
    uint64_t sort_bytes = SORT_BYTES, build_bytes = 0;
    point->publish_ram_bytes = PUBLISHER_BYTES + 2 * point->index_bytes;
    for (size_t t = 0; t < plan->options.run.table_count; t++) {
        const embtier_sizing *sizing = &point->tables[t].sizing;
        build_bytes += plan->tables[t].rows * (sizing->record_bytes + FOOTER_BYTES_PER_ROW);
        point->publish_ram_bytes += sizing->ssd_index_bytes;
        sort_bytes = MAX(sort_bytes, sizing->packing_ram_bytes);
    }
    point->publish_ram_bytes += sort_bytes;
    point->publish_disk_bytes =
        2 * point->disk_bytes + build_bytes + MIN(build_bytes / 4, MAX_RESERVE_BYTES);
    point->drive_bytes += point->publish_disk_bytes;
    point->cost += ((double)point->publish_ram_bytes * plan->profile.values[PRICE_DRAM] +
                    (double)point->publish_disk_bytes * plan->profile.values[PRICE_SSD]) /
                   GIB;
}

void point_price(const struct plan *plan, struct point *point)
{
    if (plan->options.serves) add_publish_room(plan, point);
    for (struct steady *steady = point->steady; steady < point->steady + OUTLOOK_COUNT; steady++) {
        steady->ids_per_s = point_host_ids_per_s(plan, point, steady->ids_per_s);
        steady->machines = machines_for(plan, steady->ids_per_s);
        steady->price =
            (double)steady->machines * (plan->profile.values[PRICE_MACHINE] + point->cost);
    }
}

/* Returns the memory of a Redis string, which has a header and a terminator. Its allocator has four
 * sizes for each power of two. */
static uint64_t redis_value_bytes(uint64_t bytes)
{
    bytes += 1 + (bytes < 256 ? 3 : bytes < 65536 ? 5 : 9);
    uint64_t step = MAX((UINT64_C(1) << ilogb((double)bytes)) / 4, 16);
    return (bytes + step - 1) / step * step;
}

struct redis_purchase plan_price_redis(const struct plan *plan)
{
    /* Wherever there is doubt, Redis gets the benefit: it has short keys, one copy of the rows
     * sharded over its machines, no disk, and no room for a new version. */
    const struct point *point = plan->points;
    double bytes = 0;
    for (size_t t = 0; t < plan->options.run.table_count; t++) {
        const embtier_sizing *sizing = &point->tables[t].sizing;
        uint64_t row_bytes = plan->options.run.trains ? sizing->row_bytes : sizing->stored_bytes;
        bytes +=
            (double)plan->tables[t].rows * (double)(REDIS_KEY_BYTES + redis_value_bytes(row_bytes));
    }
    double ids_per_s = point_host_ids_per_s(plan, point, point_ids_per_s_at(plan, point, 1));
    uint64_t machines = MAX(machines_for(plan, ids_per_s), (uint64_t)ceil(bytes / MAX_HOST_BYTES));
    bytes += (double)(machines * REDIS_PROCESS_BYTES);
    return (struct redis_purchase){.machines = machines,
                                   .ram_bytes = (uint64_t)bytes,
                                   .price = (double)machines * plan->profile.values[PRICE_MACHINE] +
                                            bytes / GIB * plan->profile.values[PRICE_DRAM]};
}
