/* The tables of a run or a plan. */
#include "tables.h"

json_t *run_table_json(const struct run_table *table, uint64_t ids, uint64_t distinct_ids,
                       uint64_t rows)
{
    const struct description *description = &table->description;
    const struct cli_field fields[] = {
        {"dim", cli_json_count(description->dim)},
        {"dtype", json_string(cli_row_type_name(description->row_type))},
        {"optimizer", json_string(cli_optimizer_name(description->optimizer.kind))},
        {"key_type", json_string(cli_key_type_name(description->key_type))},
        {"rows", cli_json_count(rows)},
        {"ids", cli_json_count(ids)},
        {"distinct_ids", cli_json_count(distinct_ids)},
        {0}};
    return cli_json_object(fields);
}
