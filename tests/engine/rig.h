/* What the engine's tests share. Each test is a process of its own that runs in an empty directory,
 * with one mirrored store, the rig. The helpers assert that their calls succeed. */
#ifndef TESTS_ENGINE_RIG_H
#define TESTS_ENGINE_RIG_H

#include "base/bits.h"
#include "model/compare.h"
#include "model/driver.h"
#include "scratch.h"

#include <criterion/criterion.h>
#include <inttypes.h>
#include <string.h>
#include <sys/types.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

#define RIG_SUITE(name) TestSuite(name, .init = rig_setup, .fini = rig_teardown, .timeout = 300)
void rig_setup(void);
void rig_teardown(void);

/* Unlike Criterion's assertions, these also count in a child of rig_fork. */
#define REQUIRE(condition) ((condition) ? (void)0 : rig_fail(__FILE__, __LINE__, "%s", #condition))
#define OK(call) rig_status(call, EMBTIER_OK, "", #call, __FILE__, __LINE__)
#define REFUSED(call, status, words) rig_status(call, status, words, #call, __FILE__, __LINE__)
#define SAME(model, store) OK(mirror_judge(&rig, model_compare(model, store)))
#define COMPARE(a, relation, b)                                                                    \
    do {                                                                                           \
        __typeof__((a) + 0) left_ = (a);                                                           \
        __typeof__((b) + 0) right_ = (b);                                                          \
        if (!((double)left_ relation(double) right_))                                              \
            rig_fail(__FILE__, __LINE__, "%s %s %s: %.10g, %.10g", #a, #relation, #b,              \
                     (double)left_, (double)right_);                                               \
    } while (0)

__attribute__((format(printf, 3, 4), noreturn)) void rig_fail(const char *file, int line,
                                                              const char *format, ...);
void rig_status(embtier_status actual, embtier_status expected, const char *words, const char *call,
                const char *file, int line);

/* Names the case of a loop that is running, for the message of any later failure. */
__attribute__((format(printf, 1, 2))) void rig_case(const char *format, ...);

/* EMBTIER_SEED picks other random sequences, and EMBTIER_LONGER multiplies their lengths. */
uint64_t rig_seed(uint64_t seed);
/* Fixes the seeds of the tables' hashes, which decide where rows and slabs fall. */
void rig_seed_hashes(uint64_t seed);
int rig_length(int calls);

/* Returns zeroed memory that lasts until the test ends. */
void *rig_memory(size_t count, size_t item_bytes);
float *rig_random_floats(size_t count);

struct keys {
    int64_t *at;
    size_t count;
};

/* Returns the driver_key of count numbers that start at first and are stride apart. */
struct keys keys_every(size_t first, size_t count, size_t stride);
struct keys keys_run(size_t first, size_t count);
struct keys keys_random(size_t count, size_t range);

extern struct mirror rig;

/* Returns options with the directory "store", the smallest budget, small segments and two
 * threads. */
embtier_store_options rig_options(void);
/* Returns rig_options() with a PMEM tier in the directory "pmem". If EMBTIER_KMEM is set, memkind
 * uses the machine's KMEM node instead. */
embtier_store_options rig_pmem_options(embtier_pmem_kind kind, uint64_t dram_bytes,
                                       uint64_t pmem_bytes);
embtier_call_options call_options(void);

/* Open a new store, in place of any earlier one. NULL means rig_options(). */
void rig_start(const embtier_store_options *options);
/* Works like rig_start, and also creates and commits every table of the plan, so that the tiers are
 * in use from the driver's first call. */
struct driver rig_start_driver(const embtier_store_options *options, const struct driver_plan *plan,
                               uint64_t seed);
/* Closes the store, and opens it with cold caches and rig.options, which a test may change. */
void rig_reopen(void);
void rig_abandon_and_open(void);
void rig_commit(const char *meta);
void rig_check(void);

embtier_table *rig_create(const char *name, uint32_t dim, embtier_optimizer_kind kind);
embtier_table *rig_create_as(const struct model_spec *spec);
embtier_table *rig_table(const char *name);

/* Each of these makes one call, with random rows or gradients where it needs any. */
void rig_prefetch(const char *name, struct keys keys);
void rig_lookup(const char *name, struct keys keys);
void rig_apply(const char *name, struct keys keys);
void rig_upsert(const char *name, struct keys keys);
void rig_remove(const char *name, struct keys keys);

/* Returns a feature with random gradients. Its keys are in bags of bag_keys, unless that is 0. */
struct model_feature rig_feature(const char *name, struct keys keys, size_t bag_keys);

/* Looks keys up in any store, and compares them with the rig's live model. Returns the number of
 * rows read from the SSD. */
uint64_t rows_read_by_lookup(embtier_store *store, const char *name, struct keys keys);

/* These open further stores, with rig_options() apart from the path and the budget. The test closes
 * them. */
embtier_store *open_writer(const char *path);
embtier_store *open_reader(const char *path, uint64_t dram_bytes);
embtier_status try_open(const embtier_store_options *options); /* Opens a store, and abandons it. */
/* Verifies the store at path, and compares it with the model. */
void require_store_holds(const char *path, const struct model *model);

embtier_table_info info_of(embtier_table *table);
embtier_stats stats_of(embtier_store *store);
embtier_tier_stats tier_of(embtier_store *store, embtier_tier tier);

void save_file(const char *path, const void *data, size_t bytes);
/* Reads a file into rig_memory, and appends a 0 byte. */
uint8_t *load_file(const char *path, size_t *bytes_out);

/* Run body in a forked child. rig_join fails the test unless the child's checks all held. */
pid_t rig_fork(void (*body)(void));
void rig_join(pid_t child);

#endif
