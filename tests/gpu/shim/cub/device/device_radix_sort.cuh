/* A stand-in for CUB's sort of pairs, built on std::stable_sort. */
#ifndef TESTS_GPU_SHIM_DEVICE_RADIX_SORT_CUH
#define TESTS_GPU_SHIM_DEVICE_RADIX_SORT_CUH

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>

namespace cub
{
struct DeviceRadixSort {
    static cudaError_t SortPairs(void *room, size_t &room_bytes, const uint32_t *keys,
                                 uint32_t *keys_out, const uint32_t *values, uint32_t *values_out,
                                 uint32_t count, int, int end_bit, cudaStream_t stream)
    {
        room_bytes = count * sizeof(uint32_t);
        if (!room) return cudaSuccess;
        shim_counts()->sorts++;
        return shim::enqueue(stream, [=] {
            auto words = [](const void *memory) { return (uint32_t *)shim::bytes_of(memory); };
            uint32_t *order = words(room), *key = words(keys), mask = (UINT64_C(1) << end_bit) - 1;
            std::iota(order, order + count, 0);
            std::stable_sort(order, order + count, [=](uint32_t a, uint32_t b) {
                return (key[a] & mask) < (key[b] & mask);
            });
            for (uint32_t i = 0; i < count; i++) {
                words(keys_out)[i] = key[order[i]];
                words(values_out)[i] = words(values)[order[i]];
            }
        });
    }
};
} // namespace cub

#endif
