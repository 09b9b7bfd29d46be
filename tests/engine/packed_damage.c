/* Damage to packed files, as a running store meets it. tests/faults/damage.c tries every byte. */
#include "rig.h"
#include "tiers/ssd/format/packed.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

RIG_SUITE(packed_damage);

/* A record has a key and the weights, so two share a checksum. */
enum { KEYS = 2000, DIM = 16, RECORD_BYTES = 8 + 4 * DIM, GROUP_BYTES = 2 * RECORD_BYTES + 4 };

static char path[PATH_MAX];

/* Makes a closed store with one segment, at path. */
static struct keys write_packed(size_t count, bool dense)
{
    packed_fingerprints_per_key = 2;
    embtier_store_options options = rig_options();
    options.segment_bytes = 4 * MIB;
    options.background = false;
    rig_start(&options);
    rig_create("t", DIM, EMBTIER_SGD);
    struct keys keys = keys_run(0, count);
    for (size_t i = 0; dense && i < count; i++) keys.at[i] = (int64_t)i;
    OK(mirror_load(&rig, "t", keys.at, count, rig_random_floats(count * DIM), NULL, count));
    OK(mirror_close(&rig));
    glob_t files;
    REQUIRE(glob("store/*.segment", 0, NULL, &files) == 0 && files.gl_pathc == 1);
    (void)snprintf(path, sizeof path, "%s", files.gl_pathv[0]);
    globfree(&files);
    return keys;
}

static void flip(size_t offset, int bit)
{
    FILE *file = fopen(path, "r+b");
    REQUIRE(file && fseek(file, (long)offset, SEEK_SET) == 0);
    int byte = fgetc(file) ^ 1 << bit;
    REQUIRE(fseek(file, (long)offset, SEEK_SET) == 0 && fputc(byte, file) == byte && !fclose(file));
}

static size_t index_offset(size_t count)
{
    return round_up(count / 2 * GROUP_BYTES, 512);
}

/* Looks up each key alone, and returns those that fail. All others must be right. */
static struct keys lost_among(struct keys keys)
{
    struct keys lost = {keys_run(0, keys.count).at, 0};
    for (const int64_t *key = keys.at; key < keys.at + keys.count; key++) {
        embtier_status status = mirror_contains(&rig, "t", key, 1, NULL);
        if (status != EMBTIER_CORRUPT) OK(status);
        status = mirror_lookup(&rig, "t", key, 1, EMBTIER_MISSING_ZEROS);
        if (status != EMBTIER_CORRUPT) OK(status);
        if (status != EMBTIER_OK) lost.at[lost.count++] = *key;
    }
    return lost;
}

struct losses {
    uint64_t named, unnamed;
};

static void on_damage(void *context, const embtier_damage *damage)
{
    struct losses *losses = context;
    losses->named += damage->key_count;
    losses->unnamed += damage->unnamed_rows;
    for (size_t i = 0; i < damage->key_count; i++)
        REQUIRE(model_get(rig.live->tables[0], damage->keys[i]));
}

static struct losses verify_damaged(void)
{
    struct losses losses = {0};
    embtier_verify_options options;
    embtier_verify_options_init(&options, sizeof options);
    options.context = &losses;
    options.on_damage = on_damage;
    REFUSED(embtier_verify("store", &options), EMBTIER_CORRUPT, "");
    return losses;
}

static void repair_without(struct keys lost)
{
    mirror_abandon(&rig);
    OK(embtier_repair("store", NULL));
    model_remove(rig.committed->tables[0], lost.at, lost.count);
    require_store_holds("store", rig.committed);
    OK(mirror_open(&rig));
    OK(embtier_check_health(rig.store));
}

enum remedy { UPSERT_AND_REMOVE, REPAIR, COMPACT_THEN_WRITE, REMEDIES };

Test(packed_damage, a_flipped_bit_costs_one_group_whose_keys_can_be_written_or_repaired)
{
    enum { IN_WEIGHTS, IN_KEY, IN_DENSE, PLACES };
    rig_seed_hashes(1); /* Under one seed in thousands, a damaged key still leads to its record. */
    for (int turn = 0; turn < PLACES * REMEDIES; turn++) {
        rig_case("turn %d", turn);
        int place = turn % PLACES, remedy = turn / PLACES;
        struct keys keys = write_packed(KEYS, place == IN_DENSE);
        flip(100 * GROUP_BYTES + (place == IN_KEY ? 2 : 20), 3);
        struct losses losses = verify_damaged();
        REQUIRE(losses.named + losses.unnamed == 2 && losses.unnamed == (place == IN_KEY));
        OK(mirror_open(&rig));
        struct keys lost = lost_among(keys);
        COMPARE(lost.count, ==, 2);
        if (remedy == REPAIR) {
            repair_without(lost);
            continue;
        }
        if (remedy == COMPACT_THEN_WRITE) {
            rig_remove("t", (struct keys){lost.at, 1});
            /* One dead record is no reason to rewrite a dense segment. */
            REFUSED(mirror_compact(&rig), place == IN_DENSE ? EMBTIER_OK : EMBTIER_CORRUPT, "");
            rig_reopen();
            COMPARE(lost_among(keys).count, ==, 1);
        }
        rig_remove("t", (struct keys){lost.at, 1});
        rig_upsert("t", (struct keys){lost.at + 1, 1});
        rig_check();
        OK(mirror_compact(&rig));
        OK(mirror_pack(&rig));
        OK(embtier_check_health(rig.store));
        require_store_holds("store", rig.live);
    }
}

/* With so few fingerprints, the index often leads from a damaged key to its record. */
Test(packed_damage, a_damaged_key_never_makes_its_row_seem_absent)
{
    struct keys keys = write_packed(4, false);
    rig.options.readonly = true;
    for (int bit = 0; bit < 64; bit++) {
        rig_case("bit %d", bit);
        flip(GROUP_BYTES + bit / 8, bit % 8);
        OK(mirror_open(&rig));
        COMPARE(lost_among(keys).count, ==, 2);
        mirror_abandon(&rig);
        flip(GROUP_BYTES + bit / 8, bit % 8);
    }
}

Test(packed_damage, upserts_leave_a_record_that_may_be_another_keys_as_lost)
{
    rig_seed_hashes(1);
    struct keys keys = write_packed(4, false), others = keys_run(4, 200);
    for (size_t byte = 0; byte < 2 * sizeof(int64_t); byte++) flip(GROUP_BYTES + byte, 0);
    OK(mirror_open(&rig));
    struct keys lost = lost_among(keys);
    rig_upsert("t", others);
    rig_reopen();
    COMPARE(lost_among(keys).count, ==, 2);
    COMPARE(verify_damaged().unnamed, ==, 1);

    rig_upsert("t", lost);
    rig_reopen();
    COMPARE(lost_among(keys).count, ==, 0);
    repair_without((struct keys){lost.at, 0});
}

Test(packed_damage, a_damaged_index_loses_nothing_and_is_mended)
{
    for (int repairs = 0; repairs < 2; repairs++) {
        write_packed(KEYS, false);
        flip(index_offset(KEYS) + 512 + 30, 1);
        struct losses losses = verify_damaged();
        REQUIRE(losses.named + losses.unnamed == 0);
        if (repairs)
            repair_without(keys_run(0, 0));
        else
            OK(mirror_open(&rig));
        rig_lookup("t", keys_run(0, 2 * KEYS));
        rig_apply("t", keys_random(300, 2 * KEYS));
        rig_remove("t", keys_random(300, 2 * KEYS));
        rig_commit("");
        rig_commit("");
        rig_check();
        OK(embtier_check_health(rig.store));
        require_store_holds("store", rig.live);
    }
}

Test(packed_damage, a_cut_or_missing_file_gives_errors_and_is_repaired)
{
    /* The index of so many keys is mapped, and not copied. */
    enum { MANY = 20000 };
    enum { CUT_INDEX, CUT_RECORDS, REMOVE, HARMS };
    for (int turn = 0; turn < 2 * HARMS; turn++) {
        rig_case("turn %d", turn);
        int harm = turn % HARMS;
        bool is_running = turn / HARMS && harm != REMOVE;
        size_t count = is_running ? MANY : KEYS / 4;
        struct keys keys = write_packed(count, turn == HARMS + REMOVE);
        rig.options.readonly = true;
        if (is_running) OK(mirror_open(&rig));
        REQUIRE((harm == REMOVE ? unlink(path)
                                : truncate(path, (off_t)(index_offset(count) / (1 + harm)))) == 0);
        if (!is_running) OK(mirror_open(&rig));
        struct keys lost = lost_among((struct keys){keys.at, KEYS / 4});
        COMPARE(lost.count > 0, ==, harm != CUT_INDEX);
        struct losses losses = verify_damaged();
        mirror_abandon(&rig);
        OK(embtier_repair("store", NULL));
        OK(mirror_open(&rig));
        uint8_t *found = rig_memory(count, 1);
        OK(embtier_contains(rig_table("t"), keys.at, count, found, NULL));
        for (size_t i = 0; i < count; i++)
            if (!found[i]) model_remove(rig.live->tables[0], &keys.at[i], 1);
        COMPARE(rig.live->tables[0]->row_count, ==, count - losses.named - losses.unnamed);
        COMPARE(losses.named + losses.unnamed, <=, count * harm / 2 + 2);
        require_store_holds("store", rig.live);
    }
}

Test(packed_damage, a_writer_mends_a_group_from_its_cache)
{
    for (int dense = 0; dense < 2; dense++) {
        struct keys keys = write_packed(KEYS, dense);
        OK(mirror_open(&rig));
        rig_lookup("t", keys);
        flip(100 * GROUP_BYTES + 20, 3);
        REQUIRE(model_compare(rig.live, rig.store) != NULL); /* Its scan meets the damage. */
        rig_commit("");
        rig_check();
        require_store_holds("store", rig.live);
    }
}

Test(packed_damage, pruning_keeps_the_damaged_rows_and_goes_on)
{
    for (int in_key = 0; in_key < 2; in_key++) {
        struct keys keys = write_packed(KEYS, false);
        flip(100 * GROUP_BYTES + (in_key ? 2 : 20), 3);
        OK(mirror_open(&rig));
        struct keys lost = lost_among(keys);
        uint64_t removed;
        OK(embtier_restrict(rig_table("t"), KEYS / 2, EMBTIER_BY_FREQUENCY, &removed));
        COMPARE(removed, ==, KEYS / 2);
        OK(embtier_set_step(rig_table("t"), 10));
        OK(embtier_expire(rig_table("t"), 1, &removed));
        COMPARE(removed, ==, KEYS / 2 - 2);
        COMPARE(lost_among(lost).count, ==, 2);
    }
}

/* The snapshot shares the damaged file, from which the export learns which keys have gone. */
Test(packed_damage, a_delta_carries_the_writes_that_mend_a_group)
{
    struct keys keys = write_packed(KEYS, false);
    OK(mirror_open(&rig));
    OK(mirror_snapshot(&rig, "base"));
    OK(embtier_restore("base", "replica"));
    flip(100 * GROUP_BYTES + 20, 3);
    struct keys lost = lost_among(keys);
    rig_remove("t", (struct keys){lost.at, 1});
    rig_upsert("t", (struct keys){lost.at + 1, 1});
    OK(mirror_export_delta(&rig, "delta", "base"));
    embtier_store *replica = open_writer("replica");
    OK(embtier_apply_delta(replica, "delta"));
    SAME(rig.live, replica);
    OK(embtier_close(replica));
}
