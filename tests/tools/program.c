/* Starts programs through the shell and collects what they print. */
#include "program.h"
#include "scratch.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static char sandbox[PATH_MAX];
static struct outcome last;

/* Under the build directory, since /tmp is often a file system without direct I/O. The output
 * files sit one level above the working directory, so that a test can expect that to be empty. */
void sandbox_enter(void)
{
    char *path;
    snprintf(sandbox, sizeof sandbox, "%s/sandbox-XXXXXX", SANDBOX_PARENT);
    cr_assert(mkdtemp(sandbox) && chdir(sandbox) == 0);
    cr_assert(mkdir("work", 0777) == 0 && chdir("work") == 0);
    cr_assert(asprintf(&path, "%s:%s", PROGRAM_DIRECTORY, getenv("PATH")) > 0);
    setenv("PATH", path, 1);
    free(path);
}

void sandbox_leave(void)
{
    json_decref(last.json);
    tree_remove(sandbox);
}

static pid_t start_with(const char *command, const char *error_path)
{
    pid_t child = fork();
    cr_assert_geq(child, 0);
    if (child > 0) return child;
    signal(SIGINT, SIG_DFL); /* A test that runs in the background inherits SIGINT as ignored. */
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(creat("../out", 0666), STDOUT_FILENO);
    dup2(open(error_path, O_WRONLY | O_CREAT | O_TRUNC | O_NOCTTY, 0666), STDERR_FILENO);
    execl("/bin/sh", "sh", "-c", command, NULL);
    _exit(127);
}

pid_t start(const char *command)
{
    return start_with(command, "../err");
}

static void read_all(int descriptor, char *text_out, size_t capacity)
{
    size_t length = 0;
    for (ssize_t got; (got = read(descriptor, text_out + length, capacity - 1 - length)) > 0;)
        length += (size_t)got;
    text_out[length] = '\0';
    close(descriptor);
}

static const struct outcome *finish(pid_t child, int terminal)
{
    int status;
    cr_assert_eq(waitpid(child, &status, 0), child);
    last.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    read_all(open("../out", O_RDONLY), last.out, sizeof last.out);
    read_all(terminal >= 0 ? terminal : open("../err", O_RDONLY), last.err, sizeof last.err);
    json_decref(last.json);
    last.json = json_load_file("../out", JSON_REJECT_DUPLICATES, NULL);
    return &last;
}

const struct outcome *run(const char *format, ...)
{
    char command[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    return finish(start(command), -1);
}

const struct outcome *run_on_terminal(const char *command)
{
    int terminal = posix_openpt(O_RDWR | O_NOCTTY);
    cr_assert(terminal >= 0 && grantpt(terminal) == 0 && unlockpt(terminal) == 0);
    return finish(start_with(command, ptsname(terminal)), terminal);
}

void write_file(const char *path, const void *bytes, size_t byte_count)
{
    FILE *file = fopen(path, "w");
    cr_assert(file && fwrite(bytes, 1, byte_count, file) == byte_count && fclose(file) == 0);
}

int64_t count_of(const json_t *object, const char *name)
{
    cr_assert(json_is_integer(json_object_get(object, name)), "no integer %s: %s", name, last.out);
    return json_integer_value(json_object_get(object, name));
}

double real_of(const json_t *object, const char *name)
{
    cr_assert(json_is_number(json_object_get(object, name)), "no number %s: %s", name, last.out);
    return json_number_value(json_object_get(object, name));
}

const char *text_of(const json_t *object, const char *name)
{
    cr_assert(json_is_string(json_object_get(object, name)), "no string %s: %s", name, last.out);
    return json_string_value(json_object_get(object, name));
}

void expect_error(const struct outcome *outcome, int status, const char *words)
{
    cr_expect(outcome->status == status && strstr(outcome->err, words),
              "wanted status %d and \"%s\"; got %d and: %s", status, words, outcome->status,
              outcome->err);
}

const json_t *json_of(const struct outcome *outcome)
{
    cr_assert_eq(outcome->status, 0, "status %d: %s", outcome->status, outcome->err);
    cr_assert(json_is_object(outcome->json), "not one JSON object: %s", outcome->out);
    return outcome->json;
}
