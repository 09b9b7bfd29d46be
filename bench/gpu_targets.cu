/* Times the GPU tier with arrays on the device, against a plain copy of the bytes that a lookup
 * returns. Usage: gpu_targets [KEYS [BATCH]] */
#include "tools/workload/zipf.h"

#include <cuda_runtime.h>
#include <embtier.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace
{
enum { STEPS = 21, WARM_STEPS = 10, LOAD_KEYS = 1 << 16 };

struct target {
    const char *name;
    uint32_t dim;
    embtier_optimizer_kind optimizer;
    uint32_t slots;
    bool trains;
    double cached;       /* GPU cache slots per row of the table. */
    double milliseconds; /* The limit for a million keys. */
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

embtier_table *open_table(const target &goal, uint64_t key_count, embtier_store **store_out)
{
    embtier_store_options store;
    embtier_table_options table;
    embtier_optimizer optimizer;
    embtier_store_options_init(&store, sizeof store);
    embtier_table_options_init(&table, sizeof table);
    embtier_optimizer_init(&optimizer, sizeof optimizer, goal.optimizer);
    table.dim = goal.dim;
    table.optimizer = &optimizer;
    double slot_bytes = 33 + 4.0 * goal.dim * (1 + goal.slots); /* See docs/reference/gpu.md. */
    store.gpu_bytes =
        std::max<uint64_t>(goal.cached * key_count * slot_bytes, EMBTIER_MIN_GPU_BYTES);
    check(embtier_dram_for_rows(&store, &table, key_count, &store.dram_bytes));
    embtier_table *made = nullptr;
    check(embtier_open(&store, store_out));
    check(embtier_table_create(*store_out, goal.name, &table, &made));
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
    embtier_table *table = open_table(goal, key_count, &store);
    load(table, goal.dim, key_count);

    std::vector<int64_t> keys(batch);
    std::vector<float> rows(batch * goal.dim, 0.01F);
    size_t row_bytes = rows.size() * sizeof(float);
    void *device_keys = nullptr, *device_rows = nullptr, *gradients = nullptr;
    check(cudaMalloc(&device_keys, batch * sizeof(int64_t)));
    check(cudaMalloc(&device_rows, row_bytes));
    check(cudaMalloc(&gradients, row_bytes));
    copy(gradients, rows.data(), row_bytes, cudaMemcpyHostToDevice);
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.memory = EMBTIER_MEMORY_DEVICE;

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
            check(embtier_lookup(table, (int64_t *)device_keys, batch, device_rows, &options));
            if (goal.trains)
                check(embtier_apply(table, (int64_t *)device_keys, batch, (float *)gradients,
                                    &options));
        });
        if (step >= 0) {
            ours.push_back(own);
            copies.push_back(plain);
        } else if (step == -WARM_STEPS) {
            copy(rows.data(), device_rows, row_bytes, cudaMemcpyDeviceToHost);
            for (size_t i = 0; i < rows.size(); i++)
                require(rows[i] == loaded_value(keys[i / goal.dim], i % goal.dim),
                        "a lookup gave a wrong row");
        }
    }
    double time = median(ours), limit = goal.milliseconds * (double)batch / 1e6;
    printf("%-18s %10.3f %13.3f %10.3f %9.2f%% %10.3f  %s\n", goal.name, time,
           (double)batch / time / 1e6, median(copies),
           100.0 * (double)(gpu_hits(store) - hits_before) / (double)(batch * ours.size()), limit,
           time <= limit ? "met" : "missed");
    fflush(stdout);
    for (void *memory : {device_keys, device_rows, gradients}) check(cudaFree(memory));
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
    const target targets[] = {{"lookup, dim 32", 32, EMBTIER_SGD, 0, false, 3, 0.25},
                              {"Adam, dim 128", 128, EMBTIER_ADAM, 2, true, 3, 1.3},
                              {"SGD, 80% cached", 128, EMBTIER_SGD, 0, true, 0.8, 4.5}};
    for (const target &goal : targets) measure(goal, key_count, batch);
    return 0;
}
