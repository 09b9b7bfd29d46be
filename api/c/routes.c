/* The public calls with which a client routes a table's keys to shards, pools their rows and sums
 * their gradients. They run the kernels that a table does, so they give the same bits. */
#include <stdlib.h>
#include <string.h>

#include "api/c/feature_checks.h"
#include "ops/ops.h"
#include "tiers/ssd/ssd.h"

#define PADDING UINT32_MAX

struct route {
    struct feature *features;
    size_t count, key_count;
};

static embtier_status read_routed(const embtier_feature *input, struct call_shape shape,
                                  uint32_t dim, embtier_row_type type, struct feature *out)
{
    *out = (struct feature){.keys = input->keys,
                            .count = input->key_count,
                            .offsets = input->offsets,
                            .bag_count = input->bag_count,
                            .out = input->rows_out,
                            .gradients = input->gradients};
    embtier_status status = read_call_options(input->options, &out->options);
    if (status != EMBTIER_OK) return status;
    if (feature_is_on_gpu(out) || out->options.out_type != EMBTIER_FLOAT32)
        return fail(EMBTIER_UNSUPPORTED,
                    "the rows of servers go only to float32 arrays on the host");
    if (out->count) status = given(input->keys);
    if (status == EMBTIER_OK && out->offsets) status = check_offsets(out);
    if (status != EMBTIER_OK || !(shape.has_output || shape.has_gradients)) return status;
    if (shape.has_output && shape.has_gradients) status = given(input->offsets);
    if (!out->options.row_stride) out->options.row_stride = dim;
    if (status == EMBTIER_OK) status = check_type(out, shape, type);
    return status == EMBTIER_OK ? check_arrays(out, shape, dim) : status;
}

/* Free route->features even if this fails. */
static embtier_status route_read(struct route *route, const embtier_feature *features, size_t count,
                                 struct call_shape shape, uint32_t dim, embtier_row_type type)
{
    *route = (struct route){.count = count};
    if (count < 1 || count > EMBTIER_MAX_FEATURES)
        return fail(EMBTIER_INVALID, "feature_count is %zu; it must be from 1 to %d", count,
                    EMBTIER_MAX_FEATURES);
    if (dim < 1 || dim > EMBTIER_MAX_DIM || !row_type_name(type))
        return fail(EMBTIER_INVALID, "no table has dim %u and row type %d", dim, type);
    if (!features) return given(features);
    if (!(route->features = calloc(count, sizeof *route->features))) return fail_memory();
    for (size_t f = 0; f < count; f++) {
        embtier_feature input;
        embtier_status status = read_feature_struct((const char *)features + f * features->size,
                                                    features->size, &input);
        if (status != EMBTIER_OK) return status;
        if (input.key_count > EMBTIER_MAX_CALL_KEYS - route->key_count)
            return fail(EMBTIER_INVALID, "a call takes at most %d keys; split it",
                        EMBTIER_MAX_CALL_KEYS);
        route->key_count += input.key_count;
        status = read_routed(&input, shape, dim, type, &route->features[f]);
        if (status != EMBTIER_OK) return status;
    }
    return EMBTIER_OK;
}

static struct bags bags_of(const struct feature *feature)
{
    return (struct bags){feature->offsets, feature->bag_count, feature->options.weights,
                         feature->options.combiner};
}

/* ---- Keys ---- */

/* Lists the distinct keys in order of appearance, and returns their number. slots is a zeroed hash
 * table, in which a key is its place plus 1. */
static uint32_t list_distinct(const struct route *route, uint32_t *slots, size_t mask,
                              int64_t *distinct, uint32_t *places)
{
    uint32_t count = 0;
    for (const struct feature *each = route->features; each < route->features + route->count;
         each++) {
        for (size_t i = 0; i < each->count; i++) {
            int64_t key = each->keys[i];
            if (feature_pads(each, key)) {
                *places++ = PADDING;
                continue;
            }
            size_t at = key_to_hash(key, (uintptr_t)slots) & mask;
            while (slots[at] && distinct[slots[at] - 1] != key) at = (at + 1) & mask;
            if (!slots[at]) {
                distinct[count++] = key;
                slots[at] = count;
            }
            *places++ = slots[at] - 1;
        }
    }
    return count;
}

embtier_status embtier_route_keys(const embtier_feature *features, size_t feature_count,
                                  uint32_t shard_count, int64_t *keys_out, uint64_t *starts_out,
                                  uint32_t *places_out)
{
    struct route route;
    uint32_t *slots = NULL;
    int64_t *distinct = NULL;
    size_t slot_count = 2;
    embtier_status status =
        route_read(&route, features, feature_count, KEYS_ONLY, 1, EMBTIER_FLOAT32);
    if (status == EMBTIER_OK) status = embtier_shard_keys(NULL, 0, shard_count, NULL);
    if (status != EMBTIER_OK) goto done;
    while (slot_count < 2 * route.key_count) slot_count *= 2;
    slots = calloc(slot_count, sizeof *slots);
    distinct = malloc(route.key_count * sizeof *distinct + 1);
    if (!slots || !distinct) {
        status = fail_memory();
        goto done;
    }
    if (!starts_out || (route.key_count && (!keys_out || !places_out))) {
        status = fail(EMBTIER_INVALID, "keys_out, starts_out or places_out is NULL");
        goto done;
    }
    uint32_t count = list_distinct(&route, slots, slot_count - 1, distinct, places_out);

    /* A counting sort by shard. Each key's slot holds first its shard, and then its new place. */
    engine_shard_keys(distinct, count, shard_count, slots);
    memset(starts_out, 0, (shard_count + 1) * sizeof *starts_out);
    for (uint32_t i = 0; i < count; i++) starts_out[slots[i]]++;
    for (uint32_t shard = 0; shard < shard_count; shard++)
        starts_out[shard + 1] += starts_out[shard];
    for (uint32_t i = count; i-- > 0;) {
        slots[i] = (uint32_t)--starts_out[slots[i]];
        keys_out[slots[i]] = distinct[i];
    }
    for (size_t i = 0; i < route.key_count; i++)
        if (places_out[i] != PADDING) places_out[i] = slots[places_out[i]];
done:
    free(distinct);
    free(slots);
    free(route.features);
    return status;
}

/* ---- Rows ---- */

static void emit_rows(const struct feature *feature, struct call_shape shape,
                      const struct reading *reading)
{
    const struct kernels *kernels = kernels_select(EMBTIER_SIMD_AUTO);
    const struct bags bags = bags_of(feature);
    if (shape.has_gradients) {
        kernels->weight_gradients(reading, &bags, feature->gradients, feature->out);
    } else if (feature->offsets) {
        kernels->pool(reading, &bags, feature->out);
    } else {
        kernels->gather(reading, feature->out);
        for (size_t i = 0; i < feature->count; i++)
            if (!reading->rows[i])
                memset((char *)feature->out + i * reading->stride * reading->format.value_bytes, 0,
                       reading->format.stored_bytes);
    }
}

static embtier_status route_rows(const embtier_feature *features, size_t count,
                                 struct call_shape shape, uint32_t dim, embtier_row_type type,
                                 const uint32_t *places, const char *rows, const uint8_t *found)
{
    struct route route;
    const void **pointers = NULL;
    embtier_status status = route_read(&route, features, count, shape, dim, type);
    if (status != EMBTIER_OK) goto done;
    if (!(pointers = malloc(route.key_count * sizeof *pointers + 1))) {
        status = fail_memory();
        goto done;
    }
    /* A shard has decoded any narrow rows. */
    struct row_format format = row_format(row_type_is_plain(type) ? type : EMBTIER_FLOAT32, dim);
    for (const struct feature *each = route.features; each < route.features + count; each++) {
        uint8_t *found_out = shape.has_gradients ? NULL : each->options.found;
        if (each->count && (!places || !rows || (found_out && !found))) {
            status = fail(EMBTIER_INVALID, "places, rows or found is NULL");
            goto done;
        }
        for (size_t i = 0; i < each->count; i++, places++) {
            pointers[i] = *places == PADDING ? NULL : rows + (size_t)*places * format.stored_bytes;
            if (found_out) found_out[i] = *places != PADDING && found[*places];
        }
        if (each->out)
            emit_rows(each, shape,
                      &(struct reading){format, pointers, each->count,
                                        (float)each->options.max_norm, each->options.row_stride});
    }
done:
    free(pointers);
    free(route.features);
    return status;
}

embtier_status embtier_route_rows(const embtier_feature *features, size_t feature_count,
                                  uint32_t dim, embtier_row_type row_type, const uint32_t *places,
                                  const void *rows, const uint8_t *found)
{
    return route_rows(features, feature_count, LOOKUP, dim, row_type, places, rows, found);
}

embtier_status embtier_route_weight_gradients(const embtier_feature *features, size_t feature_count,
                                              uint32_t dim, embtier_row_type row_type,
                                              const uint32_t *places, const float *rows)
{
    return route_rows(features, feature_count, WEIGHT_GRADIENTS, dim, row_type, places,
                      (const char *)rows, NULL);
}

/* ---- Gradients ---- */

/* Points each key at its gradient, or at NULL for padding. Fills factors unless that is NULL. */
static void list_gradients(const struct route *route, const float **rows, float *factors)
{
    for (const struct feature *each = route->features; each < route->features + route->count;
         each++) {
        const int64_t *offsets = each->offsets;
        for (size_t i = 0, row = 0; i < each->count; i++) {
            while (offsets && (size_t)offsets[row + 1] <= i) row++;
            rows[i] = feature_pads(each, each->keys[i])
                          ? NULL
                          : each->gradients + (offsets ? row : i) * each->options.row_stride;
            if (factors) factors[i] = 1;
        }
        const struct bags bags = bags_of(each);
        if (factors && offsets)
            kernels_select(EMBTIER_SIMD_AUTO)
                ->bag_factors((const void *const *)rows, &bags, factors);
        rows += each->count;
        if (factors) factors += each->count;
    }
}

/* Groups the keys' positions by place, in order of appearance. starts must be zeroed. */
static embtier_status group_positions(const uint32_t *places, size_t count, size_t distinct_count,
                                      uint32_t *starts, uint32_t *positions)
{
    for (size_t i = 0; i < count; i++)
        if (places[i] < distinct_count) starts[places[i]]++;
    for (size_t place = 0; place < distinct_count; place++)
        if (!starts[place]) return fail(EMBTIER_INVALID, "no key has place %zu", place);
    for (size_t place = 0; place < distinct_count; place++) starts[place + 1] += starts[place];
    for (size_t i = count; i-- > 0;)
        if (places[i] < distinct_count) positions[--starts[places[i]]] = (uint32_t)i;
    return EMBTIER_OK;
}

static embtier_status fail_not_finite(const struct route *route, size_t position)
{
    const struct feature *feature = route->features;
    for (; position >= feature->count; feature++) position -= feature->count;
    return fail(EMBTIER_INVALID,
                "the gradient of key %lld is not finite, once summed and scaled, so no row "
                "changed; skip this step, or lower the learning rate or loss scale",
                (long long)feature->keys[position]);
}

embtier_status embtier_route_gradients(const embtier_feature *features, size_t feature_count,
                                       uint32_t dim, embtier_row_type row_type,
                                       const uint32_t *places, size_t distinct_count,
                                       float *sums_out)
{
    struct route route;
    const float **rows = NULL;
    embtier_status status = route_read(&route, features, feature_count, APPLY, dim, row_type);
    if (status != EMBTIER_OK || distinct_count == 0) goto done;
    size_t count = route.key_count;
    if (!places || !sums_out || distinct_count > count) {
        status = fail(EMBTIER_INVALID, "places and distinct_count must be from embtier_route_keys, "
                                       "and sums_out must not be NULL");
        goto done;
    }
    /* One allocation holds two arrays of pointers, and then three of 4-byte values. */
    if (!(rows = calloc(count + 1, 2 * sizeof *rows + 3 * sizeof(uint32_t)))) {
        status = fail_memory();
        goto done;
    }
    const float **sums = rows + count;
    uint32_t *positions = (uint32_t *)(sums + count), *starts = positions + count;
    float *factors = NULL;
    for (const struct feature *each = route.features; each < route.features + route.count; each++)
        if (feature_has_factors(each)) factors = (float *)(starts + count + 1);
    list_gradients(&route, rows, factors);
    status = group_positions(places, count, distinct_count, starts, positions);
    if (status != EMBTIER_OK) goto done;
    size_t bad = kernels_select(EMBTIER_SIMD_AUTO)
                     ->sum(&(struct gradients){.rows = rows, .factors = factors, .dim = dim},
                           positions, starts, distinct_count,
                           route.features->options.gradient_scale, sums_out, sums, &(bool){0});
    if (bad < distinct_count) {
        status = fail_not_finite(&route, positions[starts[bad]]);
        goto done;
    }
    /* The kernel left single gradients where they were, and packed the other sums at the front. */
    for (size_t place = distinct_count; place-- > 0;)
        memmove(sums_out + place * dim, sums[place], dim * sizeof *sums_out);
done:
    free(rows);
    free(route.features);
    return status;
}
