/* The optimizers' kernels. A thread group steps one row by its summed gradient. */
#ifndef TIERS_GPU_KERNELS_TRAIN_CUH
#define TIERS_GPU_KERNELS_TRAIN_CUH

#include "tiers/gpu/kernels/quads.cuh"

#include "ops/optimizers.def"

/* Returns whether this sorted position starts the run of a row that the pass covers. If it does,
 * and the pass steps the hits, the row's count and timestamp are updated and it becomes dirty. The
 * host keeps those of the misses. */
KERNEL bool begin_update(const step_job &job, uint32_t i, row_update *row_out)
{
    if (!job.sums[i]) return false;
    uint32_t place = job.places[i];
    bool hit = place < slot_count(job.cache);
    if (job.pass == (hit ? GPU_STEP_MISSES : GPU_STEP_HITS)) return false;
    gpu_head *head = head_at(job.cache, place);
    if (group_lane() == 0 && job.pass == GPU_STEP_HITS) {
        head->count += head->count < UINT32_MAX;
        head->timestamp = job.step.number;
        head->state = GPU_DIRTY;
    }
    row_out->weights = row_at(job.cache, place);
    row_out->gradient = job.sums[i];
    row_out->trial = job.pass == GPU_TRIAL;
    row_update_shape(row_out, &job.step, &head->key);
    return true;
}

/* Notes a row that became extreme (O3) or, in a trial, one that would overflow. An absent key may
 * get no row, under admit_after, so the host decides whether its overflow counts. */
KERNEL void end_update(const step_job &job, uint32_t i, const row_update &row)
{
    bool beyond = !peak_is_within(row.peak, row.trial ? FLT_MAX : MODERATE_SIZE);
    if (__ballot_sync(group_mask(), beyond) == 0 || group_lane() != 0) return;
    gpu_head *head = head_at(job.cache, job.places[i]);
    if (!row.trial)
        head->extreme = true;
    else if (head->state == GPU_ABSENT)
        head->state = GPU_OVERFLOWS;
    else if (!atomicExch(&job.tally->overflows, 1U))
        job.tally->bad_key = head->key;
}

/* Steps one quad in registers: all its loads come first, and all its stores last. */
template <class Update>
KERNEL void update_quad(const step_job &job, row_update *row, uint32_t column, Update update)
{
    size_t dim = row->format.dim;
    quad weights = weights_quad(row->format, row->weights, column);
    quad gradients = quad_load(row->gradient + column), state[HELD_STATE_PARTS];
    UNROLLED (part, HELD_STATE_PARTS)
        state[part] = part < job.state_parts ? quad_load(row->state + part * dim + column) : quad{};
    UNROLLED (c, 4) {
        row->held = {true,           weights.at[c],  gradients.at[c],
                     state[0].at[c], state[1].at[c], state[2].at[c]};
        row->trial = false;
        row_update_seek(row, column + c);
        update(row);
        weights.at[c] = row->held.weight;
        UNROLLED (part, HELD_STATE_PARTS) state[part].at[c] = held_state(row->held, part);
    }
    weights_quad_store(row->format, row->weights, column, weights, row->rounding_state);
    UNROLLED (part, HELD_STATE_PARTS)
        if (part < job.state_parts) quad_store(row->state + part * dim + column, state[part]);
}

/* A pass that read the whole row has ended in a barrier, so a thread may write any column here. */
template <class Update> KERNEL void update_row(const step_job &job, row_update *row, Update update)
{
    if (job.wide && !row->trial && job.state_parts <= HELD_STATE_PARTS) {
        FOR_COLUMNS (number, row->format.dim / 4) update_quad(job, row, 4 * number, update);
        return;
    }
    FOR_COLUMNS (column, row->format.dim) {
        row_update_seek(row, column);
        update(row);
    }
}

/* Defines each optimizer's kernel, in which an item is a sorted position. */
#define OPTIMIZER(kind, name, first_pass)                                                          \
    KERNEL void name##_step(const step_job &job, uint32_t i)                                       \
    {                                                                                              \
        row_update row = {};                                                                       \
        if (!begin_update(job, i, &row)) return;                                                   \
        name##_factors factors;                                                                    \
        static_assert(sizeof factors <= sizeof job.factors, "step_job has room for the factors");  \
        memcpy(&factors, job.factors, sizeof factors);                                             \
        first_pass(&factors, &row);                                                                \
        update_row(job, &row, [=](row_update *at) { name##_update(factors, at); });                \
        end_update(job, i, row);                                                                   \
    }
#include "ops/optimizers.def"

#endif
