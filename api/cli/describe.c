/* A table's options and size, as JSON. */
#include "describe.h"

#include <inttypes.h>

const char *const describe_row_types[] = {"float32", "float16", "bfloat16", "int8",
                                          "int32",   "int64",   "float64"};
static const char *const initializer_names[] = {"constant", "uniform", "normal",
                                                "truncated_normal"};

/* A field that the kind does not use is 0, so zeros are left out. */
static json_t *optimizer_json(const embtier_optimizer *optimizer)
{
#define NAMED(field)                                                                               \
    {                                                                                              \
#field, optimizer->field                                                                   \
    }
    const struct {
        const char *name;
        double value;
    } numbers[] = {NAMED(eps),          NAMED(initial_accumulator),
                   NAMED(weight_decay), NAMED(momentum),
                   NAMED(lr_decay),     NAMED(beta1),
                   NAMED(beta2),        NAMED(alpha),
                   NAMED(lr_power),     NAMED(l1),
                   NAMED(l2),           NAMED(l2_shrinkage),
                   NAMED(beta)},
      flags[] = {NAMED(nesterov), NAMED(amsgrad), NAMED(centered)};
    json_t *json =
        json_pack("{s:s,s:f}", "kind", cli_optimizers[optimizer->kind], "lr", optimizer->lr);
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        if (numbers[i].value != 0)
            json_object_set_new(json, numbers[i].name, json_real(numbers[i].value));
    for (size_t i = 0; i < sizeof flags / sizeof *flags; i++)
        if (flags[i].value != 0) json_object_set_new(json, flags[i].name, json_true());
    return json;
}

static json_t *initializer_json(const embtier_initializer *initializer)
{
    const char *kind = initializer_names[initializer->kind];
    if (initializer->kind == EMBTIER_CONSTANT)
        return json_pack("{s:s,s:f}", "kind", kind, "value", initializer->value);
    if (initializer->kind == EMBTIER_UNIFORM)
        return json_pack("{s:s,s:f,s:f}", "kind", kind, "low", initializer->low, "high",
                         initializer->high);
    return json_pack("{s:s,s:f,s:f}", "kind", kind, "mean", initializer->mean, "std",
                     initializer->std);
}

json_t *describe_table(const embtier_table_info *table)
{
    const struct cli_field fields[] = {
        {"name", cli_json_text(table->name)},
        {"rows", cli_json_count(table->rows)},
        {"dim", cli_json_count(table->dim)},
        {"row_type", json_string(describe_row_types[table->row_type])},
        {"admit_after", cli_json_count(table->admit_after)},
        {"waiting_keys", cli_json_count(table->waiting_keys)},
        {"step", cli_json_count(table->step)},
        {"max_batch", cli_json_count(table->max_batch)},
        /* Text, for many JSON readers cannot hold an unsigned 64-bit number. */
        {"seed", json_sprintf("%" PRIu64, table->seed)},
        {"optimizer", optimizer_json(table->optimizer)},
        {"initializer", initializer_json(table->initializer)},
        {0}};
    return cli_json_object(fields);
}
