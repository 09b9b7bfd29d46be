/* Code that the peers' adapters share: the bridge from side_ops to a class, deduplication and
 * Adagrad. */
#ifndef EMBTIER_BENCH_PEERS_ADAPTER_H
#define EMBTIER_BENCH_PEERS_ADAPTER_H

#include "huge.h"
#include "side.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <exception>
#include <new>
#include <string>
#include <vector>

/* Runs call. Returns NULL, or the message of the exception that it threw. */
template <class Call> const char *guarded(Call call)
{
    static std::string message;
    try {
        call();
        return nullptr;
    } catch (const std::exception &error) {
        message = error.what();
        return message.c_str();
    }
}

/* Returns the side_ops entries that every adapter has, bound to the methods of the same names. */
template <class Peer> constexpr side_ops adapt()
{
    side_ops ops = {};
    ops.put = [](void *self, const side_batch *batch, const float *rows) {
        return guarded([&] { static_cast<Peer *>(self)->put(*batch, rows); });
    };
    ops.lookup = [](void *self, const side_batch *batch, float *rows_out) {
        return guarded([&] { static_cast<Peer *>(self)->lookup(*batch, rows_out); });
    };
    ops.choose = [](void *self, unsigned setting) {
        return static_cast<Peer *>(self)->choose(setting);
    };
    ops.close = [](void *self) { delete static_cast<Peer *>(self); };
    return ops;
}

template <class T> struct HugeAllocator {
    using value_type = T;

    HugeAllocator() = default;
    template <class U> HugeAllocator(const HugeAllocator<U> & /*other*/)
    {
    }
    T *allocate(size_t count)
    {
        void *memory = huge_alloc(count * sizeof(T));
        if (!memory) throw std::bad_alloc();
        return static_cast<T *>(memory);
    }
    void deallocate(T *memory, size_t count)
    {
        huge_free(memory, count * sizeof(T));
    }
    bool operator==(const HugeAllocator & /*other*/) const
    {
        return true;
    }
    bool operator!=(const HugeAllocator & /*other*/) const
    {
        return false;
    }
};

template <class T> using HugeVector = std::vector<T, HugeAllocator<T>>;

/* Copies whole cache lines as vectors, because memcpy would be a call or a slow string
 * instruction. */
inline void copy_row(float *__restrict to, const float *__restrict from, size_t dim)
{
    using Line [[gnu::vector_size(64), gnu::aligned(4), gnu::may_alias]] = float;
    size_t column = 0;
    for (; column + 16 <= dim; column += 16) {
        Line line = *reinterpret_cast<const Line *>(from + column);
        *reinterpret_cast<Line *>(to + column) = line;
        asm(""); /* Keeps the compiler from turning the loop back into memcpy. */
    }
    if (column < dim) std::memcpy(to + column, from + column, (dim - column) * sizeof(float));
}

/* One multiplication with its high half folded down is enough for keys that are already random. */
struct KeyHash {
    size_t operator()(int64_t key) const
    {
        uint64_t product = static_cast<uint64_t>(key) * 0x9e3779b97f4a7c15;
        return product ^ (product >> 32);
    }
};

/* Finds the distinct keys of one partition of a batch. Keys are partitioned by hash, so the threads
 * share no key and need no synchronization. */
class Dedup
{
  public:
    struct Use {
        uint32_t position; /* The index in the batch. */
        uint32_t distinct; /* The index in keys. */
    };
    std::vector<int64_t> keys; /* In order of first use. */
    std::vector<Use> uses;

    void run(const side_batch &batch, unsigned share, unsigned shares)
    {
        /* This loop is branch-free, because a key's partition is unpredictable. */
        uses.resize(batch.count);
        size_t owned = 0;
        for (uint32_t i = 0; i < batch.count; i++) {
            uses[owned].position = i;
            owned += ((KeyHash()(batch.keys[i]) >> 32) * shares) >> 32 == share;
        }
        uses.resize(owned);

        size_t slot_count = 16;
        while (slot_count < 4 * owned) slot_count *= 2;
        slots_.assign(slot_count, 0);
        keys.clear();
        for (Use &use : uses) {
            int64_t key = batch.keys[use.position];
            size_t slot = KeyHash()(key) & (slot_count - 1);
            while (slots_[slot] && keys[slots_[slot] - 1] != key)
                slot = (slot + 1) & (slot_count - 1);
            if (!slots_[slot]) {
                keys.push_back(key);
                slots_[slot] = static_cast<uint32_t>(keys.size());
            }
            use.distinct = slots_[slot] - 1;
        }
    }

    /* Copies the first dim floats of each distinct row to every position that uses it. */
    void spread(const float *rows, size_t row_floats, size_t dim, float *rows_out) const
    {
        for (Use use : uses)
            copy_row(rows_out + use.position * dim, rows + use.distinct * row_floats, dim);
    }

    /* Sums each key's gradients in order of appearance. To divide the work, each thread takes the
     * distinct keys first, first + stride, and so on. */
    void sum(const float *__restrict gradients, size_t dim, float *__restrict sums_out,
             uint32_t first = 0, uint32_t stride = 1) const
    {
        uint32_t begun = first;
        for (Use use : uses) {
            if (stride > 1 && use.distinct % stride != first) continue;
            const float *gradient = gradients + use.position * dim;
            float *total = sums_out + use.distinct * dim;
            if (use.distinct == begun) {
                copy_row(total, gradient, dim);
                begun += stride;
            } else {
                for (size_t column = 0; column < dim; column++) total[column] += gradient[column];
            }
        }
    }

  private:
    std::vector<uint32_t> slots_; /* An index into keys, plus one. */
};

inline void adagrad(float *__restrict weights, float *__restrict slots,
                    const float *__restrict gradient, size_t dim)
{
    for (size_t column = 0; column < dim; column++) {
        slots[column] += gradient[column] * gradient[column];
        weights[column] -= SIDE_LR * gradient[column] / (std::sqrt(slots[column]) + SIDE_EPS);
    }
}

#endif
