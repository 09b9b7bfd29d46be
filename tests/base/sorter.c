/* The external sort, against qsort. */
#include <criterion/criterion.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fs.h"
#include "base/sorter.h"
#include "model/rng.h"
#include "scratch.h"

static void enter_scratch(void)
{
    cr_assert_eq(chdir(scratch_make(NULL)), 0);
}

TestSuite(sorter, .init = enter_scratch, .fini = scratch_clear, .timeout = 120);

struct __attribute__((packed)) entry {
    uint64_t key;
    uint32_t serial;
    uint8_t odd_byte;
};

enum shape { EVEN, ONE_KEY, FEW_KEYS, CLUSTERS, FALLING, EXTREMES, SHAPES };

static uint64_t draw_key(struct rng *rng, enum shape shape, uint32_t serial)
{
    uint64_t bits = rng_next(rng);
    const uint64_t keys[SHAPES] = {bits,
                                   77,
                                   bits % 5 << 40,
                                   bits % 3 << 62 | bits >> (4 + bits % 60),
                                   1000000 - serial,
                                   bits % 2 ? bits % 100 : UINT64_MAX - bits % 100};
    return keys[shape];
}

static enum sorter_keeps keeps;

/* Of the entries with one key, the one that must come out is put last. */
static int compare_entries(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;
    if (a->key != b->key) return a->key < b->key ? -1 : 1;
    return (a->serial < b->serial) != (keeps == SORTER_KEEPS_FIRST) ? -1 : 1;
}

/* Whatever comes out before a failure must be right too. */
static embtier_status sort(enum shape shape, uint32_t count, size_t memory_bytes)
{
    struct rng rng = {count};
    struct entry *entries = calloc(count + 1, sizeof *entries);
    struct sorter *sorter = sorter_create(
        &(struct sorter_options){"temporary", sizeof *entries, memory_bytes, 0, UINT64_MAX, keeps});
    embtier_status status = EMBTIER_OK;
    for (uint32_t i = 0; i < count && status == EMBTIER_OK; i++) {
        uint8_t *place;
        entries[i] = (struct entry){draw_key(&rng, shape, i), i, (uint8_t)i};
        status = sorter_add(sorter, entries[i].key, &place);
        if (status == EMBTIER_OK) memcpy(place, &entries[i], sizeof *entries);
    }
    qsort(entries, count, sizeof *entries, compare_entries);
    for (uint32_t i = 0; i <= count && status == EMBTIER_OK; i++) {
        if (keeps != SORTER_KEEPS_ALL && i + 1 < count && entries[i].key == entries[i + 1].key)
            continue;
        const uint8_t *entry;
        status = sorter_peek(sorter, &entry);
        if (status != EMBTIER_OK) break;
        if (i == count ? entry != NULL : !entry || memcmp(entry, &entries[i], sizeof *entries) != 0)
            cr_assert_fail("shape %d, %zu B: entry %u of %u", shape, memory_bytes, i, count);
        sorter_pop(sorter);
    }
    sorter_free(sorter);
    free(entries);
    return status;
}

static struct fs_ops watched;
static int opens, closes, calls, failing_call = -1;

static int watched_open(const char *path, int flags)
{
    if (calls++ == failing_call) return -EMFILE;
    opens++;
    return fs_posix.open(path, flags);
}

static void watched_close(int fd)
{
    closes++;
    fs_posix.close(fd);
}

static int64_t watched_write(int fd, const void *data, size_t bytes, uint64_t offset)
{
    return calls++ == failing_call ? -ENOSPC : fs_posix.write(fd, data, bytes, offset);
}

/* The failing read returns an error, or a wrong bit. */
static int64_t watched_read(int fd, void *data, size_t bytes, uint64_t offset)
{
    int64_t result = fs_posix.read(fd, data, bytes, offset);
    if (calls++ != failing_call) return result;
    ((uint8_t *)data)[(size_t)calls % bytes] ^= 64;
    return calls % 4 ? result : -EIO;
}

static void watch_files(void)
{
    watched = fs_posix;
    watched.open = watched_open;
    watched.close = watched_close;
    watched.read = watched_read;
    watched.write = watched_write;
    fs = &watched;
}

Test(sorter, each_shape_of_keys_in_memory_and_through_files)
{
    watch_files();
    for (int turn = 0; turn < 3 * SHAPES; turn++) {
        enum shape shape = (enum shape)(turn / 3);
        keeps = (enum sorter_keeps)(turn % 3);
        opens = closes = 0;
        for (uint32_t count = 0; count < 4; count++)
            cr_assert_eq(sort(shape, count, 0), EMBTIER_OK);
        cr_assert_eq(sort(shape, 20000, 1 << 20), EMBTIER_OK);
        cr_assert_eq(opens, 0);
        cr_assert_eq(sort(shape, 20000, 1 << 16), EMBTIER_OK);
        cr_assert_eq(sort(shape, shape == EVEN ? 900 : 300, 0), EMBTIER_OK);
        cr_assert(opens > 0 && closes == opens && tree_of(".").files == 0);
    }
}

Test(sorter, a_failed_call_or_a_wrong_bit_is_an_error_and_leaves_no_file)
{
    watch_files();
    cr_assert_eq(sort(CLUSTERS, 100, 0), EMBTIER_OK);
    int all_calls = calls;
    for (failing_call = 0; failing_call < all_calls; failing_call += 5) {
        calls = 0;
        cr_assert_eq(sort(CLUSTERS, 100, 0), EMBTIER_IO, "call %d", failing_call);
        cr_assert(closes == opens && tree_of(".").files == 0);
    }
}
