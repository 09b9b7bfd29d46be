/* Text keys. The oracle is an array that says, for each numbered id, whether it has a row. An id's
 * text and its row both follow from its number. */
#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "rig.h"

RIG_SUITE(texts);

enum { IDS = 6000, BATCH = 1500 };

struct ids {
    size_t count;
    int32_t numbers[IDS];
    float rows[IDS];
    int64_t keys[IDS], offsets[IDS + 1];
    char bytes[1 << 21];
};

/* Number 0 is the empty text, and 1 the longest. A few others fill several pages. */
static size_t spell(int32_t number, char *out)
{
    if (number == 0) return 0;
    size_t length = (size_t)sprintf(out, number % 3 ? "%d" : "00%d:\xC3\xA9 \xFF", number);
    size_t padded = number == 1         ? EMBTIER_MAX_TEXT_BYTES
                    : number % 500 == 2 ? 3000
                    : number % 100 < 8  ? 251 + (size_t)number % 100
                                        : length;
    memset(out + length, 0, padded - length);
    return padded;
}

static void add_id(struct ids *ids, int32_t number)
{
    size_t i = ids->count++;
    char *text = ids->bytes + ids->offsets[i];
    size_t length = spell(number, text);
    ids->offsets[i + 1] = ids->offsets[i] + (int64_t)length;
    ids->keys[i] = (int64_t)XXH3_64bits(text, length);
    ids->numbers[i] = number;
    ids->rows[i] = (float)number;
}

static struct ids batch;

static embtier_call_options options_of(const struct ids *ids)
{
    embtier_call_options options = call_options();
    options.texts = ids->bytes;
    options.text_offsets = ids->offsets;
    options.text_count = ids->count;
    return options;
}

static void draw(struct rng *rng, size_t count)
{
    batch.count = 0;
    while (batch.count < count) add_id(&batch, (int32_t)rng_below(rng, IDS));
}

static void mark(bool *present, bool value)
{
    for (size_t i = 0; i < batch.count; i++) present[batch.numbers[i]] = value;
}

static embtier_table *create(embtier_store *store, const char *name, uint32_t admit_after,
                             uint64_t max_rows)
{
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.dim = 1;
    options.key_type = EMBTIER_KEY_TEXT;
    options.admit_after = admit_after;
    options.max_rows = max_rows;
    embtier_table *table;
    OK(embtier_table_create(store, name, &options, &table));
    return table;
}

static embtier_table *table_of(embtier_store *store, const char *name)
{
    embtier_table *table;
    OK(embtier_table_open(store, name, &table));
    return table;
}

/* Scans a table, checks that each row has its own text, and flags it in seen. */
static void scan_into(embtier_table *table, bool *seen)
{
    static struct ids got;
    static char text[EMBTIER_MAX_TEXT_BYTES];
    embtier_scan *scan;
    size_t unnamed;
    OK(embtier_scan_open(table, &scan));
    OK(embtier_scan_next(scan, IDS, got.keys, got.rows, &got.count, NULL));
    for (; got.count; OK(embtier_scan_next(scan, IDS, got.keys, got.rows, &got.count, NULL))) {
        OK(embtier_get_texts(table, got.keys, got.count, got.bytes, sizeof got.bytes, got.offsets,
                             &unnamed));
        COMPARE(unnamed, ==, 0);
        for (size_t i = 0; i < got.count; i++) {
            size_t length = spell((int32_t)got.rows[i], text);
            COMPARE(got.offsets[i + 1] - got.offsets[i], ==, length);
            REQUIRE(memcmp(got.bytes + got.offsets[i], text, length) == 0);
            REQUIRE(!seen[(size_t)got.rows[i]]);
            seen[(size_t)got.rows[i]] = true;
        }
    }
    embtier_scan_close(scan);
}

/* The ids that have no row must have no text either. */
static void require_holds(embtier_table *table, const bool *present)
{
    bool seen[IDS] = {0};
    scan_into(table, seen);
    REQUIRE(memcmp(seen, present, sizeof seen) == 0);
    size_t unnamed;
    batch.count = 0;
    for (int32_t number = 0; number < IDS; number++)
        if (!present[number]) add_id(&batch, number);
    OK(embtier_get_texts(table, batch.keys, batch.count, NULL, 0, batch.offsets, &unnamed));
    COMPARE(unnamed, ==, batch.count);
}

static embtier_status produce(void *context, embtier_loader *loader)
{
    (void)context;
    embtier_call_options options = options_of(&batch);
    return embtier_loader_add(loader, NULL, batch.count, batch.rows, &options);
}

static embtier_status load_batch(embtier_table *table)
{
    embtier_load_options options;
    embtier_load_options_init(&options, sizeof options);
    options.produce = produce;
    return embtier_load(table, &options);
}

static embtier_status upsert_batch(embtier_table *table)
{
    embtier_call_options options = options_of(&batch);
    return embtier_upsert(table, NULL, batch.count, batch.rows, &options);
}

static void change_rows(embtier_table *table, struct rng *rng, bool *present)
{
    draw(rng, 1 + rng_below(rng, rng_below(rng, 2) ? BATCH : 5));
    embtier_call_options options = options_of(&batch);
    uint64_t kind = rng_below(rng, 12);
    if (kind < 4) {
        OK(upsert_batch(table));
    } else if (kind < 6) {
        OK(embtier_insert(table, batch.keys, batch.count, batch.rows, NULL, &options));
    } else if (kind < 8) {
        /* The apply stores the texts, and the upsert only numbers the rows. */
        OK(embtier_apply(table, NULL, batch.count, batch.rows, &options));
        OK(embtier_upsert(table, batch.keys, batch.count, batch.rows, NULL));
    } else if (kind < 10) {
        OK(embtier_remove(table, NULL, batch.count, NULL, &options));
        mark(present, false);
        return;
    } else if (kind < 11) {
        size_t below = rng_below(rng, IDS / 2);
        OK(embtier_remove_small(table, (double)below, NULL));
        memset(present, 0, below);
        return;
    } else {
        OK(load_batch(table));
        memset(present, 0, IDS);
    }
    mark(present, true);
}

Test(texts, stay_with_their_rows_through_commits_versions_deltas_and_packing)
{
    bool present[IDS] = {0}, tagged[IDS] = {0};
    struct rng rng = {rig_seed(1)};
    embtier_store *store = open_writer("store");
    embtier_table *table = create(store, "t", 2, 0);
    char base[32] = "base";
    OK(embtier_tag(store, "v", NULL));
    OK(embtier_snapshot(store, base));
    OK(embtier_restore(base, "replica"));
    embtier_store *replica = open_writer("replica"), *reader = open_reader("store", MIB);
    for (int turn = 0; turn < rig_length(60); turn++) {
        rig_case("turn %d", turn);
        change_rows(table, &rng, present);
        require_holds(table, present);
        switch (rng_below(&rng, 12)) {
        case 0:
            OK(embtier_pack(store));
            break;
        case 1:
            OK(embtier_tag(store, "v", NULL));
            memcpy(tagged, present, IDS);
            break;
        case 2:
            OK(embtier_table_drop(store, "t"));
            create(store, "t", 2, 0);
            __attribute__((fallthrough));
        case 3:
            OK(embtier_rollback(store, "v", NULL, 0));
            memcpy(present, tagged, IDS);
            table = table_of(store, "t");
            break;
        case 4:
        case 5:
            OK(embtier_export_delta(store, "delta", base));
            snprintf(base, sizeof base, "base-%d", turn);
            OK(embtier_snapshot(store, base));
            OK(embtier_apply_delta(replica, "delta"));
            require_holds(table_of(replica, "t"), present);
            OK(embtier_refresh(reader));
            require_holds(table_of(reader, "t"), present);
            break;
        case 6:
            OK(embtier_close(store));
            store = open_writer("store");
            table = table_of(store, "t");
        default:
            break;
        }
    }
    embtier_stats stats = stats_of(store);
    REQUIRE(stats.tables == 1 && stats.lookups == 0 && stats.packed_rows <= stats.rows);
    OK(embtier_close(store));
    OK(embtier_verify("store", NULL));
    embtier_abandon(replica);
    embtier_abandon(reader);
}

Test(texts, are_copied_by_a_warm_start_and_by_a_reshard)
{
    bool present[IDS] = {0}, seen[IDS] = {0};
    embtier_store *store = open_writer("store");
    embtier_table *table = create(store, "t", 2, 0), *copy;
    draw(&(struct rng){2}, IDS);
    OK(upsert_batch(table));
    mark(present, true);
    embtier_store *other = open_writer("other");
    OK(embtier_table_create_from(other, "copy", NULL, table, &copy));
    require_holds(copy, present);
    embtier_abandon(other);
    OK(embtier_close(store));

    const char *const shards[] = {"a", "b", "c"};
    OK(embtier_reshard((const char *[]){"store"}, 1, shards, 3, NULL));
    for (size_t s = 0; s < 3; s++) {
        store = open_reader(shards[s], MIB);
        scan_into(table_of(store, "t"), seen);
        embtier_abandon(store);
    }
    REQUIRE(memcmp(seen, present, IDS) == 0);
}

Test(texts, of_a_bounded_table_take_bounded_space)
{
    embtier_store *store = open_writer("store");
    embtier_table *table = create(store, "t", 1, 2000);
    uint64_t early_bytes = 0;
    for (int32_t number = 100, turn = 0; turn < 100; turn++) {
        for (batch.count = 0; batch.count < 1000; number += 100) add_id(&batch, number + 50);
        embtier_call_options options = options_of(&batch);
        OK(embtier_apply(table, NULL, batch.count, batch.rows, &options));
        if (turn % 33) continue;
        OK(embtier_commit(store, NULL, 0, NULL));
        if (turn == 33) early_bytes = stats_of(store).live_bytes;
    }
    COMPARE(stats_of(store).live_bytes, <, early_bytes * 3 / 2);
    COMPARE(early_bytes, <, 100 * 2000);
    embtier_abandon(store);
}

static void add_text(const char *text, size_t length, float row)
{
    size_t i = batch.count++;
    memcpy(batch.bytes + batch.offsets[i], text, length);
    batch.offsets[i + 1] = batch.offsets[i] + (int64_t)length;
    batch.rows[i] = row;
}

Test(texts, that_collide_are_refused_by_every_write)
{
    embtier_store *store = open_writer("store");
    embtier_table *table = create(store, "t", 1, 0);
    /* The stand-in for a key's text is a second text with that hash. */
    const char *word = "a long word";
    int64_t key = (int64_t)XXH3_64bits(word, strlen(word)), offsets[2];
    char twin[16];
    size_t unnamed;
    OK(embtier_upsert(table, &key, 1, &(float){0}, NULL));
    OK(embtier_get_texts(table, &key, 1, twin, sizeof twin, offsets, &unnamed));
    REQUIRE(unnamed == 1 && offsets[1] == 8 && (int64_t)XXH3_64bits(twin, 8) == key);

    add_text(word, strlen(word), 1);
    add_text(twin, 8, 2);
    REFUSED(upsert_batch(table), EMBTIER_EXISTS, "'a long word'");
    REFUSED(load_batch(table), EMBTIER_EXISTS, "same 64-bit hash");
    batch.count = 1;
    OK(upsert_batch(table));
    for (int packed = 0; packed < 2; packed++) {
        batch.count = 0;
        add_text("innocent", 8, 3);
        add_text(twin, 8, 2);
        embtier_call_options options = options_of(&batch);
        REFUSED(upsert_batch(table), EMBTIER_EXISTS, "'a long word'");
        REFUSED(embtier_insert(table, NULL, 2, batch.rows, NULL, &options), EMBTIER_EXISTS, "hash");
        REFUSED(embtier_apply(table, NULL, 2, batch.rows, &options), EMBTIER_EXISTS, "hash");
        float row;
        OK(embtier_lookup(table, &key, 1, &row, NULL));
        REQUIRE(row == 1 && stats_of(store).rows == 1);
        OK(embtier_pack(store));
    }
    OK(embtier_remove(table, &key, 1, NULL, NULL));
    OK(upsert_batch(table));

    /* A write that fails leaves a text behind, which must not block another. */
    OK(embtier_remove(table, &key, 1, NULL, NULL));
    embtier_call_options options = options_of(&batch);
    REFUSED(embtier_apply(table, NULL, 2, (float[]){1, NAN}, &options), EMBTIER_INVALID, "finite");
    batch.count = 0;
    add_text(word, strlen(word), 1);
    OK(upsert_batch(table));
    OK(embtier_get_texts(table, &key, 1, twin, sizeof twin, offsets, NULL));
    REQUIRE(offsets[1] == 11 && memcmp(twin, word, 11) == 0);

    batch.offsets[1] = EMBTIER_MAX_TEXT_BYTES + 1;
    REFUSED(upsert_batch(table), EMBTIER_INVALID, "has 65536 bytes, but the most is 65535");
    embtier_abandon(store);
}

Test(texts, one_rule_reads_ids)
{
    const struct {
        const char *id;
        int64_t key;
    } NUMBERS[] = {{"007", 7},
                   {"-0", 0},
                   {"000000000000000000000000042", 42},
                   {"-9223372036854775808", INT64_MIN},
                   {"9223372036854775808", INT64_MIN},
                   {"18446744073709551615", -1}};
    const char *const WORDS[] = {
        "", "-", "+1", " 1", "1.0", "1e3", "18446744073709551616", "-9223372036854775809"};
    for (size_t i = 0; i < COUNT_OF(NUMBERS); i++) {
        const char *id = NUMBERS[i].id;
        REQUIRE(embtier_key_of_id(EMBTIER_KEY_INT64, id, strlen(id)) == NUMBERS[i].key);
        REQUIRE(embtier_key_of_id(EMBTIER_KEY_TEXT, id, strlen(id)) ==
                (int64_t)XXH3_64bits(id, strlen(id)));
    }
    for (size_t i = 0; i < COUNT_OF(WORDS); i++)
        REQUIRE(embtier_key_of_id(EMBTIER_KEY_INT64, WORDS[i], strlen(WORDS[i])) ==
                (int64_t)XXH3_64bits(WORDS[i], strlen(WORDS[i])));
}

static void count_lost_rows(void *context, const embtier_damage *damage)
{
    *(uint64_t *)context += damage->key_count + damage->unnamed_rows;
}

Test(texts, that_are_damaged_cost_no_row_and_can_be_stored_again)
{
    bool present[IDS] = {0};
    embtier_store *store = open_writer("store");
    draw(&(struct rng){3}, IDS);
    mark(present, true);
    OK(upsert_batch(create(store, "t", 1, 0)));
    OK(embtier_compact(store));
    OK(embtier_close(store));

    /* Flip a bit in one copy of some id's text, wherever it lies. */
    char text[EMBTIER_MAX_TEXT_BYTES];
    size_t victim = 0, flipped = 0, bytes, unnamed;
    while (batch.numbers[victim] % 300 != 30) victim++;
    size_t length = spell(batch.numbers[victim], text);
    glob_t files;
    REQUIRE(glob("store/*.segment", 0, NULL, &files) == 0);
    for (size_t f = 0; f < files.gl_pathc; f++) {
        uint8_t *data = load_file(files.gl_pathv[f], &bytes), *at;
        for (; (at = memmem(data, bytes, text, length)); flipped++) *at ^= 1;
        save_file(files.gl_pathv[f], data, bytes);
    }
    globfree(&files);
    REQUIRE(flipped > 0);

    int64_t *offsets = rig_memory(IDS + 1, sizeof *offsets);
    float *rows = rig_memory(IDS, sizeof *rows);
    store = open_writer("store");
    embtier_table *table = table_of(store, "t");
    OK(embtier_lookup(table, batch.keys, IDS, rows, NULL));
    REFUSED(embtier_get_texts(table, batch.keys, IDS, NULL, 0, offsets, NULL), EMBTIER_CORRUPT,
            "embtier repair");
    REFUSED(upsert_batch(table), EMBTIER_CORRUPT, "texts");

    /* The scan that fails stays where it was, so the one that skips damage accounts for all rows.
     */
    embtier_scan *scan;
    const char *texts;
    const int64_t *ends;
    size_t count;
    uint64_t skipped = 0;
    embtier_call_options skipping;
    embtier_call_options_init(&skipping, sizeof skipping);
    skipping.damaged_rows = &skipped;
    OK(embtier_scan_open(table, &scan));
    REFUSED(embtier_scan_next_texts(scan, IDS, offsets, NULL, &texts, &ends, &count, NULL),
            EMBTIER_CORRUPT, "texts");
    OK(embtier_scan_next_texts(scan, IDS, offsets, NULL, &texts, &ends, &count, &skipping));
    embtier_table_info info = info_of(table);
    COMPARE(count + skipped, ==, info.rows);
    embtier_abandon(store);

    uint64_t lost_rows = 0;
    embtier_repair_options options;
    embtier_repair_options_init(&options, sizeof options);
    options.context = &lost_rows;
    options.on_damage = count_lost_rows;
    OK(embtier_repair("store", &options));
    store = open_writer("store");
    table = table_of(store, "t");
    OK(embtier_lookup(table, batch.keys, IDS, rows, NULL));
    for (size_t i = 0; i < IDS; i++) REQUIRE(rows[i] == batch.rows[i] && lost_rows == 0);
    OK(embtier_get_texts(table, batch.keys, IDS, NULL, 0, offsets, &unnamed));
    REQUIRE(unnamed > 0 && unnamed < IDS / 20);
    REQUIRE(skipped > 0 && skipped <= unnamed); /* The batch repeats some ids. */
    OK(upsert_batch(table));
    require_holds(table, present);
    embtier_abandon(store);
}
