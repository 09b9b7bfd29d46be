/* An optimizer's defaults, checks and state, looked up by its kind. */
#include "ops/float_mode.h"
#include "ops/ops.h"
#include "ops/optimizers.def"
#include "ops/parameter.h"

enum range { NOT_NEGATIVE, BELOW_ONE, UP_TO_ONE, ANY, FLAG };

/* A field has one range in every kind that uses it. */
static const struct field {
    const char *name;
    size_t offset;
    enum range range;
} FIELDS[] = {
#define OPTIMIZER_PARAMETER(field, range) {#field, FIELD(field), range},
#include "ops/optimizer_parameters.def"
};
enum { FIELD_COUNT = sizeof FIELDS / sizeof *FIELDS };

/* Returns NULL if the kind is unknown. */
static const struct optimizer_kind *find_kind(embtier_optimizer_kind kind)
{
    switch (kind) {
#define OPTIMIZER(kind, name, first_pass)                                                          \
    case kind:                                                                                     \
        return &name##_kind;
#include "ops/optimizers.def"
    }
    return NULL;
}

/* Returns NULL if the kind does not use the field. */
static const struct parameter *find_parameter(const struct optimizer_kind *kind,
                                              const struct field *field)
{
    for (size_t p = 0; p < sizeof kind->parameters / sizeof *kind->parameters; p++)
        if (kind->parameters[p].field == field->offset) return &kind->parameters[p];
    return NULL;
}

embtier_optimizer optimizer_defaults(embtier_optimizer_kind kind)
{
    embtier_optimizer optimizer = {.size = sizeof optimizer, .kind = kind};
    const struct optimizer_kind *known = find_kind(kind);
    for (const struct field *field = FIELDS; known && field < FIELDS + FIELD_COUNT; field++) {
        const struct parameter *parameter = find_parameter(known, field);
        if (parameter && field->range != FLAG)
            memcpy((char *)&optimizer + field->offset, &parameter->initial, sizeof(double));
    }
    return optimizer;
}

const char *optimizer_name(embtier_optimizer_kind kind)
{
    const struct optimizer_kind *known = find_kind(kind);
    return known ? known->name : "unknown";
}

bool optimizer_parameter(size_t index, embtier_parameter *parameter_out)
{
    if (index >= FIELD_COUNT) return false;
    const struct field *field = &FIELDS[index];
    *parameter_out = (embtier_parameter){
        .name = field->name, .offset = field->offset, .is_flag = field->range == FLAG};
    const struct optimizer_kind *kind;
    for (unsigned k = 0; (kind = find_kind((embtier_optimizer_kind)k)); k++)
        if (find_parameter(kind, field)) parameter_out->kinds |= UINT64_C(1) << k;
    return true;
}

static embtier_status fail_unknown(embtier_optimizer_kind kind)
{
    return fail(EMBTIER_INVALID, "optimizer kind %d is unknown", (int)kind);
}

static embtier_status check_field(const struct optimizer_kind *kind, const struct field *field,
                                  const embtier_optimizer *optimizer)
{
    const unsigned char *at = (const unsigned char *)optimizer + field->offset;
    double value = *at;
    if (field->range != FLAG) memcpy(&value, at, sizeof value);
    if (value != 0 && !find_parameter(kind, field))
        return fail(EMBTIER_INVALID, "%s: %s is %g, but this optimizer does not use it; leave it 0",
                    kind->name, field->name, value);
    if ((field->range == BELOW_ONE && value >= 1) || (field->range == UP_TO_ONE && value > 1))
        return fail(EMBTIER_INVALID, "%s: %s is %g, but must be %s 1", kind->name, field->name,
                    value, field->range == BELOW_ONE ? "below" : "at most");
    return parameter_check(kind->name, field->name, value, field->range == ANY ? -FLT_MAX : 0);
}

embtier_status optimizer_check(const embtier_optimizer *optimizer)
{
    const struct optimizer_kind *kind = find_kind(optimizer->kind);
    if (!kind) return fail_unknown(optimizer->kind);
    for (const struct field *field = FIELDS; field < FIELDS + FIELD_COUNT; field++) {
        embtier_status status = check_field(kind, field, optimizer);
        if (status != EMBTIER_OK) return status;
    }
    return kind->check ? kind->check(optimizer) : EMBTIER_OK;
}

static struct state_shape state_of(const embtier_optimizer *optimizer)
{
    const struct optimizer_kind *kind = find_kind(optimizer->kind);
    return kind ? kind->state(optimizer) : (struct state_shape){.family = optimizer->kind};
}

embtier_status optimizer_describe_state(const embtier_optimizer *optimizer,
                                        embtier_slot_info *info_out)
{
    if (!find_kind(optimizer->kind)) return fail_unknown(optimizer->kind);
    struct state_shape state = state_of(optimizer);
    *info_out = (embtier_slot_info){.family = state.family,
                                    .row_wise = state.row_wise,
                                    .count = state.count,
                                    .names = state.names};
    return EMBTIER_OK;
}

bool optimizer_same_state(const embtier_optimizer *a, const embtier_optimizer *b)
{
    struct state_shape first = state_of(a), second = state_of(b);
    if (first.family != second.family || first.count != second.count) return false;
    for (uint32_t i = 0; i < first.count; i++)
        if (strcmp(first.names[i], second.names[i]) != 0) return false;
    return true;
}

uint32_t optimizer_state_floats(const embtier_optimizer *optimizer, uint32_t dim)
{
    struct state_shape state = state_of(optimizer);
    return state.count * (state.row_wise ? 1 : dim);
}

struct state_layout optimizer_state_layout(const embtier_optimizer *optimizer, uint32_t dim)
{
    struct state_shape state = state_of(optimizer);
    uint32_t each = state.row_wise ? 1 : dim;
    return (struct state_layout){state.count * each, state.first_square * each,
                                 (state.first_square + state.square_count) * each};
}

static __attribute__((noinline)) bool reach_fits(const struct step *step)
{
    double reach = INFINITY;
    switch (step->optimizer->kind) {
#define OPTIMIZER(kind, name, first_pass)                                                          \
    case kind:                                                                                     \
        reach = name##_reach(name##_prepare(step->optimizer, step->lr, step->number));             \
        break;
#include "ops/optimizers.def"
    }
    return reach <= FLT_MAX / 2; /* The other half is room for rounding. */
}

bool step_is_bounded(const struct step *step)
{
    float_mode mode = float_mode_enter();
    bool bounded = reach_fits(step);
    float_mode_leave(mode);
    return bounded;
}

static __attribute__((noinline)) void write_fresh_state(const embtier_optimizer *optimizer,
                                                        uint32_t dim, float *state_out)
{
    struct state_shape state = state_of(optimizer);
    if (state.count == 0) return;
    size_t each = state.row_wise ? 1 : dim;
    float first = (float)optimizer->initial_accumulator;
    for (size_t at = 0; at < each; at++) state_out[at] = first;
    for (size_t at = each; at < state.count * each; at++) state_out[at] = 0;
}

void optimizer_fresh_state(const embtier_optimizer *optimizer, uint32_t dim, float *state_out)
{
    float_mode mode = float_mode_enter();
    write_fresh_state(optimizer, dim, state_out);
    float_mode_leave(mode);
}
