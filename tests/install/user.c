/* A user's program, built against the installed library alone. */
#include <embtier.h>
#include <stdio.h>
#include <string.h>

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
    return read != written || strcmp(embtier_version(), EMBTIER_VERSION) != 0;
}
