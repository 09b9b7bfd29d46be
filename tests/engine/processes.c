/* Other processes, forks, and what a container or a plain user is denied. */
#include "rig.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

RIG_SUITE(processes);

enum { KEYS = 8000, DIM = 32, ROUNDS = 5, NOBODY = 65534 };

static int to_child[2], to_parent[2];

/* The parent closes its write end, so that it reads end-of-file if the child dies. */
static pid_t fork_with_pipes(void (*body)(void))
{
    REQUIRE(pipe(to_child) == 0 && pipe(to_parent) == 0);
    pid_t child = rig_fork(body);
    close(to_parent[1]);
    return child;
}

static void tell(const int ends[2])
{
    REQUIRE(write(ends[1], "", 1) == 1);
}

static void await(const int ends[2])
{
    char byte;
    REQUIRE(read(ends[0], &byte, 1) == 1);
}

static void start_with_rows(void)
{
    rig_start(NULL);
    rig_create("t", DIM, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, KEYS));
    rig_commit("");
}

static void be_second_writer(void)
{
    REFUSED(try_open(&rig.options), EMBTIER_LOCKED, "store");
}

Test(processes, a_second_writer_is_refused_here_and_elsewhere)
{
    start_with_rows();
    rig.options.background = false;
    rig_reopen();
    /* This leaves uncommitted files, which a writer's open would delete. */
    rig_apply("t", keys_run(0, KEYS));
    uint64_t digest = tree_of("store").digest;
    be_second_writer();
    OK(embtier_close(open_reader("store", MIB))); /* Closing a descriptor must not drop the lock. */
    rig_join(rig_fork(be_second_writer));
    REQUIRE(tree_of("store").digest == digest);
    rig_reopen();
    rig_check();
}

static embtier_table *inherited_table;
static embtier_scan *inherited_scan;

static void use_inherited_handles(void)
{
    int64_t key = 0;
    float row[DIM] = {1};
    size_t count;
    embtier_stats stats;
    embtier_table *table = inherited_table;
    REFUSED(embtier_lookup(table, &key, 1, row, NULL), EMBTIER_FORKED, "fork");
    REFUSED(embtier_apply(table, &key, 1, row, NULL), EMBTIER_FORKED, "fork");
    REFUSED(embtier_upsert(table, &key, 1, row, NULL), EMBTIER_FORKED, "fork");
    REFUSED(embtier_remove(table, &key, 1, NULL, NULL), EMBTIER_FORKED, "fork");
    REFUSED(embtier_prefetch(table, &key, 1, NULL), EMBTIER_FORKED, "fork");
    REFUSED(embtier_lookup_many(rig.store, NULL, 0), EMBTIER_FORKED, "fork");
    REFUSED(embtier_apply_many(rig.store, NULL, 0), EMBTIER_FORKED, "fork");
    REFUSED(embtier_restrict(table, 0, EMBTIER_BY_FREQUENCY, NULL), EMBTIER_FORKED, "fork");
    REFUSED(embtier_set_step(table, 0), EMBTIER_FORKED, "fork");
    REFUSED(embtier_scan_next(inherited_scan, 1, &key, row, &count, NULL), EMBTIER_FORKED, "fork");
    REFUSED(embtier_table_open(rig.store, "t", &table), EMBTIER_FORKED, "fork");
    REFUSED(embtier_table_drop(rig.store, "t"), EMBTIER_FORKED, "fork");
    REFUSED(embtier_commit(rig.store, NULL, 0, NULL), EMBTIER_FORKED, "fork");
    REFUSED(embtier_snapshot(rig.store, "snapshot"), EMBTIER_FORKED, "fork");
    REFUSED(embtier_get_stats(rig.store, &stats, sizeof stats), EMBTIER_FORKED, "fork");
    embtier_scan_close(inherited_scan);
    embtier_close(rig.store);
    require_store_holds("store", rig.committed); /* A handle that the child opens itself works. */
}

Test(processes, a_forked_child_is_refused_and_its_close_does_nothing)
{
    start_with_rows();
    rig_apply("t", keys_run(KEYS / 2, KEYS));
    inherited_table = rig_table("t");
    OK(embtier_scan_open(inherited_table, &inherited_scan));
    rig_join(rig_fork(use_inherited_handles));
    be_second_writer();
    rig_apply("t", keys_run(0, KEYS));
    rig_check();
}

static void linger(void)
{
    await(to_child);
}

Test(processes, a_forked_child_keeps_neither_the_lock_nor_a_readers_files)
{
    start_with_rows();
    embtier_store *reader = open_reader("store", MIB);
    pid_t child = fork_with_pipes(linger);
    OK(embtier_close(reader));
    rig_reopen();
    OK(mirror_drop(&rig, "t"));
    rig_commit("");
    COMPARE(tree_of("store").bytes, <, 64 * KIB);
    tell(to_child);
    rig_join(child);
}

static void write_fork_and_die(void)
{
    open_writer("store");
    pid_t grandchild = fork();
    REQUIRE(grandchild >= 0);
    if (grandchild) return;
    close(to_child[1]);
    tell(to_parent);
    linger();
}

Test(processes, the_orphan_of_a_dead_writer_does_not_keep_the_lock)
{
    rig_join(fork_with_pipes(write_fork_and_die));
    await(to_parent);
    embtier_store_options options = rig_options();
    OK(try_open(&options));
    tell(to_child);
}

/* Both processes draw the same values, since the child has a copy of the rig's generator. */
static void next_round(struct keys *keys, const float **gradients)
{
    *keys = keys_random(KEYS, KEYS + 1000);
    *gradients = rig_random_floats((size_t)KEYS * DIM);
}

static void follow_the_writer(void)
{
    embtier_store *reader = open_reader("store", MIB);
    for (int round = 0; round < ROUNDS; round++) {
        tell(to_parent);
        await(to_child);
        SAME(rig.live, reader); /* The writer has compacted the reader's commit away. */
        struct keys keys;
        const float *gradients;
        next_round(&keys, &gradients);
        model_apply(rig.live->tables[0], keys.at, keys.count, gradients, NULL);
        OK(embtier_refresh(reader));
        SAME(rig.live, reader);
    }
}

Test(processes, a_reader_in_another_process_follows_and_its_death_frees_its_files)
{
    start_with_rows();
    pid_t child = fork_with_pipes(follow_the_writer);
    for (int round = 0; round < ROUNDS; round++) {
        await(to_parent);
        struct keys keys;
        const float *gradients;
        next_round(&keys, &gradients);
        OK(mirror_apply(&rig, "t", keys.at, keys.count, gradients, NULL));
        OK(mirror_compact(&rig));
        tell(to_child);
    }
    rig_join(child);
    OK(mirror_drop(&rig, "t"));
    rig_commit("");
    COMPARE(tree_of("store").bytes, <, 64 * KIB);
}

static void run_random_calls(void)
{
    struct driver driver;
    struct driver_plan plan = driver_default_plan();
    driver_init(&driver, &rig, &plan, 3);
    for (int call = 0; call < 100; call++) OK(driver_step(&driver));
    driver_stop(&driver);
    rig_reopen();
    rig_check();
    COMPARE(stats_of(rig.store).ssd_rows_read, >, 0);
}

/* Makes a system call fail in this test's process, whenever its third argument has all the given
 * flags. */
static void deny(uint32_t call, uint32_t flags, uint32_t error)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, flags),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, flags, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    struct sock_fprog program = {COUNT_OF(steps), steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
        cr_skip_test("this kernel takes no seccomp filter");
}

Test(processes, where_io_uring_is_denied_pread_serves_and_the_stats_say_so)
{
    deny(SYS_io_uring_setup, 0, EPERM);
    embtier_store_options options = rig_options();
    options.io_path = EMBTIER_IO_URING;
    REFUSED(try_open(&options), EMBTIER_UNSUPPORTED, "io_uring");
    REQUIRE(!path_exists("store"));
    start_with_rows();
    cr_assert_str_eq(stats_of(rig.store).io_path, "pread");
    run_random_calls();
}

Test(processes, where_direct_io_is_refused_the_page_cache_serves_and_the_stats_say_so)
{
    deny(SYS_openat, O_DIRECT, EINVAL);
    start_with_rows();
    REQUIRE(!stats_of(rig.store).direct_io);
    run_random_calls();
    REQUIRE(!stats_of(rig.store).direct_io);
}

/* Root is exempt from some limits, such as that on locked memory. */
static void become_a_plain_user(void)
{
    if (geteuid() == 0) REQUIRE(setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
}

/* The build directory may lie where only root can go. */
static void move_where_a_plain_user_may_write(void)
{
    char path[PATH_MAX];
    REQUIRE(chmod(".", 0777) == 0 && getcwd(path, sizeof path));
    pid_t child = fork();
    if (child == 0) {
        become_a_plain_user();
        _exit(access(path, W_OK) != 0);
    }
    int unreachable;
    REQUIRE(waitpid(child, &unreachable, 0) == child);
    if (!unreachable) return;
    const char *other = scratch_make("/var/tmp");
    REQUIRE(other && chmod(other, 0777) == 0 && chdir(other) == 0);
}

static void outgrow_the_descriptor_limit(void)
{
    enum { LIMIT = 64, MANY_KEYS = 60000 };
    become_a_plain_user();
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}) == 0);
    REQUIRE(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){64 * KIB, 64 * KIB}) == 0);
    start_with_rows();
    rig.options.segment_bytes = 64 * KIB;
    rig_reopen();
    rig_upsert("t", keys_run(0, MANY_KEYS));
    OK(mirror_snapshot(&rig, "snapshot"));
    COMPARE(stats_of(rig.store).segments, >, 3 * LIMIT);
    rig_reopen();
    rig_apply("t", keys_random(20000, MANY_KEYS)); /* This one call reads from every file. */
    OK(mirror_compact(&rig));
    OK(mirror_export_delta(&rig, "delta", "snapshot"));
    rig_check();
    require_store_holds("store", rig.live);
}

Test(processes, a_plain_user_may_have_more_segments_than_descriptors)
{
    move_where_a_plain_user_may_write();
    rig_join(rig_fork(outgrow_the_descriptor_limit));
}

static void commit_without_descriptors(void)
{
    enum { LIMIT = 128 };
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}) == 0);
    start_with_rows();
    rig_upsert("t", keys_run(0, 1000));
    int taken[LIMIT], count = 0;
    while ((taken[count] = dup(0)) >= 0) count++;
    REFUSED(mirror_commit(&rig, "", 0), EMBTIER_IO, "ulimit -n");
    REQUIRE(!stats_of(rig.store).refusing_writes);
    while (count > 0) close(taken[--count]);
    rig_commit("");
    OK(embtier_check_health(rig.store));
    require_store_holds("store", rig.live);
}

Test(processes, a_commit_that_found_no_descriptor_succeeds_once_there_is_one)
{
    rig_join(rig_fork(commit_without_descriptors));
}

static void commit_while_out_of_reach(void)
{
    become_a_plain_user();
    int parent = open(".", O_RDONLY | O_DIRECTORY);
    REQUIRE(parent >= 0 && mkdir("outer", 0777) == 0 && chdir("outer") == 0);
    start_with_rows();
    rig_upsert("t", keys_run(0, 1000));
    REQUIRE(fchmodat(parent, "outer", 0, 0) == 0);
    REFUSED(mirror_commit(&rig, "", 0), EMBTIER_IO, "Permission denied");
    REQUIRE(fchmodat(parent, "outer", 0777, 0) == 0);
    rig_commit("");
    require_store_holds("store", rig.live);
}

Test(processes, a_commit_that_could_not_reach_its_directory_succeeds_once_it_can)
{
    move_where_a_plain_user_may_write();
    rig_join(rig_fork(commit_while_out_of_reach));
}

/* The store may keep only eight files open, so the files of the small tables push out that of the
 * large table. */
static void commit_after_losing_a_closed_file(void)
{
    enum { LIMIT = 64, TABLES = 20, LARGE_KEYS = 20000 };
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}) == 0);
    embtier_store_options options = rig_options();
    options.segment_bytes = 16 * MIB;
    rig_start(&options);
    rig_create("large", 32, EMBTIER_SGD);
    rig_upsert("large", keys_run(0, LARGE_KEYS));
    rig_commit("");
    glob_t files;
    REQUIRE(glob("store/*.segment", 0, NULL, &files) == 0 && files.gl_pathc == 1);
    for (char name[2] = "a"; name[0] < 'a' + TABLES; name[0]++) {
        rig_create(name, 4, EMBTIER_SGD);
        rig_upsert(name, keys_run(0, 10));
    }
    rig_commit("");

    /* These rows are buffered for the file that is about to be removed. */
    rig_upsert("large", keys_run(LARGE_KEYS, 300));
    REQUIRE(unlink(files.gl_pathv[0]) == 0);
    globfree(&files);
    rig_upsert("a", keys_run(10, 10));
    rig_commit("");
    rig_abandon_and_open();
    rig_lookup("a", keys_run(0, 20));
    rig_lookup("large", keys_run(LARGE_KEYS, 300));
    REFUSED(embtier_check_health(rig.store), EMBTIER_CORRUPT, "rows known to be lost");
}

Test(processes, the_loss_of_a_file_that_is_being_written_stops_no_commit)
{
    rig_join(rig_fork(commit_after_losing_a_closed_file));
}

static void pause_at_a_limit_on_file_size(void)
{
    struct rlimit limit;
    REQUIRE(signal(SIGXFSZ, SIG_IGN) != SIG_ERR && getrlimit(RLIMIT_FSIZE, &limit) == 0);
    start_with_rows();
    REQUIRE(setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, limit.rlim_max}) == 0);
    rig_upsert("t", keys_run(0, 1000));
    REFUSED(mirror_commit(&rig, "", 0), EMBTIER_IO, "commit again");
    while (stats_of(rig.store).background_failures == 0) usleep(1000);
    REFUSED(embtier_check_health(rig.store), EMBTIER_IO, "paused");
    REQUIRE(setrlimit(RLIMIT_FSIZE, &limit) == 0);
    while (embtier_check_health(rig.store) != EMBTIER_OK) usleep(10000);
    rig_commit("");
    require_store_holds("store", rig.live);
}

Test(processes, a_pause_shows_in_the_health_and_ends_with_no_call_once_its_cause_is_gone)
{
    rig_join(rig_fork(pause_at_a_limit_on_file_size));
}

static void read_what_cannot_be_written(void)
{
    become_a_plain_user();
    require_store_holds("store", rig.live);
}

Test(processes, a_reader_needs_no_right_to_write)
{
    move_where_a_plain_user_may_write();
    umask(022);
    start_with_rows();
    REQUIRE(chmod("store", 0555) == 0);
    pid_t child = rig_fork(read_what_cannot_be_written);
    rig_join(child);
    REQUIRE(chmod("store", 0755) == 0);
}

static void verify_what_cannot_be_read(void)
{
    become_a_plain_user();
    REFUSED(embtier_verify("store", NULL), EMBTIER_IO, "Permission denied");
}

Test(processes, a_file_that_the_user_may_not_read_is_not_called_damaged)
{
    move_where_a_plain_user_may_write();
    umask(022);
    start_with_rows();
    glob_t segments;
    REQUIRE(glob("store/*.segment", 0, NULL, &segments) == 0 &&
            chmod(segments.gl_pathv[0], 0) == 0);
    globfree(&segments);
    rig_join(rig_fork(verify_what_cannot_be_read));
}

Test(processes, closing_gives_back_every_descriptor)
{
    size_t before = 0;
    for (int fd = 0; fd < 1024; fd++) before += fcntl(fd, F_GETFD) >= 0;
    start_with_rows();
    OK(mirror_snapshot(&rig, "snapshot"));
    run_random_calls();
    OK(mirror_export_delta(&rig, "delta", "snapshot"));
    require_store_holds("store", rig.live);
    OK(mirror_close(&rig));
    size_t after = 0;
    for (int fd = 0; fd < 1024; fd++) after += fcntl(fd, F_GETFD) >= 0;
    COMPARE(after, ==, before);
}
