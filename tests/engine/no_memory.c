/* The shared library, loaded as Python loads it, in a process that can get no more memory. Only
 * forked children call the library, so that no per-thread data has been allocated before. */
#include "rig.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

RIG_SUITE(no_memory);

enum { KEYS = 1 << 14, DIM = 16 };

static void *library;
#define CALL(function) ((__typeof__(&(function)))dlsym(library, #function))

static embtier_store *store;
static embtier_table *table;
static int64_t keys[KEYS];
static float rows[KEYS * DIM];
static struct rlimit plenty;

static void open_store(void)
{
    REQUIRE((library = dlopen(SHARED_LIBRARY, RTLD_NOW | RTLD_LOCAL)) != NULL);
    embtier_store_options options = rig_options();
    options.threads = 4;
    /* This is enough for several stripes, which the threads share. */
    options.dram_bytes = 32 * MIB;
    struct model_spec spec = model_spec("t", DIM, EMBTIER_ADAGRAD);
    embtier_table_options definition = model_table_options(&spec);
    REQUIRE(CALL(embtier_open)(&options, &store) == EMBTIER_OK);
    REQUIRE(CALL(embtier_table_create)(store, "t", &definition, &table) == EMBTIER_OK);
    for (size_t i = 0; i < KEYS; i++) keys[i] = (int64_t)i;
    REQUIRE(getrlimit(RLIMIT_AS, &plenty) == 0);
}

/* Forbid new mappings, and take what malloc has left. */
static void use_up_memory(void)
{
    static void *volatile hoard;
    REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){0, plenty.rlim_max}) == 0);
    for (size_t bytes = MIB; bytes >= 8; bytes = bytes > 2 * KIB ? bytes / 2 : bytes - 8)
        while ((hoard = malloc(bytes))) continue;
}

static void require_failure(embtier_status status, embtier_status expected, const char *words)
{
    COMPARE(status, ==, expected);
    REQUIRE(strstr(CALL(embtier_last_error)(), words));
}

static void recover(void)
{
    REQUIRE(setrlimit(RLIMIT_AS, &plenty) == 0);
    memset(rows, 0, sizeof rows);
    REQUIRE(CALL(embtier_apply)(table, keys, KEYS, rows, NULL) == EMBTIER_OK);
    REQUIRE(CALL(embtier_close)(store) == EMBTIER_OK);
}

static bool stop(void *context)
{
    return context == NULL;
}

static void *call_with_nothing_left(void *unused)
{
    use_up_memory();
    REQUIRE(*CALL(embtier_last_error)() == '\0');
    CALL(embtier_set_interrupt_check)(stop, NULL);
    require_failure(CALL(embtier_apply)(table, keys, KEYS, rows, NULL), EMBTIER_NO_MEMORY,
                    "out of memory; lower");
    REQUIRE(setrlimit(RLIMIT_AS, &plenty) == 0);
    require_failure(CALL(embtier_verify)("store", NULL), EMBTIER_INTERRUPTED, "interrupted");
    return unused;
}

static void fail_on_a_callers_thread(void)
{
    open_store();
    REQUIRE(CALL(embtier_upsert)(table, keys, 10, rows, NULL) == EMBTIER_OK);
    REQUIRE(CALL(embtier_commit)(store, "", 0, NULL) == EMBTIER_OK);
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, call_with_nothing_left, NULL) == 0);
    pthread_join(thread, NULL);
    recover();
}

/* The first applies leave enough scratch memory for the later ones to get as far as the pool's
 * threads. */
static void fail_on_the_librarys_threads(void)
{
    open_store();
    for (int call = 0; call < 2; call++)
        REQUIRE(CALL(embtier_apply)(table, keys, KEYS, rows, NULL) == EMBTIER_OK);
    require_failure(CALL(embtier_apply)(NULL, keys, KEYS, rows, NULL), EMBTIER_INVALID, "NULL");
    for (size_t i = 0; i < COUNT_OF(rows); i++) rows[i] = NAN;
    use_up_memory();
    for (int call = 0; call < 300; call++)
        require_failure(CALL(embtier_apply)(table, keys, KEYS, rows, NULL), EMBTIER_INVALID,
                        "is not finite");
    recover();
}

static uint64_t spare_bytes;

static uint64_t mapped_bytes(void)
{
    char text[64] = "";
    int fd = open("/proc/self/statm", O_RDONLY);
    REQUIRE(read(fd, text, sizeof text - 1) > 0 && close(fd) == 0);
    return strtoull(text, NULL, 10) * (uint64_t)getpagesize();
}

static void may_lack_memory(embtier_status status)
{
    if (status != EMBTIER_OK && status != EMBTIER_NO_MEMORY)
        rig_fail(__FILE__, __LINE__, "with %" PRIu64 " B to spare, status %d: %s", spare_bytes,
                 status, CALL(embtier_last_error)());
}

static void work_with_little_memory(void)
{
    open_store();
    REQUIRE(CALL(embtier_upsert)(table, keys, KEYS, rows, NULL) == EMBTIER_OK);
    REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){mapped_bytes() + spare_bytes, plenty.rlim_max}) ==
            0);
    may_lack_memory(CALL(embtier_prefetch)(table, keys, KEYS, NULL));
    may_lack_memory(CALL(embtier_lookup)(table, keys, KEYS, rows, NULL));
    may_lack_memory(CALL(embtier_apply)(table, keys, KEYS, rows, NULL));
    may_lack_memory(CALL(embtier_commit)(store, "", 0, NULL));
    may_lack_memory(CALL(embtier_compact)(store));
    may_lack_memory(CALL(embtier_snapshot)(store, "snapshot"));
    may_lack_memory(CALL(embtier_verify)("store", NULL));
    embtier_store_options options = rig_options();
    options.readonly = true;
    embtier_store *reader = NULL;
    may_lack_memory(CALL(embtier_open)(&options, &reader));
    if (reader) CALL(embtier_abandon)(reader);
    recover();
}

static pthread_barrier_t barrier;

static void *fail_and_wait(void *argument)
{
    embtier_table **no_table = argument;
    require_failure(CALL(embtier_lookup)(*no_table, keys, 1, rows, NULL), EMBTIER_INVALID,
                    "table is NULL");
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    return NULL;
}

/* There are more threads than the library has preallocated per-thread data for. */
static void outlive_the_library(void)
{
    pthread_t threads[300];
    REQUIRE((library = dlopen(SHARED_LIBRARY, RTLD_NOW | RTLD_LOCAL)) != NULL);
    pthread_barrier_init(&barrier, NULL, COUNT_OF(threads) + 1);
    for (int round = 0; round < 2; round++) {
        for (size_t t = 0; t < COUNT_OF(threads); t++)
            REQUIRE(pthread_create(&threads[t], NULL, fail_and_wait, &table) == 0);
        pthread_barrier_wait(&barrier);
        REQUIRE(*CALL(embtier_last_error)() == '\0');
        if (round == 1) REQUIRE(dlclose(library) == 0);
        pthread_barrier_wait(&barrier);
        for (size_t t = 0; t < COUNT_OF(threads); t++) pthread_join(threads[t], NULL);
    }
}

Test(no_memory, a_callers_first_error_is_reported)
{
    rig_join(rig_fork(fail_on_a_callers_thread));
}

Test(no_memory, the_first_error_on_a_thread_of_the_library_is_reported)
{
    rig_join(rig_fork(fail_on_the_librarys_threads));
}

Test(no_memory, every_call_ends_in_a_status_however_little_is_left)
{
    for (spare_bytes = 0; spare_bytes < 64 * MIB; spare_bytes = 3 * spare_bytes + 100 * KIB) {
        rig_join(rig_fork(work_with_little_memory));
        tree_remove("store");
        tree_remove("snapshot");
    }
}

Test(no_memory, many_threads_have_their_own_messages_and_may_outlive_a_dlclose)
{
    rig_join(rig_fork(outlive_the_library));
}
