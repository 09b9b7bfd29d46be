/* The text table has ids of every kind of length. Half are packed, and half come from an upsert. */
#include "text_fixture.h"

#include <stdio.h>
#include <string.h>

#include "base/bits.h"
#include "decoder.h"
#include "harness.h"

enum { IDS = 400, MAX_LENGTH = 2500, PAGE = 1024 };

static char texts[IDS * 20 + 2 * MAX_LENGTH];
static int64_t offsets[IDS + 1], keys[IDS];
static float rows[IDS];

static void spell_ids(void)
{
    static const int LENGTHS[] = {0, 254, 255, MAX_LENGTH};
    for (int i = 0; i < IDS; i++) {
        int length = i < (int)COUNT_OF(LENGTHS) ? LENGTHS[i] : 3 + i % 15;
        (void)sprintf(texts + offsets[i], "%0*d", length, i);
        offsets[i + 1] = offsets[i] + length;
        rows[i] = (float)i;
    }
    check_ok(embtier_hash_texts(texts, offsets, IDS, keys));
}

void text_fixture_make(void)
{
    spell_ids();
    embtier_store_options options = small_store_options(TEXT_STORE);
    struct model_spec spec = model_spec("ids", 1, EMBTIER_SGD);
    spec.key_type = EMBTIER_KEY_TEXT;
    spec.admit_after = 2;
    embtier_table_options table_options = model_table_options(&spec);
    embtier_store *store;
    embtier_table *table;
    check_ok(embtier_open(&options, &store));
    check_ok(embtier_table_create(store, spec.name, &table_options, &table));
    embtier_call_options call;
    embtier_call_options_init(&call, sizeof call);
    call.texts = texts;
    call.text_count = IDS / 2;
    for (size_t first = 0; first < IDS; first += IDS / 2) {
        if (first) check_ok(embtier_pack(store));
        call.text_offsets = offsets + first;
        check_ok(embtier_upsert(table, NULL, IDS / 2, rows + first, &call));
    }
    check_ok(embtier_close(store));
}

static uint64_t bucket_of(const struct model_table *pages, int64_t key)
{
    uint64_t hash = mix((uint64_t)key ^ pages->spec.seed), reversed = 0, half = 1;
    for (int bit = 0; bit < 64; bit++) reversed |= (hash >> bit & 1) << (63 - bit);
    while (2 * half <= pages->step + 1) half *= 2;
    uint64_t bucket = reversed % (2 * half);
    return bucket > pages->step ? bucket - half : bucket;
}

static bool bucket_has(const struct model_table *pages, uint64_t bucket, const char *text,
                       size_t length)
{
    static uint8_t bytes[8 * PAGE];
    uint32_t used = 0;
    for (uint64_t page = 0; page * PAGE < sizeof used + used; page++) {
        const struct model_row *row = model_get(pages, (int64_t)((page << 40) + bucket));
        check(row && page < sizeof bytes / PAGE, "a bucket lacks a page, or has too many");
        memcpy(bytes + page * PAGE, row->values, PAGE);
        memcpy(&used, bytes, sizeof used);
    }
    for (const uint8_t *at = bytes + sizeof used; at < bytes + sizeof used + used;) {
        size_t stored = at[0] < 255 ? at[0] : at[1] + 256U * at[2];
        at += at[0] < 255 ? 1 : 3;
        if (stored == length && memcmp(at, text, length) == 0) return true;
        at += stored;
    }
    return false;
}

void text_fixture_check(void)
{
    static char read_texts[sizeof texts];
    static int64_t read_offsets[IDS + 1];
    spell_ids();
    embtier_store_options options = small_store_options(TEXT_STORE);
    options.readonly = true;
    embtier_store *store;
    embtier_table *table;
    check_ok(embtier_open(&options, &store));
    check_ok(embtier_table_open(store, "ids", &table));
    check_ok(embtier_get_texts(table, keys, IDS, read_texts, sizeof texts, read_offsets, NULL));
    check(memcmp(read_offsets, offsets, sizeof offsets) == 0 &&
              memcmp(read_texts, texts, (size_t)offsets[IDS]) == 0,
          "the library reads other texts");
    embtier_abandon(store);

    struct model *model = decode(TEXT_STORE, NULL);
    const struct model_table *pages = model_find(model, DECODED_TEXTS);
    for (size_t i = 0; i < IDS; i++) {
        const struct model_row *row = model_get(model_find(model, "ids"), keys[i]);
        check(row && row->values[0] == rows[i], "id %zu has no row, or another", i);
        check(bucket_has(pages, bucket_of(pages, keys[i]), texts + offsets[i],
                         (size_t)(offsets[i + 1] - offsets[i])),
              "id %zu is not where the format page says", i);
    }
    model_free(model);
}
