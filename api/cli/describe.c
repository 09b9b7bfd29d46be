/* A table's options and size, as JSON. */
#include "describe.h"

json_t *describe_table(const embtier_table_info *table)
{
    const struct cli_field fields[] = {{"name", cli_json_text(table->name)},
                                       {"rows", cli_json_count(table->rows)},
                                       {"waiting_keys", cli_json_count(table->waiting_keys)},
                                       {0}};
    struct description description = description_of(table);
    json_t *json = cli_json_object(fields), *options = description_json(&description);
    bool ok = json_object_update(json, options) == 0;
    json_decref(options);
    if (!ok) json_decref(json);
    return ok ? json : NULL;
}
