/* A machine as plan sees it: speeds, endurance and prices. docs/guide/planning.md explains each. */
#ifndef EMBTIER_PLANNER_PROFILE_H
#define EMBTIER_PLANNER_PROFILE_H

#include <jansson.h>
#include <stdbool.h>

/* A time for one row, in ns, is a fixed part and then one for each KiB. */
enum figure {
    THREAD_GAIN,
    LOOKUP_NS,
    LOOKUP_NS_PER_KIB,
    SUM_NS,
    SUM_NS_PER_KIB,
    UPDATE_NS,
    UPDATE_NS_PER_KIB,
    MISS_NS,
    MISS_NS_PER_KIB,
    WRITE_NS,
    WRITE_NS_PER_KIB,
    READ_REQUEST_NS,
    CPU_CACHE_MIB,
    DRAM_NS,
    DRAM_NS_PER_KIB,
    FIRST_TOUCH_NS_PER_KIB,
    PMEM_SLOWDOWN,
    SSD_LATENCY_US,
    SSD_READS_PER_S,
    SSD_READ_MB_PER_S,
    SSD_WRITE_MB_PER_S,
    SSD_DRIVE_WRITES_PER_DAY,
    GPU_CALL_US,
    GPU_IDS_PER_S,
    GPU_MB_PER_S,
    GPU_LINK_MB_PER_S,
    PRICE_GPU,
    PRICE_DRAM,
    PRICE_PMEM,
    PRICE_SSD,
    FIGURE_COUNT
};

struct profile {
    double values[FIGURE_COUNT];
    double measured[FIGURE_COUNT]; /* Or NaN. A value that differs from this is assumed. */
};

struct figure_info {
    const char *name;
    double assumed, min, max;
};
extern const struct figure_info figure_infos[FIGURE_COUNT];

/* Every figure assumed. */
void profile_init(struct profile *profile);
/* The value is rounded to three digits, and kept within the figure's range. */
void profile_set_measured(struct profile *profile, enum figure figure, double value);
/* "measured" or "assumed". */
const char *profile_source(const struct profile *profile, enum figure figure);
bool profile_is_measured(const struct profile *profile, enum figure figure);

static inline double profile_row_ns(const struct profile *profile, enum figure fixed, double bytes)
{
    return profile->values[fixed] + profile->values[fixed + 1] * bytes / 1024;
}

#define SSD_PAGE_BYTES 4096.0

/* How long calls wait for that many requests, of that many bytes in all. */
double profile_read_seconds(const struct profile *profile, double waits, double requests,
                            double bytes);

/* Lay a file's figures over the profile's. Gives CLI_OK, or CLI_FAILED after saying why. */
int profile_read(struct profile *profile, const char *path);
/* Take a list such as "dram=4,ssd=0.1". Exits on a usage error. */
void profile_set_prices(struct profile *profile, const char *list);

json_t *profile_json(const struct profile *profile);

#endif
