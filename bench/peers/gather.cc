/* The upper bound for a lookup in memory: a prefetching gather by row number, with no index. */
#include "adapter.h"
#include "thread_group.h"

#ifdef __SSE__
#include <immintrin.h>
#endif

namespace
{

#ifdef __SSE__
constexpr bool CAN_STREAM = true;

/* Copies whole cache lines with non-temporal stores, which bypass the cache. */
void stream_row(float *to, const float *from, size_t dim)
{
#ifdef __AVX512F__
    for (size_t i = 0; i < dim; i += 16) _mm512_stream_ps(to + i, _mm512_load_ps(from + i));
#else
    for (size_t i = 0; i < dim; i += 4) _mm_stream_ps(to + i, _mm_load_ps(from + i));
#endif
}
#else
constexpr bool CAN_STREAM = false;
constexpr auto stream_row = copy_row;
#endif

class Gather
{
  public:
    explicit Gather(const side_options &options)
        : dim_(options.dim), rows_(options.keys * dim_), thread_group_(options.threads, true)
    {
    }

    void put(const side_batch &batch, const float *rows)
    {
        for (size_t i = 0; i < batch.count; i++)
            copy_row(&rows_[batch.numbers[i] * dim_], rows + i * dim_, dim_);
    }

    void lookup(const side_batch &batch, float *rows_out)
    {
        thread_group_.run([&](unsigned member) {
            size_t begin = batch.count * member / thread_group_.size();
            size_t count = batch.count * (member + 1) / thread_group_.size() - begin;
            const uint64_t *numbers = batch.numbers + begin;
            float *out = rows_out + begin * dim_;
            switch (dim_) {
            case 16:
                return gather<16>(numbers, count, out);
            case 32:
                return gather<32>(numbers, count, out);
            case 64:
                return gather<64>(numbers, count, out);
            case 128:
                return gather<128>(numbers, count, out);
            default:
                return gather<0>(numbers, count, out);
            }
        });
    }

    const char *choose(unsigned setting)
    {
        constexpr unsigned DISTANCES = 5;
        if (setting >= (CAN_STREAM && dim_ % 16 == 0 ? 2 : 1) * DISTANCES) return nullptr;
        ahead_ = size_t{8} << (setting % DISTANCES);
        streaming_ = setting >= DISTANCES;
        setting_ = "prefetch " + std::to_string(ahead_) + " rows ahead" +
                   (streaming_ ? ", streaming stores" : "");
        return setting_.c_str();
    }

  private:
    /* A DIM of 0 means that the dim is known only at run time. */
    template <size_t DIM> void gather(const uint64_t *numbers, size_t count, float *out) const
    {
        const size_t dim = DIM ? DIM : dim_, ahead = ahead_;
        const bool streaming = streaming_;
        const float *rows = rows_.data();
        for (size_t i = 0; i < count; i++) {
            const float *later = rows + numbers[std::min(i + ahead, count - 1)] * dim;
            for (size_t column = 0; column < dim; column += 16) __builtin_prefetch(later + column);
            if (dim % 16) __builtin_prefetch(later + dim - 1);
            if (streaming)
                stream_row(out + i * dim, rows + numbers[i] * dim, dim);
            else
                copy_row(out + i * dim, rows + numbers[i] * dim, dim);
        }
        /* Streaming stores are weakly ordered. */
        std::atomic_thread_fence(std::memory_order_seq_cst);
    }

    const size_t dim_;
    HugeVector<float> rows_;
    ThreadGroup thread_group_;
    size_t ahead_ = 16;
    bool streaming_ = false;
    std::string setting_;
};

} // namespace

const side_ops tierbench_peer = [] {
    side_ops ops = adapt<Gather>();
    ops.open = [](const side_options *options, void **self_out) {
        return guarded([&] { *self_out = new Gather(*options); });
    };
    return ops;
}();
