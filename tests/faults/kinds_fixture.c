/* "squares" has uint64 keys, both bounds, and a packed index of several chunks with repeats.
 * "rising" is packed densely. "attached" has one row that was written, and one that was removed. */
#include "kinds_fixture.h"

#include "api/c/options.h"
#include "decoder.h"
#include "disk.h"
#include "harness.h"
#include "model/compare.h"

enum { SQUARES = 900, ROWS = 8, WRITTEN = 2, REMOVED = 5, MAX_ROWS = 1000, EXPIRE_AFTER = 6 };

static int64_t square_key(int64_t i)
{
    return INT64_MIN + i * i;
}

static void fill(embtier_store *store, const struct model_spec *spec, int64_t count)
{
    embtier_table_options options = model_table_options(spec);
    embtier_table *table;
    check_ok(embtier_table_create(store, spec->name, &options, &table));
    for (int64_t i = 0; i < count; i++)
        check_ok(embtier_upsert(table, &(int64_t){spec->max_rows ? square_key(i) : i - 3}, 1,
                                &(float){(float)i}, NULL));
}

/* The parsers of tensor files do not read the simulated disk, so this goes to the engine. */
static void attach(embtier_store *store)
{
    disk_put(KINDS_TENSOR, (float[ROWS]){0, 1, 2, 3, 4, 5, 6, 7}, ROWS * sizeof(float));
    const struct tensor_extent extent = {ROWS, .weights.path = KINDS_TENSOR};
    const struct attachment attachment = {EMBTIER_ENCODING_FLOAT32, 1, .extents = &extent,
                                          .extent_count = 1};
    const embtier_table_options options = {sizeof options, .dim = 1};
    struct table_definition definition;
    embtier_table *table;
    check_ok(read_table_options("attached", &options, NULL, &definition, &(bool){false}));
    check_ok(engine_attach(store, &definition, &attachment, false, &table));
    check_ok(embtier_upsert(table, &(int64_t){WRITTEN}, 1, &(float){-1}, NULL));
    check_ok(embtier_remove(table, &(int64_t){REMOVED}, 1, NULL, NULL));
}

void kinds_fixture_make(void)
{
    embtier_store_options options = small_store_options(KINDS_STORE);
    struct model_spec squares = model_spec("squares", 1, EMBTIER_SGD);
    struct model_spec rising = model_spec("rising", 1, EMBTIER_SGD);
    squares.key_type = EMBTIER_KEY_UINT64;
    squares.max_rows = MAX_ROWS;
    squares.expire_after = EXPIRE_AFTER;
    embtier_store *store;
    check_ok(embtier_open(&options, &store));
    fill(store, &squares, SQUARES);
    fill(store, &rising, ROWS);
    check_ok(embtier_pack(store));
    attach(store);
    check_ok(embtier_close(store));
}

static void check_row(const struct model_table *table, int64_t key, float value)
{
    const struct model_row *row = model_get(table, key);
    check(row && row->values[0] == value, "'%s' lacks the row %g", table->spec.name, value);
}

void kinds_fixture_check(void)
{
    struct model *model = decode(KINDS_STORE, NULL);
    const struct model_table *squares = model_find(model, "squares");
    const struct model_table *attached = model_find(model, "attached");
    check(squares->spec.key_type == EMBTIER_KEY_UINT64 && squares->spec.max_rows == MAX_ROWS &&
              squares->spec.expire_after == EXPIRE_AFTER,
          "'squares' has other options");
    for (int64_t i = 0; i < SQUARES; i++) check_row(squares, square_key(i), (float)i);
    for (int64_t i = 0; i < ROWS; i++) {
        check_row(model_find(model, "rising"), i - 3, (float)i);
        if (i != REMOVED) check_row(attached, i, i == WRITTEN ? -1 : (float)i);
    }
    check(!model_get(attached, REMOVED), "the removed row is there");

    embtier_store_options options = small_store_options(KINDS_STORE);
    embtier_store *store;
    check_ok(embtier_verify(KINDS_STORE, NULL));
    check_ok(embtier_open(&options, &store));
    const char *wrong = model_compare(model, store);
    check(!wrong, "the library reads the new kinds of table otherwise: %s", wrong);
    embtier_abandon(store);
    model_free(model);
}
