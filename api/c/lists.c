/* The public calls that describe the library's lists, so that programs keep no copies of them. */
#include "api/c/options.h"
#include "base/error.h"
#include "ops/ops.h"

/* Each .def file lists its entries in the order of their values, so the final NULL comes last. */
#define NAME_AT_VALUE(value, name, ...) [value] = #name,

static const char *const POLICIES[] = {
#define POLICY NAME_AT_VALUE
#include "policy/policies.def"
    NULL};

static const char *const OPTIMIZERS[] = {
#define OPTIMIZER NAME_AT_VALUE
#include "ops/optimizers.def"
    NULL};

static const char *const INITIALIZERS[] = {
#define INITIALIZER NAME_AT_VALUE
#include "ops/initializers.def"
    NULL};

static const char *const ROW_TYPES[] = {
#define ROW_TYPE NAME_AT_VALUE
#include "ops/row_types.def"
    NULL};

static const char *const IO_PATHS[] = {"auto", "io_uring", "pread", NULL};
static const char *const SIMD_PATHS[] = {"auto", "scalar", "avx2", "avx512", "neon", NULL};
static const char *const PMEM_KINDS[] = {"memkind", "libpmem", NULL};
static const char *const KEY_TYPES[] = {"int64", "text", "uint64", NULL};
static const char *const ENCODINGS[] = {
    "none", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "q8_0", "q4_0", NULL};

const char *const *embtier_names(embtier_list list)
{
    switch (list) {
    case EMBTIER_LIST_POLICIES:
        return POLICIES;
    case EMBTIER_LIST_OPTIMIZERS:
        return OPTIMIZERS;
    case EMBTIER_LIST_INITIALIZERS:
        return INITIALIZERS;
    case EMBTIER_LIST_ROW_TYPES:
        return ROW_TYPES;
    case EMBTIER_LIST_IO_PATHS:
        return IO_PATHS;
    case EMBTIER_LIST_SIMD_PATHS:
        return SIMD_PATHS;
    case EMBTIER_LIST_PMEM_KINDS:
        return PMEM_KINDS;
    case EMBTIER_LIST_KEY_TYPES:
        return KEY_TYPES;
    case EMBTIER_LIST_ENCODINGS:
        return ENCODINGS;
    }
    return NULL;
}

embtier_status embtier_get_row_type_info(embtier_row_type type, embtier_row_type_info *info_out,
                                         size_t size)
{
    embtier_status status = check_output(info_out, size);
    if (status != EMBTIER_OK) return status;
    if (!row_type_name(type)) return fail(EMBTIER_INVALID, "row_type %d is unknown", (int)type);
    embtier_row_type_info info = {.plain = row_type_is_plain(type),
                                  .trained = row_type_is_trained(type),
                                  .value_bytes = row_format(type, 1).value_bytes,
                                  .limit = row_type_limit(type)};
    write_struct(info_out, size, &info, sizeof info);
    return EMBTIER_OK;
}

embtier_status embtier_get_slot_info(const embtier_optimizer *optimizer,
                                     embtier_slot_info *info_out, size_t size)
{
    embtier_optimizer ours;
    embtier_slot_info info;
    embtier_status status = check_output(info_out, size);
    if (status == EMBTIER_OK) status = read_optimizer(optimizer, &ours);
    if (status == EMBTIER_OK) status = optimizer_describe_state(&ours, &info);
    if (status == EMBTIER_OK) write_struct(info_out, size, &info, sizeof info);
    return status;
}

embtier_status embtier_get_parameter(embtier_list list, size_t index,
                                     embtier_parameter *parameter_out, size_t size)
{
    embtier_status status = check_output(parameter_out, size);
    if (status != EMBTIER_OK) return status;
    if (list != EMBTIER_LIST_OPTIMIZERS && list != EMBTIER_LIST_INITIALIZERS)
        return fail(EMBTIER_INVALID, "list is %d; only optimizers and initializers have parameters",
                    (int)list);
    embtier_parameter parameter;
    bool found = list == EMBTIER_LIST_OPTIMIZERS ? optimizer_parameter(index, &parameter)
                                                 : initializer_parameter(index, &parameter);
    if (!found) return fail(EMBTIER_NOT_FOUND, "there is no parameter %zu", index);
    write_struct(parameter_out, size, &parameter, sizeof parameter);
    return EMBTIER_OK;
}

embtier_status embtier_get_counter(size_t index, embtier_counter *counter_out, size_t size)
{
    static const embtier_counter counters[] = {
#define COUNTER(field, text)                                                                       \
    {.name = #field, .help = (text), .offset = offsetof(embtier_stats, field)},
#define INTERNAL_COUNTER(field, text)
#include "engine/core/counters.def"
    };
    embtier_status status = check_output(counter_out, size);
    if (status != EMBTIER_OK) return status;
    if (index >= sizeof counters / sizeof *counters)
        return fail(EMBTIER_NOT_FOUND, "there is no counter %zu", index);
    write_struct(counter_out, size, &counters[index], sizeof *counters);
    return EMBTIER_OK;
}
