/* Reading texts beside writes that split their buckets, and beside packing, commits and a reader's
 * refreshes. Id i is "id <i>", and the writer adds them in order. */
#include "race_rig.h"
#include "scratch.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

enum { CALL = 128, CALLS = 100, TEXT_BYTES = 16 };

static embtier_store_options options;
static embtier_store *store;
static atomic_int calls_done;

struct ids {
    char texts[CALL * TEXT_BYTES];
    int64_t offsets[CALL + 1], keys[CALL];
};

/* Makes CALL ids that are stride apart. */
static void spell(struct ids *ids, int first, int stride)
{
    ids->offsets[0] = 0;
    for (int i = 0; i < CALL; i++)
        ids->offsets[i + 1] = ids->offsets[i] + snprintf(ids->texts + ids->offsets[i], TEXT_BYTES,
                                                         "id %d", first + i * stride);
    OK(embtier_hash_texts(ids->texts, ids->offsets, CALL, ids->keys));
}

static void check_texts(embtier_store *in)
{
    embtier_table *table;
    embtier_table_info info;
    OK(embtier_table_open(in, "t", &table));
    OK(embtier_get_table_info(table, &info, sizeof info));
    struct ids ids, got;
    spell(&ids, 0, (int)(info.rows / CALL));
    OK(embtier_get_texts(table, ids.keys, CALL, got.texts, sizeof got.texts, got.offsets, NULL));
    REQUIRE(memcmp(got.offsets, ids.offsets, sizeof ids.offsets) == 0);
    REQUIRE(memcmp(got.texts, ids.texts, (size_t)ids.offsets[CALL]) == 0);
}

static void add_ids(embtier_table *table)
{
    static const float rows[CALL];
    struct ids ids;
    spell(&ids, calls_done * CALL, 1);
    embtier_call_options call;
    embtier_call_options_init(&call, sizeof call);
    call.texts = ids.texts;
    call.text_offsets = ids.offsets;
    call.text_count = CALL;
    OK(embtier_apply(table, NULL, CALL, rows, &call));
    calls_done++;
}

static void *read_texts(void *unused)
{
    while (calls_done < CALLS) check_texts(store);
    return unused;
}

static void *pack_and_follow(void *unused)
{
    embtier_store_options reading = options;
    reading.readonly = true;
    embtier_store *reader;
    OK(embtier_open(&reading, &reader));
    while (calls_done < CALLS) {
        OK(embtier_pack(store));
        OK(embtier_refresh(reader));
        check_texts(reader);
    }
    OK(embtier_close(reader));
    return unused;
}

int main(void)
{
    options = race_begin("texts");
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    embtier_table_options table_options;
    embtier_table_options_init(&table_options, sizeof table_options);
    table_options.dim = 1;
    table_options.key_type = EMBTIER_KEY_TEXT;
    embtier_table *table;
    OK(embtier_open(&options, &store));
    OK(embtier_table_create(store, "t", &table_options, &table));
    add_ids(table);
    OK(embtier_commit(store, NULL, 0, NULL));

    pthread_t threads[2];
    REQUIRE(pthread_create(&threads[0], NULL, read_texts, NULL) == 0);
    REQUIRE(pthread_create(&threads[1], NULL, pack_and_follow, NULL) == 0);
    while (calls_done < CALLS) {
        add_ids(table);
        if (calls_done % 4 == 0) OK(embtier_commit(store, NULL, 0, NULL));
    }
    for (size_t i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    check_texts(store);
    OK(embtier_close(store));
    scratch_clear();
    return 0;
}
