/* Times the GPU tier with arrays on the device, against a plain copy of the bytes that a lookup
 * returns. Usage: gpu_targets [KEYS [BATCH]] */
#include "tools/workload/zipf.h"

#include <cuda_runtime.h>
#include <embtier.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

namespace
{
enum { STEPS = 21, WARM_STEPS = 10, LOAD_KEYS = 1 << 16, BAG_KEYS = 4 };

struct target {
    const char *name;
    uint32_t dim;
    embtier_optimizer_kind optimizer;
    uint32_t slots;
    bool trains;
    double cached;       /* GPU cache slots per row of the table. */
    double milliseconds; /* The limit for a million keys, or 0 for none. */
    size_t tables;       /* They share the keys and the batch. If there are several, they pool. */
};

void require(bool holds, const char *why)
{
    if (holds) return;
    fprintf(stderr, "gpu_targets: %s\n", why);
    exit(1);
}

void check(embtier_status status)
{
    require(status == EMBTIER_OK, embtier_last_error());
}

void check(cudaError_t error)
{
    require(error == cudaSuccess, cudaGetErrorString(error));
}

void copy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind)
{
    check(cudaMemcpyAsync(to, from, bytes, kind, nullptr));
    check(cudaStreamSynchronize(nullptr));
}

template <class Work> double milliseconds_of(Work work)
{
    auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
        .count();
}

double median(std::vector<double> times)
{
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

float loaded_value(int64_t key, size_t column)
{
    return (float)(((uint64_t)key + column) % 1021) / 1021;
}

std::vector<embtier_table *> open_tables(const target &goal, uint64_t key_count,
                                         embtier_store **store_out)
{
    embtier_store_options store;
    embtier_table_options table;
    embtier_optimizer optimizer;
    embtier_store_options_init(&store, sizeof store);
    embtier_table_options_init(&table, sizeof table);
    embtier_optimizer_init(&optimizer, sizeof optimizer, goal.optimizer);
    table.dim = goal.dim;
    table.optimizer = &optimizer;
    /* See docs/reference/gpu.md. An eighth of the budget is scratch. */
    double slot_bytes = 33 + 4.0 * goal.dim * (1 + goal.slots);
    store.gpu_bytes = std::max<uint64_t>(goal.cached * key_count * slot_bytes * 8 / 7,
                                         goal.tables * EMBTIER_MIN_GPU_BYTES);
    check(embtier_dram_for_rows(&store, &table, key_count, &store.dram_bytes));
    if (goal.tables > 1) store.dram_bytes = 2 * store.dram_bytes + (16 << 20);
    check(embtier_open(&store, store_out));
    std::vector<embtier_table *> made(goal.tables);
    for (size_t t = 0; t < goal.tables; t++)
        check(embtier_table_create(*store_out, std::to_string(t).c_str(), &table, &made[t]));
    return made;
}

/* Stores every row, and then looks each up so that the GPU may cache it. */
void load(embtier_table *table, uint32_t dim, uint64_t key_count)
{
    std::vector<int64_t> keys(LOAD_KEYS);
    std::vector<float> rows(keys.size() * dim);
    for (int pass = 0; pass < 2; pass++) {
        for (uint64_t first = 0; first < key_count; first += LOAD_KEYS) {
            size_t count = std::min<uint64_t>(LOAD_KEYS, key_count - first);
            for (size_t i = 0; i < count; i++) keys[i] = zipf_key(key_count - 1 - first - i);
            for (size_t i = 0; pass == 0 && i < count; i++)
                for (size_t column = 0; column < dim; column++)
                    rows[i * dim + column] = loaded_value(keys[i], column);
            check(pass == 0 ? embtier_upsert(table, keys.data(), count, rows.data(), nullptr)
                            : embtier_lookup(table, keys.data(), count, rows.data(), nullptr));
        }
    }
}

uint64_t gpu_hits(embtier_store *store)
{
    embtier_tier_stats stats;
    check(embtier_get_tier_stats(store, EMBTIER_TIER_GPU, &stats, sizeof stats));
    return stats.hits;
}

void measure(const target &goal, uint64_t key_count, size_t batch)
{
    embtier_store *store = nullptr;
    std::vector<embtier_table *> tables = open_tables(goal, key_count, &store);
    size_t bag_keys = goal.tables > 1 ? BAG_KEYS : 1;
    size_t bags = std::max<size_t>(batch / goal.tables / bag_keys, 1);
    batch = goal.tables * bags * bag_keys;
    key_count = std::max<uint64_t>(key_count / goal.tables, 1);
    for (embtier_table *table : tables) load(table, goal.dim, key_count);

    std::vector<int64_t> keys(batch);
    std::vector<float> rows(goal.tables * bags * goal.dim, 0.01F);
    size_t row_bytes = rows.size() * sizeof(float);
    void *device_keys = nullptr, *device_rows = nullptr, *gradients = nullptr, *offsets = nullptr;
    check(cudaMalloc(&device_keys, batch * sizeof(int64_t)));
    check(cudaMalloc(&device_rows, row_bytes));
    check(cudaMalloc(&gradients, row_bytes));
    copy(gradients, rows.data(), row_bytes, cudaMemcpyHostToDevice);
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.memory = EMBTIER_MEMORY_DEVICE;
    for (size_t bag = 0; goal.tables > 1 && bag <= bags; bag++)
        keys[bag] = (int64_t)(bag * bag_keys);
    if (goal.tables > 1) {
        check(cudaMalloc(&offsets, (bags + 1) * sizeof(int64_t)));
        copy(offsets, keys.data(), (bags + 1) * sizeof(int64_t), cudaMemcpyHostToDevice);
    }
    std::vector<embtier_feature> features;
    for (size_t t = 0; t < goal.tables; t++)
        features.push_back({sizeof(embtier_feature), tables[t],
                            (int64_t *)device_keys + t * bags * bag_keys, bags * bag_keys,
                            (int64_t *)offsets, offsets ? bags : 0,
                            (float *)device_rows + t * bags * goal.dim,
                            (float *)gradients + t * bags * goal.dim, &options});

    zipf ids;
    zipf_init(&ids, key_count, 1.05, 1);
    std::vector<double> ours, copies;
    uint64_t hits_before = 0;
    for (int step = -WARM_STEPS; step < STEPS; step++) {
        if (step == 0) hits_before = gpu_hits(store);
        zipf_fill(&ids, keys.data(), batch);
        copy(device_keys, keys.data(), batch * sizeof(int64_t), cudaMemcpyHostToDevice);
        double plain = milliseconds_of(
            [&] { copy(device_rows, gradients, row_bytes, cudaMemcpyDeviceToDevice); });
        double own = milliseconds_of([&] {
            check(embtier_lookup_many(store, features.data(), features.size()));
            if (goal.trains) check(embtier_apply_many(store, features.data(), features.size()));
            check(cudaStreamSynchronize(nullptr)); /* The calls return with their work queued. */
        });
        if (step >= 0) {
            ours.push_back(own);
            copies.push_back(plain);
        } else if (step == -WARM_STEPS) {
            copy(rows.data(), device_rows, row_bytes, cudaMemcpyDeviceToHost);
            for (size_t i = 0; i < rows.size(); i++) {
                float sum = 0;
                for (size_t k = 0; k < bag_keys; k++)
                    sum += loaded_value(keys[i / goal.dim * bag_keys + k], i % goal.dim);
                require(rows[i] == sum, "a lookup gave a wrong row");
            }
        }
    }
    double time = median(ours), limit = goal.milliseconds * (double)batch / 1e6;
    printf("%-18s %10.3f %13.3f %10.3f %9.2f%%", goal.name, time, (double)batch / time / 1e6,
           median(copies),
           100.0 * (double)(gpu_hits(store) - hits_before) / (double)(batch * ours.size()));
    if (limit > 0) printf(" %10.3f  %s", limit, time <= limit ? "met" : "missed");
    printf("\n");
    fflush(stdout);
    for (void *memory : {device_keys, device_rows, gradients, offsets})
        if (memory) check(cudaFree(memory));
    embtier_abandon(store);
}
} // namespace

int main(int argc, char **argv)
{
    uint64_t key_count = argc > 1 ? strtoull(argv[1], nullptr, 10) : 10000000;
    size_t batch = argc > 2 ? strtoull(argv[2], nullptr, 10) : 1000000;
    require(argc <= 3 && key_count > 0 && batch > 0, "usage: gpu_targets [KEYS [BATCH]]");
    printf("%llu keys, Zipf 1.05, %zu fresh ids a call; medians. The targets are for an H100.\n",
           (unsigned long long)key_count, batch);
    printf("%-18s %10s %13s %10s %10s %10s\n", "Case", "ms", "Billion ids/s", "Copy, ms",
           "GPU hits", "Target, ms");
    const target targets[] = {{"lookup, dim 32", 32, EMBTIER_SGD, 0, false, 3, 0.25, 1},
                              {"Adam, dim 128", 128, EMBTIER_ADAM, 2, true, 3, 1.3, 1},
                              {"SGD, 80% cached", 128, EMBTIER_SGD, 0, true, 0.8, 4.5, 1},
                              {"26 pooled tables", 64, EMBTIER_ADAGRAD, 1, true, 3, 0, 26}};
    for (const target &goal : targets) measure(goal, key_count, batch);
    return 0;
}
