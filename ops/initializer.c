/* An initializer's defaults and checks. The values that it draws are in initial_value.h. */
#include "ops/ops.h"
#include "ops/parameter.h"

/* No draw is further than this many std from the mean. */
enum { NORMAL_REACH = 6 };

embtier_initializer initializer_defaults(embtier_initializer_kind kind)
{
    embtier_initializer initializer = {.size = sizeof initializer, .kind = kind};
#define INITIALIZER_PARAMETER(field, initial, users) initializer.field = (initial);
#include "ops/initializer_parameters.def"
    return initializer;
}

const char *initializer_name(embtier_initializer_kind kind)
{
    static const char *const titles[] = {
#define INITIALIZER(value, name, title) [value] = (title),
#include "ops/initializers.def"
    };
    return titles[kind];
}

bool initializer_parameter(size_t index, embtier_parameter *parameter_out)
{
    static const embtier_parameter parameters[] = {
#define INITIALIZER_PARAMETER(field, initial, users)                                               \
    {.name = #field, .offset = offsetof(embtier_initializer, field), .kinds = (users)},
#include "ops/initializer_parameters.def"
    };
    if (index >= sizeof parameters / sizeof *parameters) return false;
    *parameter_out = parameters[index];
    return true;
}

static embtier_status check_uniform(double low, double high)
{
    embtier_status status = parameter_check("Uniform", "low", low, -FLT_MAX);
    if (status != EMBTIER_OK) return status;
    status = parameter_check("Uniform", "high", high, -FLT_MAX);
    if (status != EMBTIER_OK) return status;
    if (low > high)
        return fail(EMBTIER_INVALID, "Uniform: low is %g, which is above high, %g", low, high);
    return parameter_check("Uniform", "high - low", (double)(float)high - (float)low, -FLT_MAX);
}

static embtier_status check_normal(const char *owner, double mean, double std)
{
    embtier_status status = parameter_check(owner, "mean", mean, -FLT_MAX);
    if (status != EMBTIER_OK) return status;
    status = parameter_check(owner, "std", std, 0);
    if (status != EMBTIER_OK) return status;
    return parameter_check(owner, "|mean| + 6 std", fabs(mean) + NORMAL_REACH * std, 0);
}

static embtier_status check_float32(const embtier_initializer *initializer)
{
    switch (initializer->kind) {
    case EMBTIER_CONSTANT:
        return parameter_check("Constant", "value", initializer->value, -FLT_MAX);
    case EMBTIER_UNIFORM:
        return check_uniform(initializer->low, initializer->high);
    case EMBTIER_NORMAL:
    case EMBTIER_TRUNCATED_NORMAL:
        return check_normal(initializer_name(initializer->kind), initializer->mean,
                            initializer->std);
    }
    return fail(EMBTIER_INVALID, "initializer kind %d is unknown", (int)initializer->kind);
}

double initializer_reach(const embtier_initializer *initializer)
{
    double low = fabs(initializer->low), high = fabs(initializer->high);
    if (initializer->kind == EMBTIER_CONSTANT) return fabs(initializer->value);
    if (initializer->kind == EMBTIER_UNIFORM) return low > high ? low : high;
    return fabs(initializer->mean) + NORMAL_REACH * initializer->std;
}

static embtier_status check_narrow(const embtier_initializer *initializer, embtier_row_type type)
{
    double limit = row_type_limit(type), reach = initializer_reach(initializer);
    if (reach <= limit) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "the initializer's values reach %g, but those of %s rows must stay within %g",
                reach, row_type_name(type), limit);
}

static embtier_status check_plain(const embtier_initializer *initializer, embtier_row_type type)
{
    if (initializer->kind != EMBTIER_CONSTANT)
        return fail(EMBTIER_INVALID, "the initializer of %s rows must be a Constant",
                    row_type_name(type));
    double value = initializer->value, end = type == EMBTIER_INT32 ? 0x1p31 : 0x1p63;
    if (type == EMBTIER_FLOAT64 ? isfinite(value)
                                : value >= -end && value < end && (double)(int64_t)value == value)
        return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "Constant: value is %.17g, but must be a finite number that %s holds exactly",
                value, row_type_name(type));
}

embtier_status initializer_check(const embtier_initializer *initializer, embtier_row_type type)
{
    if (row_type_is_plain(type)) return check_plain(initializer, type);
    embtier_status status = check_float32(initializer);
    if (status != EMBTIER_OK || type == EMBTIER_FLOAT32) return status;
    return check_narrow(initializer, type);
}
