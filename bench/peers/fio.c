/* Runs fio and reads its report. */
#include "fio.h"

#include "tools/common/cli.h"

#include <fcntl.h>
#include <spawn.h>
#include <stdarg.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* Starts fio with dir as its working directory, so that the path needs no escaping. Returns fio's
 * output, or NULL. */
static FILE *start(const char *dir, char *flags, pid_t *child_out)
{
    enum { MAX_ARGUMENTS = 40 };
    char *arguments[MAX_ARGUMENTS + 1] = {"fio"}, *rest = flags;
    for (int i = 1; i < MAX_ARGUMENTS && rest; i++) arguments[i] = strsep(&rest, " ");

    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return NULL;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_addchdir_np(&actions, dir);
    int error = posix_spawnp(child_out, "fio", &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    FILE *output = error ? NULL : fdopen(ends[0], "r");
    if (!output) close(ends[0]);
    return output;
}

/* Returns whether fio ran and succeeded. report_out receives its JSON report, or NULL. */
static bool run(const char *dir, char *flags, json_t **report_out)
{
    pid_t child = 0;
    FILE *output = start(dir, flags, &child);
    *report_out = NULL;
    if (!output) return false;
    int byte = 0; /* Notes may come before the JSON. */
    while ((byte = getc(output)) != EOF && byte != '{') continue;
    if (byte == '{' && ungetc(byte, output) != EOF) *report_out = json_loadf(output, 0, NULL);
    fclose(output);
    int status = 0;
    return waitpid(child, &status, 0) == child && status == 0;
}

static CLI_PRINTF(4) bool run_job(const char *dir, const char *direction, double *iops_out,
                                  const char *format, ...)
{
    char flags[512] = "--name=limit --filename=fio.data --direct=1 --ioengine=io_uring --thread "
                      "--group_reporting --eta=never --output-format=json ";
    va_list values;
    va_start(values, format);
    vsnprintf(flags + strlen(flags), sizeof flags - strlen(flags), format, values);
    va_end(values);

    json_t *report = NULL;
    bool ok = run(dir, flags, &report) &&
              json_unpack(report, "{s:[{s:{s:F}}]}", "jobs", direction, "iops", iops_out) == 0 &&
              *iops_out > 0;
    json_decref(report);
    if (!ok) cli_fail("fio could not %s its file in %s, directly and by io_uring", direction, dir);
    return ok;
}

bool fio_installed(void)
{
    char flags[] = "--version";
    json_t *report = NULL;
    bool ok = run(".", flags, &report);
    json_decref(report);
    return ok;
}

bool fio_prepare(const char *dir, uint64_t file_bytes)
{
    double iops = 0;
    return run_job(dir, "write", &iops, "--rw=write --bs=1M --iodepth=8 --end_fsync=1 --size=%lluM",
                   (unsigned long long)(file_bytes >> 20) + 1);
}

bool fio_read(const char *dir, struct fio_setting setting, unsigned jobs, double seconds,
              double *reads_per_s_out)
{
    return run_job(dir, "read", reads_per_s_out,
                   "--rw=randread --bs=%u --numjobs=%u --iodepth=256 --iodepth_batch_submit=%u "
                   "--iodepth_batch_complete_min=1 --iodepth_batch_complete_max=256 --fixedbufs "
                   "--registerfiles --norandommap --randrepeat=0 --gtod_reduce=1 --invalidate=0 "
                   "--time_based --runtime=%.0fms",
                   setting.block_bytes, jobs, setting.batch, seconds * 1000 + 20);
}
