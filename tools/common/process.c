/* Reads a process's memory use from /proc. */
#include "cli.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

uint64_t cli_process_bytes(pid_t pid, const char *field)
{
    char path[32] = "/proc/self/status", line[256];
    if (pid != 0) snprintf(path, sizeof path, "/proc/%d/status", pid);
    FILE *status = fopen(path, "re");
    if (!status) return 0;
    uint64_t kibibytes = 0;
    while (fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0)
            kibibytes = strtoull(line + strlen(field), NULL, 10);
    fclose(status);
    return kibibytes * 1024;
}

void cli_reset_peak(void)
{
    malloc_trim(0);
    FILE *reset = fopen("/proc/self/clear_refs", "we");
    if (!reset) return;
    fputs("5", reset);
    fclose(reset);
}
