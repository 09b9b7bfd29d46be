/* The figures of a profile, their defaults, and their file. */
#include "profile.h"

#include "tools/common/cli.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define PER_KIB "More for each KiB of the row (ns)"

/* The assumed speeds are those of a recent server with one NVMe drive, Optane and an H100. */
const struct figure_info figure_infos[FIGURE_COUNT] = {
    [THREAD_GAIN] = {"cpu_thread_gain", 0.7, 0, 1, "Speed-up from each further thread"},
    [LOOKUP_NS] = {"cpu_lookup_ns", 8, 0.1, 1e6, "Looking up an id (ns)"},
    [LOOKUP_NS_PER_KIB] = {"cpu_lookup_ns_per_kib", 40, 0, 1e6, PER_KIB},
    [SUM_NS] = {"cpu_sum_ns", 12, 0, 1e6, "Summing a gradient (ns)"},
    [SUM_NS_PER_KIB] = {"cpu_sum_ns_per_kib", 60, 0, 1e6, PER_KIB},
    [UPDATE_NS] = {"cpu_update_ns", 25, 0, 1e6, "Updating a row (ns)"},
    [UPDATE_NS_PER_KIB] = {"cpu_update_ns_per_kib", 80, 0, 1e6, PER_KIB},
    [MISS_NS] = {"cpu_miss_ns", 350, 0, 1e6, "Handling a miss (ns)"},
    [MISS_NS_PER_KIB] = {"cpu_miss_ns_per_kib", 300, 0, 1e6, PER_KIB},
    [WRITE_NS] = {"cpu_write_ns", 150, 0, 1e6, "Writing a row (ns)"},
    [WRITE_NS_PER_KIB] = {"cpu_write_ns_per_kib", 300, 0, 1e6, PER_KIB},
    [READ_REQUEST_NS] = {"cpu_read_request_ns", 1500, 0, 1e6, "Issuing an SSD read (ns)"},
    [CPU_CACHE_MIB] = {"cpu_cache_mib", 8, 0, 1e6, "CPU cache (MiB)"},
    [DRAM_NS] = {"dram_ns", 15, 0, 1e6, "Reaching a row in DRAM (ns)"},
    [DRAM_NS_PER_KIB] = {"dram_ns_per_kib", 60, 0, 1e6, PER_KIB},
    [FIRST_TOUCH_NS_PER_KIB] = {"dram_first_touch_ns_per_kib", 150, 0, 1e6,
                                "First use of a KiB of DRAM (ns)"},
    [PMEM_SLOWDOWN] = {"pmem_slowdown", 3, 0.1, 1e3, "PMEM's access time over DRAM's"},
    [SSD_LATENCY_US] = {"ssd_latency_us", 90, 0, 1e6, "SSD latency (microseconds)"},
    [SSD_READS_PER_S] = {"ssd_reads_per_s", 600000, 1, 1e9, "SSD reads a second"},
    [SSD_READ_MB_PER_S] = {"ssd_read_mb_per_s", 5000, 1, 1e7, "SSD reading (MB/s)"},
    [SSD_WRITE_MB_PER_S] = {"ssd_write_mb_per_s", 2500, 1, 1e7, "SSD writing (MB/s)"},
    [SSD_DRIVE_WRITES_PER_DAY] = {"ssd_drive_writes_per_day", 1, 0.001, 1e6,
                                  "SSD endurance (drive writes a day)"},
    [GPU_CALL_US] = {"gpu_call_us", 60, 0, 1e6, "A GPU call (microseconds)"},
    [GPU_IDS_PER_S] = {"gpu_ids_per_s", 4e9, 1, 1e12, "GPU ids a second"},
    [GPU_MB_PER_S] = {"gpu_mb_per_s", 1.5e6, 1, 1e9, "GPU memory (MB/s)"},
    [GPU_LINK_MB_PER_S] = {"gpu_link_mb_per_s", 40000, 1, 1e9, "Link to the GPU (MB/s)"},
    [SERVE_NS] = {"serve_ns", 200, 1, 1e6, "Serving an id (ns)"},
    [SERVE_NS_PER_KIB] = {"serve_ns_per_kib", 800, 0, 1e6, PER_KIB},
    [NETWORK_MB_PER_S] = {"network_mb_per_s", 3000, 1, 1e7, "Network (MB/s)"},
    [PRICE_GPU] = {"price_gpu", 300, 0, 1e9, "Price of a GiB of GPU memory"},
    [PRICE_DRAM] = {"price_dram", 8, 0, 1e9, "Price of a GiB of RAM"},
    [PRICE_PMEM] = {"price_pmem", 4, 0, 1e9, "Price of a GiB of PMEM"},
    [PRICE_SSD] = {"price_ssd", 0.15, 0, 1e9, "Price of a GiB of SSD"},
    [PRICE_MACHINE] = {"price_machine", 2000, 0, 1e12, "Price of a bare machine"}};

void profile_init(struct profile *profile)
{
    for (int figure = 0; figure < FIGURE_COUNT; figure++) {
        profile->values[figure] = figure_infos[figure].assumed;
        profile->measured[figure] = NAN;
    }
}

void profile_set_measured(struct profile *profile, enum figure figure, double value)
{
    char digits[32];
    snprintf(digits, sizeof digits, "%.3g",
             fmin(fmax(value, figure_infos[figure].min), figure_infos[figure].max));
    profile->values[figure] = profile->measured[figure] = strtod(digits, NULL);
}

bool profile_is_measured(const struct profile *profile, enum figure figure)
{
    return profile->values[figure] == profile->measured[figure];
}

const char *profile_source(const struct profile *profile, enum figure figure)
{
    return profile_is_measured(profile, figure) ? "measured" : "assumed";
}

double profile_read_seconds(const struct profile *profile, double waits, double requests,
                            double bytes, double issuers)
{
    const double *values = profile->values;
    return waits * values[SSD_LATENCY_US] * 1e-6 +
           requests * fmax(1 / values[SSD_READS_PER_S], values[READ_REQUEST_NS] * 1e-9 / issuers) +
           fmax(bytes - requests * SSD_PAGE_BYTES, 0) / (values[SSD_READ_MB_PER_S] * 1e6);
}

static int figure_named(const char *name)
{
    int figure = 0;
    while (figure < FIGURE_COUNT && strcasecmp(name, figure_infos[figure].name) != 0) figure++;
    return figure;
}

static bool is_in_range(int figure, double value)
{
    return value >= figure_infos[figure].min && value <= figure_infos[figure].max;
}

/* A figure is a number, or an object as profile_json writes it. */
static int read_figure(struct profile *profile, const char *path, const char *name, json_t *entry)
{
    int figure = figure_named(name);
    if (figure == FIGURE_COUNT)
        return cli_fail("%s: '%.60s' is not a figure of a profile; 'tierbench probe' lists them",
                        path, name);
    json_t *value = json_is_object(entry) ? json_object_get(entry, "value") : entry,
           *measured = json_object_get(entry, "measured");
    if (!json_is_number(value) || !is_in_range(figure, json_number_value(value)))
        return cli_fail("%s: the value of %s must be a number from %g to %g, with no quotes", path,
                        name, figure_infos[figure].min, figure_infos[figure].max);
    profile->values[figure] = json_number_value(value);
    profile->measured[figure] = json_is_number(measured) ? json_number_value(measured) : NAN;
    return CLI_OK;
}

int profile_read(struct profile *profile, const char *path)
{
    json_t *object = cli_read_json(path, "profile"), *entry;
    int status = CLI_OK;
    if (!object) return CLI_FAILED;
    if (!json_is_object(object))
        status = cli_fail("%s: a profile is one object, as in {\"ssd_reads_per_s\": 1e6}", path);
    const char *name;
    json_object_foreach (object, name, entry)
        if (status == CLI_OK) status = read_figure(profile, path, name, entry);
    json_decref(object);
    return status;
}

void profile_set_prices(struct profile *profile, const char *list)
{
    for (const char *item = list;; item++) {
        item += strspn(item, " ");
        size_t length = strcspn(item, "=,");
        char name[32], *end = NULL;
        snprintf(name, sizeof name, "price_%.*s", (int)length, item);
        int figure = figure_named(name);
        double price = item[length] == '=' ? strtod(item + length + 1, &end) : NAN;
        if (figure == FIGURE_COUNT || !is_in_range(figure, price) || end == item + length + 1 ||
            (*end && *end != ','))
            cli_usage_error(
                "--prices takes what a bare machine costs, and a GiB of gpu, dram, pmem "
                "or ssd, as in machine=3000,dram=4,ssd=0.08; not '%s'",
                item);
        profile->values[figure] = price;
        item = end;
        if (!*item) return;
    }
}

json_t *profile_json(const struct profile *profile)
{
    json_t *object = json_object();
    for (int figure = 0; figure < FIGURE_COUNT; figure++) {
        double measured = profile->measured[figure];
        json_object_set_new(object, figure_infos[figure].name,
                            json_pack("{s:f, s:s, s:o}", "value", profile->values[figure], "source",
                                      profile_source(profile, figure), "measured",
                                      isnan(measured) ? json_null() : json_real(measured)));
    }
    return object;
}
