/* A user's program, built against the installed library alone. */
#include <embtier.h>
#include <stdio.h>
#include <string.h>

/* A compiled program keeps the first release's values of these macros, and the ABI check cannot see
 * macros. */
_Static_assert(EMBTIER_STORED_MAX_BATCH == UINT64_MAX, "a marker changed");
_Static_assert(EMBTIER_MIN_DRAM_BYTES <= 1 << 20, "a limit narrowed");
_Static_assert(EMBTIER_MIN_PMEM_BYTES <= 1 << 20, "a limit narrowed");
_Static_assert(EMBTIER_MIN_GPU_BYTES <= 1 << 20, "a limit narrowed");
_Static_assert(EMBTIER_MAX_DIM >= 16384, "a limit narrowed");
_Static_assert(EMBTIER_MAX_TABLES >= 4096, "a limit narrowed");
_Static_assert(EMBTIER_MAX_NAME_BYTES >= 255, "a limit narrowed");
_Static_assert(EMBTIER_MAX_CALL_KEYS >= 1 << 30, "a limit narrowed");
_Static_assert(EMBTIER_MAX_FEATURES >= 65536, "a limit narrowed");
_Static_assert(EMBTIER_MAX_META_BYTES >= 1 << 30, "a limit narrowed");
_Static_assert(EMBTIER_MAX_THREADS >= 256, "a limit narrowed");
_Static_assert(EMBTIER_MAX_SHARDS >= 65536, "a limit narrowed");

int main(void)
{
    embtier_store *store = NULL;
    embtier_table *table;
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.dim = 1;
    const int64_t key = 7;
    float written = 2.5F, read = 0;
    if (embtier_open(NULL, &store) || embtier_table_create(store, "users", &options, &table) ||
        embtier_upsert(table, &key, 1, &written, NULL) ||
        embtier_lookup(table, &key, 1, &read, NULL))
        fprintf(stderr, "%s\n", embtier_last_error());
    embtier_abandon(store);
    return read != written || EMBTIER_TABLE_LR != -1e300 ||
           strcmp(embtier_version(), EMBTIER_VERSION) != 0;
}
