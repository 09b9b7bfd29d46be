/* An open refuses more PMEM than there is, and its defaults fit the container. The linker's
 * wrappers give the library a mock of memkind, a machine with 16 CPUs and no swap, and the cgroup
 * files that a test writes. */
#include "rig.h"

#include <dlfcn.h>
#include <linux/magic.h>
#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <sys/vfs.h>

RIG_SUITE(capacity);

static bool mocks_memkind, on_tmpfs;
static uint64_t ram_bytes = 4096 * MIB;

void *__real_dlopen(const char *name, int flags);
FILE *__real_fopen(const char *path, const char *mode);
int __real_fstatfs(int fd, struct statfs *system);

void *__wrap_dlopen(const char *name, int flags)
{
    return __real_dlopen(mocks_memkind ? MOCK_MEMKIND : name, flags);
}

FILE *__wrap_fopen(const char *path, const char *mode)
{
    if (strcmp(path, "/proc/self/cgroup") == 0) path = "membership";
    if (strncmp(path, "/sys/fs/cgroup", 14) == 0) path += strlen("/sys/fs/");
    return __real_fopen(path, mode);
}

int __wrap_sysinfo(struct sysinfo *machine)
{
    *machine = (struct sysinfo){.totalram = ram_bytes / KIB, .mem_unit = KIB};
    return 0;
}

int __wrap_sched_getaffinity(pid_t process, size_t bytes, cpu_set_t *cpus)
{
    (void)process;
    CPU_ZERO_S(bytes, cpus);
    for (int cpu = 0; cpu < 16; cpu++) CPU_SET_S(cpu, bytes, cpus);
    return 0;
}

int __wrap_fstatfs(int fd, struct statfs *system)
{
    int result = __real_fstatfs(fd, system);
    system->f_type = on_tmpfs ? TMPFS_MAGIC : EXT4_SUPER_MAGIC;
    return result;
}

static embtier_store_options on_nodes(uint64_t bytes)
{
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_MEMKIND, 64 * MIB, bytes);
    options.path = options.pmem_path = NULL;
    mocks_memkind = true;
    return options;
}

static embtier_status try_nodes(uint64_t bytes)
{
    embtier_store_options options = on_nodes(bytes);
    return try_open(&options);
}

static void save_text(const char *path, const char *text)
{
    save_file(path, text, strlen(text));
}

Test(capacity, the_stores_of_a_process_must_fit_the_nodes_together)
{
    REFUSED(try_nodes(1500 * MIB), EMBTIER_NO_MEMORY,
            "pmem = 1.465 GiB does not fit the KMEM and CXL nodes, which have 896 MiB");
    embtier_store_options options = on_nodes(600 * MIB);
    rig_start(&options);
    rig_create("t", 8, EMBTIER_SGD);
    rig_apply("t", keys_run(0, 100));
    REFUSED(try_nodes(300 * MIB), EMBTIER_NO_MEMORY, "600 MiB of that given to other open stores");
    OK(try_nodes(296 * MIB));
    rig_check();
    OK(mirror_close(&rig));
    OK(try_nodes(896 * MIB));
}

Test(capacity, the_lowest_limit_of_a_cgroup_and_its_parents_bounds_the_nodes)
{
    const char *directories[] = {"cgroup", "cgroup/pod", "cgroup/pod/job", "cgroup/memory"};
    for (size_t d = 0; d < COUNT_OF(directories); d++) REQUIRE(mkdir(directories[d], 0700) == 0);
    save_text("membership", "0::/pod/job\n");
    save_text("cgroup/pod/job/memory.max", "max\n");
    OK(try_nodes(300 * MIB));
    save_text("cgroup/pod/memory.max", "268435456\n");
    REFUSED(try_nodes(300 * MIB), EMBTIER_NO_MEMORY, "its cgroup allows 256 MiB");
    OK(try_nodes(200 * MIB));
    /* With cgroup v1, a container sees the host's name for its group, but finds the group's files
     * at the root. */
    save_text("membership", "5:cpu:/docker/1\n4:memory:/docker/1\n");
    save_text("cgroup/memory/memory.limit_in_bytes", "134217728\n");
    REFUSED(try_nodes(200 * MIB), EMBTIER_NO_MEMORY, "its cgroup allows 128 MiB");
}

static void expect_defaults(uint32_t threads, uint64_t dram_bytes)
{
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    COMPARE(options.threads, ==, threads);
    COMPARE(options.dram_bytes, ==, dram_bytes);
}

Test(capacity, the_default_threads_and_dram_follow_the_container)
{
    const char *directories[] = {"cgroup", "cgroup/pod", "cgroup/pod/job", "cgroup/cpu"};
    for (size_t d = 0; d < COUNT_OF(directories); d++) REQUIRE(mkdir(directories[d], 0700) == 0);
    save_text("membership", "0::/pod/job\n");
    save_text("cgroup/pod/job/cpu.max", "max 100000\n");
    save_text("cgroup/pod/memory.max", "2147483648\n");
    expect_defaults(8, GIB);
    save_text("cgroup/pod/cpu.max", "350000 100000\n");
    save_text("cgroup/pod/job/memory.max", "536870912\n");
    expect_defaults(3, 256 * MIB);
    save_text("cgroup/pod/job/cpu.max", "25000 50000\n");
    expect_defaults(1, 256 * MIB);

    save_text("membership", "6:cpuset:/other\n5:cpu,cpuacct:/docker/1\n");
    save_text("cgroup/cpu/cpu.cfs_period_us", "50000\n");
    save_text("cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    expect_defaults(8, GIB);
    save_text("cgroup/cpu/cpu.cfs_quota_us", "100000\n");
    ram_bytes = GIB;
    expect_defaults(2, 512 * MIB);
}

Test(capacity, a_file_on_a_tmpfs_must_fit_in_memory)
{
    for (int kind = 0; kind <= EMBTIER_PMEM_LIBPMEM; kind++) {
        embtier_store_options options = rig_pmem_options((embtier_pmem_kind)kind, MIB, 24 * MIB);
        on_tmpfs = true;
        ram_bytes = 16 * MIB;
        REFUSED(try_open(&options), EMBTIER_NO_MEMORY, "pmem = 24 MiB on a tmpfs");
        REQUIRE(!path_exists("pmem/embtier.pmem"));
        on_tmpfs = false;
        OK(try_open(&options));
        on_tmpfs = true;
        ram_bytes = 32 * MIB;
        OK(try_open(&options));
    }
}
