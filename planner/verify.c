/* Implements --verify, which executes tierbench run at the recommended point. The run is a child
 * process, so that its peak memory excludes the planner's. A trace is passed as its spool,
 * because a pipe cannot be read twice. */
#include "plan.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <spawn.h>
#include <stdarg.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_WORDS = 40 };

struct command {
    char *words[MAX_WORDS + 1];
    size_t count, used_bytes;
    char text[4 * PATH_MAX];
};

static void add_word(struct command *command, const char *format, ...) CLI_PRINTF(2);
static void add_word(struct command *command, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *word = command->words[command->count++] = command->text + command->used_bytes;
    vsnprintf(word, PATH_MAX, format, arguments);
    command->used_bytes += strlen(word) + 1;
    va_end(arguments);
}

static void describe_run(const struct plan *plan, const char *tables_path, struct command *command)
{
    const struct run_options *run = &plan->options.run;
    const struct point *point = &plan->best;
    add_word(command, "tierbench");
    add_word(command, "run");
    add_word(command, "--json");
    if (run->trace.path) {
        add_word(command, "--trace=-");
        add_word(command, "--spool");
    } else {
        add_word(command, "--zipf=%.17g", run->exponent);
        add_word(command, "--batches=%" PRIu64, run->batch_count);
        add_word(command, "--seed=%" PRIu64, run->seed);
    }
    add_word(command, "--tables=%s", tables_path);
    add_word(command, "--batch=%" PRIu64, run->batch_ids);
    add_word(command, "--mode=%s", run->trains ? "train" : "lookup");
    add_word(command, "--pack-above-rows=%" PRIu64, run->store.pack_above_rows);
    add_word(command, "--threads=%u", run->store.threads);
    add_word(command, "--io-path=%s", embtier_names(EMBTIER_LIST_IO_PATHS)[run->store.io_path]);
    add_word(command, "--policy=%s", cli_policy_name(point->policy));
    add_word(command, "--gpu=%" PRIu64, point->gpu_bytes);
    add_word(command, "--dram=%" PRIu64, point->dram_bytes);
    add_word(command, "--pmem=%" PRIu64, point->pmem_bytes);
    add_word(command, "--dir=%s/run", cli_scratch(run->directory));
    if (point->pmem_bytes) add_word(command, "--pmem-kind=%s", run_pmem_kinds[run->pmem_kind]);
    if (point->pmem_bytes && run->store.pmem_path)
        add_word(command, "--pmem-path=%s", run->store.pmem_path);
}

/* Runs the command and returns its JSON report, or NULL after printing the reason. */
static json_t *run_command(const struct command *command, FILE *input)
{
    int ends[2], status = 0;
    pid_t child;
    posix_spawn_file_actions_t actions;
    if (pipe2(ends, O_CLOEXEC) != 0) {
        cli_fail("cannot make a pipe: %s", strerror(errno));
        return NULL;
    }
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    if (input) posix_spawn_file_actions_adddup2(&actions, fileno(input), STDIN_FILENO);
    int error = posix_spawn(&child, "/proc/self/exe", &actions, NULL, command->words, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    json_t *report = error ? NULL : json_loadfd(ends[0], 0, NULL);
    close(ends[0]);
    while (!error && waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    if (!error && status == 0 && report) return report;
    json_decref(report);
    cli_fail("the plan stands, but --verify could not run it: %s", error ? strerror(error)
                                                                   : WIFSIGNALED(status)
                                                                       ? strsignal(WTERMSIG(status))
                                                                       : "see above");
    return NULL;
}

int plan_verify(struct plan *plan, struct workload *workload)
{
    cli_progress_end();
    if (!plan->has_best) {
        cli_note("nothing is recommended, so there is nothing to verify");
        return CLI_OK;
    }
    const struct run_options *run = &plan->options.run;
    char tables_path[PATH_MAX];
    snprintf(tables_path, sizeof tables_path, "%s/tables.json", cli_scratch(run->directory));
    if (!tables_write(run->tables, run->table_count, !run->trace.path, tables_path) ||
        (workload->spool && !workload_rewind(workload)))
        return CLI_FAILED;
    /* The child reads from the descriptor, which the stream's buffer may have moved on. */
    if (workload->spool) lseek(fileno(workload->spool), 0, SEEK_SET);
    if (plan->table_rows > plan->distinct_ids && run->trace.path)
        cli_note("--verify stores only the trace's rows, so it will use less RAM than planned");
    struct command command = {0};
    describe_run(plan, tables_path, &command);
    plan->measured = run_command(&command, workload->spool);
    return plan->measured ? CLI_OK : CLI_FAILED;
}
