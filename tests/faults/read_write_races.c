/* No lock is held across I/O, so a write can overtake a lookup, a compaction, packing or a commit.
 * This test makes such a write from inside the simulated disk's read or sync. */
#include <stdlib.h>
#include <string.h>

#include "base/fs.h"
#include "disk.h"
#include "engine/durability/durability.h"
#include "harness.h"
#include "model/compare.h"
#include "model/mirror.h"

/* The even keys below 2 * RACED_KEYS are overtaken. The other keys take up twice the cache. */
enum { DIM = 1000, RACED_KEYS = 40, OTHER_KEYS = 512, FIRST_OTHER_KEY = 1000 };

enum rival {
    OVERWRITE,
    OVERWRITE_AND_EVICT,
    REMOVE,
    REMOVE_AND_EVICT,
    PRUNE,
    LOOK_UP,
    LOAD,
    RIVALS
};

enum victim { LOOKUP, COMPACTION, PACKING, COMMIT, VICTIMS };

struct race {
    struct mirror mirror;
    struct rng rng;
    enum rival rival;
    bool ran;
};

static const int64_t *keys_from(int64_t first, int64_t stride)
{
    static int64_t keys[OTHER_KEYS];
    for (int64_t i = 0; i < OTHER_KEYS; i++) keys[i] = first + i * stride;
    return keys;
}

static void upsert(struct race *race, const int64_t *keys, size_t count)
{
    static float rows[OTHER_KEYS * DIM];
    rng_fill(&race->rng, rows, count * DIM);
    check_ok(mirror_upsert(&race->mirror, "t", keys, count, rows, NULL));
}

/* Overwrites the raced keys by the path of a bulk load, which skips the search for existing
 * rows. */
static void load(struct race *race)
{
    enum { CALL = 16 };
    upsert(race, keys_from(FIRST_OTHER_KEY, 1), OTHER_KEYS);
    uint64_t dirty_rows = dirty_rows_of(race->mirror.store, "t");
    for (int64_t done = 0; done < RACED_KEYS; done += CALL) {
        pretend_long_load(race->mirror.store, "t");
        upsert(race, keys_from(2 * done, 2), CALL);
    }
    check(dirty_rows_of(race->mirror.store, "t") < dirty_rows, "no call was taken for a bulk load");
}

static void *run_rival(void *context)
{
    struct race *race = context;
    struct mirror *mirror = &race->mirror;
    /* Without this, the write would run compaction itself, and so wait for the compaction that it
     * has interrupted. */
    mirror->store->durability->background_running = true;
    if (race->rival == OVERWRITE || race->rival == OVERWRITE_AND_EVICT)
        upsert(race, keys_from(0, 2), RACED_KEYS);
    if (race->rival == REMOVE || race->rival == REMOVE_AND_EVICT)
        check_ok(mirror_remove(mirror, "t", keys_from(0, 2), RACED_KEYS, NULL));
    if (race->rival == OVERWRITE_AND_EVICT || race->rival == REMOVE_AND_EVICT) {
        /* An apply ends the protection of the rows that the lookup is about to cache. */
        static const float zeros[DIM];
        check_ok(mirror_apply(mirror, "t", keys_from(FIRST_OTHER_KEY, 1), 1, zeros, NULL));
        upsert(race, keys_from(FIRST_OTHER_KEY, 1), OTHER_KEYS);
    }
    if (race->rival == PRUNE) check_ok(mirror_remove_small(mirror, "t", 1e9));
    if (race->rival == LOAD) load(race);
    if (race->rival == LOOK_UP)
        check_ok(mirror_lookup(mirror, "t", keys_from(0, 2), RACED_KEYS, EMBTIER_MISSING_INITIAL));
    mirror->store->durability->background_running = false;
    race->ran = true;
    return NULL;
}

/* The interrupted call holds locks, so the rival needs a thread of its own. */
static void overtake(void *race)
{
    pthread_t thread;
    check(pthread_create(&thread, NULL, run_rival, race) == 0, "the rival could not start");
    pthread_join(thread, NULL);
}

static void look_up_beside_rival(struct mirror *mirror)
{
    static float rows[RACED_KEYS * DIM];
    int64_t keys[RACED_KEYS];
    for (int64_t i = 0; i < RACED_KEYS; i++) keys[i] = 2 * i;
    struct model_table *before = model_table_clone(mirror->live->tables[0]);
    embtier_table *table;
    check_ok(embtier_table_open(mirror->store, "t", &table));
    check_ok(embtier_lookup(table, keys, RACED_KEYS, rows, NULL));
    for (size_t i = 0; i < RACED_KEYS; i++)
        check(!model_compare_lookup(before, &keys[i], 1, rows + i * DIM, NULL) ||
                  !model_compare_lookup(mirror->live->tables[0], &keys[i], 1, rows + i * DIM, NULL),
              "row %zu is neither the old nor the new", i);
    model_table_free(before);
}

static void check_right(struct mirror *mirror, embtier_status status)
{
    check(status == EMBTIER_OK, "%s", mirror_error(mirror, status));
}

/* The rival writes after the commit has captured its state, and so empties segments that the commit
 * still needs. */
static void commit_beside_rival(struct race *race, struct disk *disk)
{
    struct mirror *mirror = &race->mirror;
    upsert(race, keys_from(0, 2), RACED_KEYS);
    disk->during_sync = overtake;
    check_ok(mirror_commit(mirror, NULL, 0));
    mirror_abandon(mirror);
    check_ok(mirror_open(mirror));
}

static void run(enum victim victim, enum rival rival)
{
    set_replay("# victim %d, rival %d", victim, rival);
    struct disk *disk = disk_create(1);
    struct race race = {.rival = rival};
    struct mirror *mirror = &race.mirror;
    struct model_spec spec = model_spec("t", DIM, EMBTIER_SGD);
    embtier_store_options options = small_store_options("/store");
    options.policy = rival == LOAD ? EMBTIER_POLICY_LFU : EMBTIER_POLICY_LRU;
    mirror_init(mirror, &options);
    check_ok(mirror_open(mirror));
    check_ok(mirror_create(mirror, &spec));
    upsert(&race, keys_from(0, 1), 2 * RACED_KEYS);
    check_ok(mirror_close(mirror));

    /* The cache is now cold, and a few dead rows give compaction its victims. Packing needs its
     * keys to stay consecutive, or it would start again after the read that is overtaken. */
    check_ok(mirror_open(mirror));
    if (victim != PACKING)
        check_ok(mirror_remove(mirror, "t", keys_from(1, 8), RACED_KEYS / 4, NULL));
    check_ok(mirror_commit(mirror, NULL, 0));
    disk->during_read = victim == COMMIT ? NULL : overtake;
    disk->context = &race;
    if (victim == LOOKUP) look_up_beside_rival(mirror);
    if (victim == COMPACTION) check_ok(mirror_compact(mirror));
    if (victim == PACKING) check_ok(mirror_pack(mirror));
    if (victim == COMMIT) commit_beside_rival(&race, disk);
    check(race.ran, "the rival never ran");

    /* A key that was cached twice would outlive its removal. */
    check_right(mirror, mirror_lookup(mirror, "t", keys_from(0, 1), 2 * RACED_KEYS, 0));
    check_right(mirror, mirror_remove(mirror, "t", keys_from(0, 4), RACED_KEYS / 2, NULL));
    check_right(mirror, mirror_lookup(mirror, "t", keys_from(0, 1), 2 * RACED_KEYS, 0));
    check_right(mirror, mirror_check(mirror));
    check_ok(mirror_close(mirror));
    check_ok(mirror_open(mirror));
    check_right(mirror, mirror_check(mirror));
    mirror_free(mirror);
    disk_free(disk);
}

/* ---- A version's name moves right after a reader has listed the directory. ---- */

static const struct fs_ops *disk_ops;
static embtier_store *tagger;
static int listings_left;

static int list_then_tag(const char *path, void (*visit)(void *, const char *), void *context)
{
    int result = disk_ops->list(path, visit, context);
    if (--listings_left == 0) check_ok(embtier_tag(tagger, "moving", NULL));
    return result;
}

static void count_version(void *count, const embtier_version_info *version)
{
    *(int *)count += strcmp(version->name, "moving") == 0;
}

static void list_beside_tags(void)
{
    set_replay("# a name that moves");
    struct disk *disk = disk_create(1);
    struct fs_ops ops = *(disk_ops = fs);
    ops.list = list_then_tag;
    fs = &ops;
    embtier_store *reader;
    embtier_store_options options = small_store_options("/store");
    check_ok(embtier_open(&options, &tagger));
    check_ok(embtier_tag(tagger, "moving", NULL));
    options.readonly = true;
    check_ok(embtier_open(&options, &reader));
    for (int listing = 1; listings_left <= 0; listing++) {
        int count = 0;
        listings_left = listing;
        check_ok(embtier_list_versions(reader, count_version, &count));
        check(count == 1, "a name that moved after listing %d appears %d times", listing, count);
    }
    embtier_abandon(reader);
    embtier_abandon(tagger);
    fs = disk_ops;
    disk_free(disk);
}

int main(void)
{
    list_beside_tags();
    for (enum victim victim = 0; victim < VICTIMS; victim++)
        for (enum rival rival = 0; rival < RIVALS; rival++)
            if (rival != PRUNE || victim == LOOKUP)
                run(victim, rival); /* It waits for the others. */
    return 0;
}
