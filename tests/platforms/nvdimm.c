/* What only an NVDIMM shows. guest.sh runs each suite at its turn: "dax" with the scratch directory
 * on a DAX file system, "reset" on both sides of a reset, and "kmem" once the NVDIMM is a node. */
#include "rig.h"
#include "skew.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <unistd.h>

RIG_SUITE(dax);
RIG_SUITE(reset);
RIG_SUITE(kmem);

enum { DIM = 64, ROWS = 6000, UNCOMMITTED = 500 };

/* ---- The library finds libpmem's functions with dlsym, so a wrapper can count its flushes. ----
 */

static void (*real_persist)(const void *memory, size_t bytes);
static size_t persisted_bytes;

void *__real_dlsym(void *library, const char *name);

static void count_persist(const void *memory, size_t bytes)
{
    real_persist(memory, bytes);
    persisted_bytes += bytes;
}

void *__wrap_dlsym(void *library, const char *name)
{
    void *function = __real_dlsym(library, name);
    if (strcmp(name, "pmem_persist") != 0) return function;
    real_persist = function;
    return count_persist;
}

/* Returns the size of the mappings that the kernel lists with the flag of MAP_SYNC. */
static uint64_t synchronous_bytes(void)
{
    FILE *file = fopen("/proc/self/smaps", "r");
    REQUIRE(file);
    uint64_t total = 0, size = 0;
    for (char line[1000]; fgets(line, sizeof line, file);) {
        if (strncmp(line, "Size:", 5) == 0) size = strtoull(line + 5, NULL, 10) * KIB;
        if (strncmp(line, "VmFlags:", 8) == 0 && strstr(line, " sf")) total += size;
    }
    REQUIRE(fclose(file) == 0);
    return total;
}

Test(dax, both_kinds_map_with_map_sync_and_libpmem_persists)
{
    for (int kind = 0; kind <= EMBTIER_PMEM_LIBPMEM; kind++) {
        embtier_store_options options = rig_pmem_options((embtier_pmem_kind)kind, MIB, 4 * MIB);
        rig_case("kind %d", kind);
        COMPARE(synchronous_bytes(), ==, 0);
        rig_start(&options);
        skew_fill("t", DIM, ROWS);
        COMPARE(synchronous_bytes(), >=, 4 * MIB);
        embtier_tier_stats pmem = tier_of(rig.store, EMBTIER_TIER_PMEM);
        REQUIRE(!pmem.emulated && pmem.rows > 0);
        rig_check();
        OK(mirror_close(&rig));
        COMPARE(persisted_bytes, ==, kind == EMBTIER_PMEM_LIBPMEM ? 4 * MIB : 0);
    }
}

/* ---- One store is closed before the reset, and one is open with changes that it never commits.
 * Their logs are on the disk. ---- */

static const struct {
    const char *path, *pmem_path;
    uint64_t dram_bytes, warm_rows;
} STORES[] = {{"/disk/closed", "/dax/closed", MIB, ROWS},
              {"/disk/open", "/dax/open", 0, ROWS - UNCOMMITTED}};

static embtier_store_options reset_options(size_t s)
{
    embtier_store_options options =
        rig_pmem_options(EMBTIER_PMEM_LIBPMEM, STORES[s].dram_bytes, 4 * MIB);
    options.path = STORES[s].path;
    options.pmem_path = STORES[s].pmem_path;
    return options;
}

/* The rows are seeded, so the process after the reset gets the same model from the same calls. */
static void train_and_commit(const embtier_store_options *options)
{
    rig_start(options);
    skew_fill("t", DIM, ROWS);
    rig_apply("t", keys_every(0, ROWS / 3, 3));
    rig_commit("trained");
}

Test(reset, before)
{
    for (size_t s = 0; s < COUNT_OF(STORES); s++) {
        embtier_store_options options = reset_options(s);
        REQUIRE(mkdir(options.pmem_path, 0777) == 0);
        train_and_commit(&options);
        if (s == 0) OK(mirror_close(&rig));
    }
    rig_apply("t", keys_run(0, UNCOMMITTED));
    reboot(RB_AUTOBOOT); /* It syncs nothing, so the page cache is lost. */
    cr_assert_fail("the guest was not reset");
}

Test(reset, after)
{
    for (size_t s = 0; s < COUNT_OF(STORES); s++) {
        embtier_store_options options = reset_options(s);
        rig_case("%s", options.path);
        train_and_commit(NULL);
        embtier_store *store;
        OK(embtier_open(&options, &store));
        COMPARE(cached_rows(store), ==, STORES[s].warm_rows);
        COMPARE(rows_read_by_lookup(store, "t", keys_run(0, ROWS)), ==, ROWS - STORES[s].warm_rows);
        SAME(rig.live, store);
        OK(embtier_close(store));
    }
}

/* ---- The NVDIMM is node 1, and has no CPU, so only memory that asks for it lies there. ---- */

static uint64_t bytes_on_the_node(void)
{
    FILE *file = fopen("/proc/self/numa_maps", "r");
    REQUIRE(file);
    uint64_t pages = 0;
    for (char line[1000]; fgets(line, sizeof line, file);) {
        const char *count = strstr(line, " N1=");
        if (count) pages += strtoull(count + 4, NULL, 10);
    }
    REQUIRE(fclose(file) == 0);
    return pages * (uint64_t)getpagesize();
}

static embtier_store_options on_the_node(uint64_t bytes)
{
    embtier_store_options options = rig_pmem_options(EMBTIER_PMEM_MEMKIND, MIB, bytes);
    options.pmem_path = NULL;
    return options;
}

Test(kmem, the_rows_lie_on_the_node)
{
    COMPARE(bytes_on_the_node(), ==, 0);
    embtier_store_options options = on_the_node(32 * MIB);
    rig_start(&options);
    skew_fill("t", 1024, ROWS);
    embtier_tier_stats pmem = tier_of(rig.store, EMBTIER_TIER_PMEM);
    REQUIRE(!pmem.emulated && pmem.rows > ROWS * 9 / 10);
    COMPARE(bytes_on_the_node(), >=, pmem.rows * 1024 * sizeof(float));
    rig_check();
}

Test(kmem, more_than_the_node_has_is_refused_at_open)
{
    embtier_store_options options = on_the_node(1500 * MIB);
    REFUSED(try_open(&options), EMBTIER_NO_MEMORY, "nodes, which have 896 MiB");
    REQUIRE(!path_exists("store"));
    options = on_the_node(600 * MIB);
    rig_start(&options);
    options.path = NULL;
    REFUSED(try_open(&options), EMBTIER_NO_MEMORY, "600 MiB of that given to other open stores");
}
