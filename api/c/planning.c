/* The public calls that plan a store before it exists: sizing and simulation. */
#include <inttypes.h>
#include <stdlib.h>

#include "api/c/options.h"

#define MAX_PLANNED_ROWS (UINT64_C(1) << 40)

static embtier_status read_definition(const embtier_table_options *table_options,
                                      struct table_definition *definition_out)
{
    return read_table_options("planned", table_options, NULL, definition_out, &(bool){false});
}

/* Checks the options of a store that spills to a directory. The caller frees out->definitions, even
 * if this fails. */
static embtier_status read_planned(const embtier_store_options *store_options,
                                   const embtier_table_options *const *table_options,
                                   const uint64_t *rows, size_t table_count,
                                   struct planned_store *out)
{
    if (table_count == 0 || table_count > EMBTIER_MAX_TABLES)
        return fail(EMBTIER_INVALID, "table_count is %zu; it must be from 1 to %d", table_count,
                    EMBTIER_MAX_TABLES);
    if (!table_options) return given(table_options);
    if (!rows) return given(rows);
    *out = (struct planned_store){.definitions = calloc(table_count, sizeof *out->definitions),
                                  .rows = rows,
                                  .table_count = table_count};
    if (!out->definitions) return fail_memory();
    embtier_status status = read_store_options(store_options, &out->options);
    out->options.path = "."; /* Sizing only asks whether there is a path. */
    for (size_t t = 0; t < table_count && status == EMBTIER_OK; t++)
        status =
            rows[t] > MAX_PLANNED_ROWS
                ? fail(EMBTIER_INVALID, "rows is %" PRIu64 "; it must be at most 2^40", rows[t])
                : read_definition(table_options[t], &out->definitions[t]);
    return status;
}

embtier_status embtier_dram_for_rows(const embtier_store_options *store_options,
                                     const embtier_table_options *table_options, uint64_t rows,
                                     uint64_t *dram_bytes_out)
{
    embtier_store_options options;
    struct table_definition definition;
    embtier_status status = given(dram_bytes_out);
    if (status == EMBTIER_OK) status = read_store_options(store_options, &options);
    if (status == EMBTIER_OK) status = read_definition(table_options, &definition);
    return status == EMBTIER_OK ? engine_dram_for_rows(&options, &definition, rows, dram_bytes_out)
                                : status;
}

embtier_status embtier_get_sizing_many(const embtier_store_options *store_options,
                                       const embtier_table_options *const *table_options,
                                       const uint64_t *rows, size_t table_count,
                                       embtier_sizing *sizing_out, size_t size)
{
    struct planned_store planned = {0};
    embtier_sizing sizing;
    embtier_status status = check_output(sizing_out, size);
    if (status == EMBTIER_OK)
        status = read_planned(store_options, table_options, rows, table_count, &planned);
    if (status == EMBTIER_OK) status = engine_sizing(&planned, &sizing);
    if (status == EMBTIER_OK) write_struct(sizing_out, size, &sizing, sizeof sizing);
    free(planned.definitions);
    return status;
}

embtier_status embtier_get_sizing(const embtier_store_options *store_options,
                                  const embtier_table_options *table_options, uint64_t rows,
                                  embtier_sizing *sizing_out, size_t size)
{
    return embtier_get_sizing_many(store_options, &table_options, &rows, 1, sizing_out, size);
}

embtier_status embtier_simulation_open_many(const embtier_store_options *store_options,
                                            const embtier_table_options *const *table_options,
                                            const uint64_t *rows, size_t table_count,
                                            uint64_t one_in, embtier_simulation **simulation_out)
{
    struct planned_store planned = {0};
    embtier_status status = given(simulation_out);
    if (status != EMBTIER_OK) return status;
    *simulation_out = NULL;
    if (one_in == 0 || one_in > MAX_PLANNED_ROWS)
        return fail(EMBTIER_INVALID,
                    "one_in is %" PRIu64 "; it must be from 1, for all keys, to 2^40", one_in);
    status = read_planned(store_options, table_options, rows, table_count, &planned);
    if (status == EMBTIER_OK) status = engine_simulation_open(&planned, one_in, simulation_out);
    free(planned.definitions);
    return status;
}

embtier_status embtier_simulation_open(const embtier_store_options *store_options,
                                       const embtier_table_options *table_options, uint64_t rows,
                                       uint64_t one_in, embtier_simulation **simulation_out)
{
    return embtier_simulation_open_many(store_options, &table_options, &rows, 1, one_in,
                                        simulation_out);
}

embtier_status embtier_simulate_many(embtier_simulation *simulation, bool applies,
                                     const int64_t *keys, const size_t *key_counts,
                                     const size_t *call_keys, size_t table_count,
                                     embtier_simulated *counts_out, size_t size)
{
    const embtier_simulated *counts = NULL;
    embtier_status status = simulation ? check_output(counts_out, size) : given(simulation);
    if (status != EMBTIER_OK) return status;
    if (!key_counts) return given(key_counts);
    if (!call_keys) return given(call_keys);
    if (table_count != engine_simulation_tables(simulation))
        return fail(EMBTIER_INVALID,
                    "the simulation has %zu tables, not %zu; give embtier_simulate_many an entry "
                    "for each",
                    engine_simulation_tables(simulation), table_count);
    for (size_t t = 0; t < table_count; t++) {
        if (key_counts[t] && !keys) return given(keys);
        if (key_counts[t] > call_keys[t] || call_keys[t] > EMBTIER_MAX_CALL_KEYS)
            return fail(EMBTIER_INVALID, "call_keys is %zu; it must be from key_count, %zu, to %d",
                        call_keys[t], key_counts[t], EMBTIER_MAX_CALL_KEYS);
    }
    status = engine_simulate(simulation, applies, keys, key_counts, call_keys, &counts);
    for (size_t t = 0; t < table_count && status == EMBTIER_OK; t++)
        write_struct((char *)counts_out + t * size, size, &counts[t], sizeof *counts);
    return status;
}

embtier_status embtier_simulate_lookup(embtier_simulation *simulation, const int64_t *keys,
                                       size_t key_count, size_t call_keys,
                                       embtier_simulated *counts_out, size_t size)
{
    return embtier_simulate_many(simulation, false, keys, &key_count, &call_keys, 1, counts_out,
                                 size);
}

embtier_status embtier_simulate_apply(embtier_simulation *simulation, const int64_t *keys,
                                      size_t key_count, size_t call_keys,
                                      embtier_simulated *counts_out, size_t size)
{
    return embtier_simulate_many(simulation, true, keys, &key_count, &call_keys, 1, counts_out,
                                 size);
}

void embtier_simulation_close(embtier_simulation *simulation)
{
    if (simulation) engine_simulation_close(simulation);
}
