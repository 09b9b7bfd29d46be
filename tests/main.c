/* The main function of every Criterion program. Criterion's own reports success when the linker
 * dropped the tests, when a filter matches none, and when all of them skip. */
#include <criterion/criterion.h>
#include <criterion/hooks.h>
#include <stdio.h>

static size_t tests_passed;

ReportHook(POST_ALL)(struct criterion_global_stats *stats)
{
    tests_passed = stats->tests_passed;
}

int main(int argc, char **argv)
{
    struct criterion_test_set *tests = criterion_initialize();
    bool should_run = criterion_handle_args(argc, argv, true);
    bool failed = should_run && !criterion_run_all_tests(tests);
    criterion_finalize(tests);
    if (should_run && !failed && tests_passed == 0) {
        fprintf(stderr, "No test ran: %s holds none, or all were filtered out or skipped.\n",
                argv[0]);
        return 1;
    }
    return failed;
}
