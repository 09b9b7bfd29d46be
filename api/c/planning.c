/* The public calls that plan a store before it exists: sizing and simulation. */
#include <inttypes.h>

#include "api/c/options.h"

#define MAX_PLANNED_ROWS (UINT64_C(1) << 40)

/* The checked options of a hypothetical store with one table. */
struct planned {
    embtier_store_options options;
    struct table_definition definition;
};

static embtier_status read_planned(const embtier_store_options *store_options,
                                   const embtier_table_options *table_options, struct planned *out)
{
    embtier_status status = read_store_options(store_options, &out->options);
    return status == EMBTIER_OK ? read_table_options("planned", table_options, NULL,
                                                     &out->definition, &(bool){false})
                                : status;
}

/* Like read_planned, but for a store that spills to a directory. It also checks rows. */
static embtier_status read_stored(const embtier_store_options *store_options,
                                  const embtier_table_options *table_options, uint64_t rows,
                                  struct planned *out)
{
    if (rows > MAX_PLANNED_ROWS)
        return fail(EMBTIER_INVALID, "rows is %" PRIu64 "; it must be at most 2^40", rows);
    embtier_status status = read_planned(store_options, table_options, out);
    out->options.path = "."; /* Sizing only asks whether there is a path. */
    return status;
}

embtier_status embtier_dram_for_rows(const embtier_store_options *store_options,
                                     const embtier_table_options *table_options, uint64_t rows,
                                     uint64_t *dram_bytes_out)
{
    struct planned planned;
    embtier_status status = given(dram_bytes_out);
    if (status == EMBTIER_OK) status = read_planned(store_options, table_options, &planned);
    return status == EMBTIER_OK
               ? engine_dram_for_rows(&planned.options, &planned.definition, rows, dram_bytes_out)
               : status;
}

embtier_status embtier_get_sizing(const embtier_store_options *store_options,
                                  const embtier_table_options *table_options, uint64_t rows,
                                  embtier_sizing *sizing_out, size_t size)
{
    struct planned planned;
    embtier_sizing sizing;
    embtier_status status = check_output(sizing_out, size);
    if (status == EMBTIER_OK) status = read_stored(store_options, table_options, rows, &planned);
    if (status == EMBTIER_OK)
        status = engine_sizing(&planned.options, &planned.definition, rows, &sizing);
    if (status == EMBTIER_OK) write_struct(sizing_out, size, &sizing, sizeof sizing);
    return status;
}

embtier_status embtier_simulation_open(const embtier_store_options *store_options,
                                       const embtier_table_options *table_options, uint64_t rows,
                                       uint64_t one_in, embtier_simulation **simulation_out)
{
    struct planned planned;
    embtier_status status = given(simulation_out);
    if (status != EMBTIER_OK) return status;
    *simulation_out = NULL;
    if (one_in == 0 || one_in > MAX_PLANNED_ROWS)
        return fail(EMBTIER_INVALID,
                    "one_in is %" PRIu64 "; it must be from 1, for all keys, to 2^40", one_in);
    status = read_stored(store_options, table_options, rows, &planned);
    return status == EMBTIER_OK ? engine_simulation_open(&planned.options, &planned.definition,
                                                         rows, one_in, simulation_out)
                                : status;
}

static embtier_status simulate(embtier_simulation *simulation, const int64_t *keys,
                               size_t key_count, size_t call_keys, bool applies,
                               embtier_simulated *counts_out, size_t size)
{
    embtier_simulated counts;
    embtier_status status = simulation ? check_output(counts_out, size) : given(simulation);
    if (status == EMBTIER_OK && key_count) status = given(keys);
    if (status != EMBTIER_OK) return status;
    if (key_count > call_keys || call_keys > EMBTIER_MAX_CALL_KEYS)
        return fail(EMBTIER_INVALID, "call_keys is %zu; it must be from key_count, %zu, to %d",
                    call_keys, key_count, EMBTIER_MAX_CALL_KEYS);
    status = engine_simulate(simulation, keys, key_count, call_keys, applies, &counts);
    if (status == EMBTIER_OK) write_struct(counts_out, size, &counts, sizeof counts);
    return status;
}

embtier_status embtier_simulate_lookup(embtier_simulation *simulation, const int64_t *keys,
                                       size_t key_count, size_t call_keys,
                                       embtier_simulated *counts_out, size_t size)
{
    return simulate(simulation, keys, key_count, call_keys, false, counts_out, size);
}

embtier_status embtier_simulate_apply(embtier_simulation *simulation, const int64_t *keys,
                                      size_t key_count, size_t call_keys,
                                      embtier_simulated *counts_out, size_t size)
{
    return simulate(simulation, keys, key_count, call_keys, true, counts_out, size);
}

void embtier_simulation_close(embtier_simulation *simulation)
{
    if (simulation) engine_simulation_close(simulation);
}
