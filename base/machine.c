/* Reads the limits of the process's cgroup, in either version of that interface. */
#include "base/machine.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>

#include "base/bits.h"

/* Returns the file's first number, or 0 if it has none, as for "max" and -1. */
static uint64_t read_numbers(const char *directory, const char *name, uint64_t *second_out)
{
    char path[PATH_MAX + 32], text[64] = "", *end;
    snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    long long first = fgets(text, sizeof text, file) ? strtoll(text, &end, 10) : 0;
    fclose(file);
    if (first > 0 && second_out) *second_out = strtoull(end, NULL, 10);
    return first > 0 ? (uint64_t)first : 0;
}

/* Returns the limit that one cgroup sets, or 0 for none. */
typedef uint64_t limit_reader(const char *directory, bool is_version_1);

static uint64_t memory_limit(const char *directory, bool is_version_1)
{
    return read_numbers(directory, is_version_1 ? "memory.limit_in_bytes" : "memory.max", NULL);
}

static uint64_t cpu_limit(const char *directory, bool is_version_1)
{
    uint64_t period_us = is_version_1 ? read_numbers(directory, "cpu.cfs_period_us", NULL) : 0;
    uint64_t quota_us = is_version_1 ? read_numbers(directory, "cpu.cfs_quota_us", NULL)
                                     : read_numbers(directory, "cpu.max", &period_us);
    return quota_us && period_us ? max_u64(quota_us / period_us, 1) : 0;
}

static bool lists_controller(char *list, const char *controller)
{
    for (const char *name; (name = strsep(&list, ","));)
        if (strcmp(name, controller) == 0) return true;
    return false;
}

/* Returns the lowest limit of the process's cgroup and those above it. A container may see its own
 * cgroup at the root, so a missing directory is skipped. */
static uint64_t lowest_limit(const char *controller, limit_reader *read_limit)
{
    uint64_t lowest = UINT64_MAX;
    char line[PATH_MAX / 2], directory[PATH_MAX];
    FILE *file = fopen("/proc/self/cgroup", "re");
    /* Each line is NUMBER:CONTROLLERS:GROUP, and that of version 2 has no controllers. */
    while (file && fgets(line, sizeof line, file)) {
        char *group = line;
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        bool is_version_1 = group && *controllers;
        if (!group || (is_version_1 && !lists_controller(controllers, controller))) continue;
        for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
            *end = '\0';
            snprintf(directory, sizeof directory, "/sys/fs/cgroup/%s%s",
                     is_version_1 ? controller : ".", group);
            uint64_t limit = read_limit(directory, is_version_1);
            if (limit) lowest = min_u64(lowest, limit);
        }
    }
    if (file) fclose(file);
    return lowest;
}

uint64_t machine_memory_bytes(bool with_swap)
{
    struct sysinfo machine;
    if (sysinfo(&machine) != 0) return UINT64_MAX;
    return min_u64((uint64_t)machine.totalram * machine.mem_unit,
                   lowest_limit("memory", memory_limit)) +
           (with_swap ? (uint64_t)machine.totalswap * machine.mem_unit : 0);
}

uint32_t machine_cpus(void)
{
    cpu_set_t cpus; /* The call fails only on a machine with more CPUs than this set holds. */
    int count = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : CPU_SETSIZE;
    return (uint32_t)min_u64((uint64_t)count, lowest_limit("cpu", cpu_limit));
}
