/* Chooses the sizes to simulate, and searches among them for the one to recommend. */
#include "plan.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

/* With no target, the recommendation may be this far below the best hit rate. */
#define TOLERATED_HIT_RATE 0.01
/* Hit rates that differ by less than this are a tie, which the earlier policy wins. */
#define SAME_HIT_RATE 0.002
/* Prices are a tie if they differ by less than this share of the memory's and the SSD's cost. */
#define SAME_COST 0.001

enum { FINENESS = 16 };

/* Rounds bytes up to a power of two that is a valid DRAM size with that much PMEM: at least 1/256
 * of the PMEM, and within MAX_HOST_BYTES in total. */
static uint64_t round_up_dram(uint64_t bytes, uint64_t pmem_bytes)
{
    uint64_t rounded = MIB;
    while (rounded < MAX(bytes, pmem_bytes / 256) && 2 * rounded + pmem_bytes <= MAX_HOST_BYTES)
        rounded *= 2;
    return rounded;
}

/* Lists powers of two, from a small part of the workload's ids up to a size that caches every row.
 * If there are too many, it leaves some out at even steps. */
static void default_dram_sizes(const struct plan *plan, struct size_list *dram)
{
    uint64_t seen = round_up_dram(plan_dram_for_all(plan, false), 0);
    uint64_t whole = round_up_dram(plan_dram_for_all(plan, true), 0);
    uint64_t least = MAX(seen >> (MAX_DEFAULT_SIZES - 1 - (whole > seen)), MIB);
    size_t doublings = (size_t)ilogb((double)whole / (double)least);
    dram->count = MIN(doublings + 1, MAX_DEFAULT_SIZES);
    for (size_t i = 0; i < dram->count; i++)
        dram->bytes[i] = least << (i * doublings / MAX(dram->count - 1, 1));
}

void plan_list_points(struct plan *plan)
{
    const struct plan_options *options = &plan->options;
    struct size_list dram = options->dram;
    if (dram.count == 0) default_dram_sizes(plan, &dram);
    plan->size_count = options->gpu.count * options->pmem.count * dram.count;
    plan->points = cli_allocate(plan_point_count(plan), sizeof *plan->points);
    for (size_t i = 0; i < plan_point_count(plan); i++) {
        struct point *point = &plan->points[i];
        size_t size = i % plan->size_count, line = size / dram.count, step = size % dram.count;
        point->policy = (embtier_policy)(options->first_policy + i / plan->size_count);
        point->gpu_bytes = options->gpu.bytes[line / options->pmem.count];
        point->pmem_bytes = options->pmem.bytes[line % options->pmem.count];
        point->dram_bytes = dram.bytes[step];
        /* A large PMEM needs more DRAM, so the default sizes start higher. */
        if (options->dram.count == 0)
            point->dram_bytes = round_up_dram(
                MAX(point->dram_bytes, step ? 2 * point[-1].dram_bytes : 0), point->pmem_bytes);
    }
}

/* Simulates points whose sizes and policies are set, and fills in all their predictions. */
static int predict(struct plan *plan, struct point *points, size_t count)
{
    int status = plan_evaluate(plan, points, count);
    for (size_t i = 0; i < count && status == CLI_OK; i++) {
        point_settle(plan, &points[i]);
        point_price(plan, &points[i]);
    }
    return status;
}

/* A search for the cheapest point that reaches the plan's goal under one outlook. */
struct search {
    enum outlook outlook;
    bool has_best;
    struct point best;
};

bool point_reaches(const struct plan *plan, const struct point *point, enum outlook outlook)
{
    const struct steady *steady = &point->steady[outlook];
    /* Ids that come in phases can pull every size's low end down to the same hit rate. */
    if (outlook != OUTLOOK_HIGH && point->steady[OUTLOOK_SEEN].hit_rate < plan->goal_seen_hit_rate)
        return false;
    return steady->hit_rate >= plan->goal_hit_rate &&
           (double)steady->machines * steady->ids_per_s >= (double)plan->options.target_ids_per_s;
}

static uint64_t all_bytes(const struct point *point)
{
    return point->gpu_bytes + point->dram_bytes + point->pmem_bytes;
}

/* Returns -1, 0 or 1 if price is below the best point's, ties with it, or is above it. */
static int compare_price(const struct search *search, double price)
{
    const struct steady *best = &search->best.steady[search->outlook];
    double tie = SAME_COST * (double)best->machines * search->best.cost;
    return (price > best->price + tie) - (price < best->price - tie);
}

static bool is_better(const struct search *search, const struct point *point)
{
    const struct steady *steady = &point->steady[search->outlook];
    int order = compare_price(search, steady->price);
    if (order) return order < 0;
    if (all_bytes(point) != all_bytes(&search->best))
        return all_bytes(point) < all_bytes(&search->best);
    return steady->hit_rate > search->best.steady[search->outlook].hit_rate + SAME_HIT_RATE;
}

static void consider(const struct plan *plan, struct search *search, const struct point *point)
{
    if (!point_reaches(plan, point, search->outlook)) return;
    if (!search->has_best || is_better(search, point)) search->best = *point;
    search->has_best = true;
}

/* The sizes between two points that differ only in DRAM. */
struct gap {
    struct point low, high;
};

/* Returns the gap's midpoint: geometric while the gap is wide, and arithmetic after that. */
static struct point trial_in(const struct gap *gap)
{
    uint64_t low = gap->low.dram_bytes, high = gap->high.dram_bytes;
    int doublings = ilogb((double)high / (double)low);
    return (struct point){.gpu_bytes = gap->high.gpu_bytes,
                          .dram_bytes = doublings > 1 ? low << doublings / 2 : (low + high) / 2,
                          .pmem_bytes = gap->high.pmem_bytes,
                          .policy = gap->high.policy};
}

/* Returns whether a size in the gap could be better than the best so far. A larger cache can be the
 * cheaper, by saving a replica or the SSD's wear. So at best, a size does as well as the high end
 * with the RAM of the low end. */
static bool is_promising(const struct plan *plan, const struct search *search,
                         const struct gap *gap)
{
    const struct point *low = &gap->low, *high = &gap->high;
    if (!point_reaches(plan, high, search->outlook) ||
        high->dram_bytes - low->dram_bytes <= MAX(MIB, low->dram_bytes / FINENESS) ||
        trial_in(gap).dram_bytes < round_up_dram(0, high->pmem_bytes))
        return false;
    const struct steady *steady = &high->steady[search->outlook];
    double saved = ((double)high->ram_bytes - (double)low->ram_bytes) / GIB *
                   plan->profile.values[PRICE_DRAM] * (double)steady->machines;
    int order = compare_price(search, steady->price - saved);
    return order < 0 || (order == 0 && !point_reaches(plan, low, search->outlook));
}

/* Returns the gap below a listed point. Below the first is a size too small for any store. */
static struct gap gap_below(const struct plan *plan, size_t index)
{
    const struct point *high = &plan->points[index];
    if (index % plan_dram_count(plan)) return (struct gap){high[-1], *high};
    return (struct gap){{.dram_bytes = round_up_dram(0, high->pmem_bytes) / 2,
                         .ram_bytes = high->ram_bytes - MIN(high->dram_bytes, high->ram_bytes),
                         .steady = {{.hit_rate = -1}, {.hit_rate = -1}, {.hit_rate = -1}}},
                        *high};
}

/* Halves the promising gaps until none is left, to find a cheaper size between the listed ones. */
static int refine(struct plan *plan, struct search *search)
{
    size_t count = plan_point_count(plan);
    struct gap *gaps = cli_allocate(count, sizeof *gaps);
    for (size_t i = 0; i < count; i++) gaps[i] = gap_below(plan, i);
    int status = CLI_OK;
    while (count > 0 && status == CLI_OK) {
        struct gap *halves = cli_allocate(2 * count, sizeof *halves);
        struct point *trials = cli_allocate(count, sizeof *trials);
        size_t open = 0;
        for (size_t i = 0; i < count; i++) {
            if (!is_promising(plan, search, &gaps[i])) continue;
            trials[open] = trial_in(&gaps[i]);
            gaps[open++] = gaps[i];
        }
        status = predict(plan, trials, open);
        for (size_t i = 0; i < open && status == CLI_OK; i++) {
            consider(plan, search, &trials[i]);
            halves[2 * i] = (struct gap){gaps[i].low, trials[i]};
            halves[2 * i + 1] = (struct gap){trials[i], gaps[i].high};
        }
        free(trials);
        free(gaps);
        gaps = halves;
        count = 2 * open;
    }
    free(gaps);
    return status;
}

static int find_cheapest(struct plan *plan, struct search *search, enum outlook outlook)
{
    search->outlook = outlook;
    for (size_t i = 0; i < plan_point_count(plan); i++) consider(plan, search, &plan->points[i]);
    return search->has_best && plan->options.dram.count == 0 ? refine(plan, search) : CLI_OK;
}

struct steady plan_utmost(const struct plan *plan, enum outlook outlook)
{
    struct steady most = {0};
    for (size_t i = 0; i < plan_point_count(plan); i++) {
        most.hit_rate = fmax(most.hit_rate, plan->points[i].steady[outlook].hit_rate);
        most.ids_per_s = fmax(most.ids_per_s, plan->points[i].steady[outlook].ids_per_s);
    }
    return most;
}

static void set_goal(struct plan *plan)
{
    plan->goal_hit_rate = plan->options.target_hit_rate;
    if (plan->options.target_hit_rate || plan->options.target_ids_per_s) return;
    plan->goal_seen_hit_rate = plan_utmost(plan, OUTLOOK_SEEN).hit_rate - TOLERATED_HIT_RATE;
    /* A short workload hits as often in a small cache as in a large one that it cannot fill. That
     * does not show that the small one is as good, so the tolerance counts from the high end. */
    double sure = plan_utmost(plan, OUTLOOK_LOW).hit_rate;
    double best = plan->wanted_ids ? plan_utmost(plan, OUTLOOK_HIGH).hit_rate : sure;
    plan->goal_hit_rate = fmax(fmin(sure, best - TOLERATED_HIT_RATE), 0);
}

int plan_advise(struct plan *plan)
{
    int status = predict(plan, plan->points, plan_point_count(plan));
    if (status != CLI_OK) return status;
    plan->wanted_ids = plan_wanted_ids(plan);
    set_goal(plan);
    plan->redis = plan_price_redis(plan);

    struct search search = {0};
    status = find_cheapest(plan, &search, OUTLOOK_LOW);
    if (status == CLI_OK && !search.has_best) status = find_cheapest(plan, &search, OUTLOOK_SEEN);
    plan->has_best = search.has_best;
    plan->outlook = search.has_best ? search.outlook : OUTLOOK_LOW;
    plan->best = search.best;
    if (status == CLI_OK && plan->has_best && plan->wanted_ids)
        status = find_cheapest(plan, &search, OUTLOOK_HIGH);
    plan->least = search.best;
    plan->least_price = search.best.steady[search.outlook].price;
    if (status == CLI_OK) plan_explain(plan);
    return status;
}
