/* A machine's profile: the speeds, endurance and prices that the planner assumes or has measured.
 * docs/reference/plans.md explains each figure. */
#ifndef EMBTIER_PLANNER_PROFILE_H
#define EMBTIER_PLANNER_PROFILE_H

#include <jansson.h>
#include <stdbool.h>

/* The time for one row is a fixed X_NS plus X_NS_PER_KIB, which must directly follow it here. */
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
    SERVE_NS,
    SERVE_NS_PER_KIB,
    NETWORK_MB_PER_S,
    PRICE_GPU,
    PRICE_DRAM,
    PRICE_PMEM,
    PRICE_SSD,
    PRICE_MACHINE,
    FIGURE_COUNT
};

struct profile {
    double values[FIGURE_COUNT];
    /* NaN if never measured. A value that differs from its measurement counts as assumed. */
    double measured[FIGURE_COUNT];
};

struct figure_info {
    const char *name;
    double assumed, min, max;
    const char *words; /* What the HTML page calls it. */
};
extern const struct figure_info figure_infos[FIGURE_COUNT];

/* Sets every figure to its assumed default. */
void profile_init(struct profile *profile);
/* Records a measurement, rounded to three digits and clamped to the figure's range. */
void profile_set_measured(struct profile *profile, enum figure figure, double value);
/* Returns "measured" or "assumed". */
const char *profile_source(const struct profile *profile, enum figure figure);
bool profile_is_measured(const struct profile *profile, enum figure figure);

static inline double profile_row_ns(const struct profile *profile, enum figure fixed, double bytes)
{
    return profile->values[fixed] + profile->values[fixed + 1] * bytes / 1024;
}

/* Returns how many times faster that many threads are than one. */
static inline double profile_speedup(const struct profile *profile, double threads)
{
    return 1 + profile->values[THREAD_GAIN] * (threads - 1);
}

#define SSD_PAGE_BYTES 4096.0

/* Returns the time that calls wait for that many read requests, which total that many bytes.
 * issuers is how many times faster the threads issue requests than one would. */
double profile_read_seconds(const struct profile *profile, double waits, double requests,
                            double bytes, double issuers);

/* Overrides the profile's figures with those in a file. Returns CLI_OK, or CLI_FAILED after
 * printing the reason. */
int profile_read(struct profile *profile, const char *path);
/* Parses a list such as "dram=4,ssd=0.1". Exits on a usage error. */
void profile_set_prices(struct profile *profile, const char *list);

json_t *profile_json(const struct profile *profile);

#endif
