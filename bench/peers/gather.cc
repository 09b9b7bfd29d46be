/* The upper bound for work in memory: prefetching loops that know each row's number, and so need no
 * index. */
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
        : dim_(options.dim), row_floats_(options.work == SIDE_TRAIN ? 2 * dim_ : dim_),
          rows_(options.keys * row_floats_), shares_(options.threads),
          thread_group_(options.threads, true)
    {
        for (Share &share : shares_) share.spare.resize(options.batch * dim_);
    }

    void put(const side_batch &batch, const float *rows)
    {
        for (size_t i = 0; i < batch.count; i++)
            copy_row(&rows_[batch.numbers[i] * row_floats_], rows + i * dim_, dim_);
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

    /* Two passes, since a model computes its gradients between them. */
    void train(const side_batch &batch, const float *gradients, float *rows_out)
    {
        lookup(batch, rows_out);
        side_batch by_number = {reinterpret_cast<const int64_t *>(batch.numbers), nullptr,
                                batch.count};
        thread_group_.run([&](unsigned member) {
            Share &share = shares_[member];
            share.dedup.run(by_number, member, thread_group_.size());
            sum(share, gradients);
            update(share);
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
    struct alignas(64) Share {
        Dedup dedup;
        std::vector<const float *> sums; /* One for each distinct row. */
        std::vector<float *> totals;     /* The same, but null until the row repeats. */
        HugeVector<float> spare;
    };

    static void prefetch_floats(const float *floats, size_t count)
    {
        for (size_t column = 0; column < count; column += 16) __builtin_prefetch(floats + column);
        if (count % 16) __builtin_prefetch(floats + count - 1);
    }

    /* Reads the gradients in order. One whose row does not repeat is never copied. */
    void sum(Share &share, const float *gradients) const
    {
        const size_t dim = dim_;
        share.sums.clear();
        share.totals.assign(share.dedup.keys.size(), nullptr);
        float *spare = share.spare.data();
        for (Dedup::Use use : share.dedup.uses) {
            const float *gradient = gradients + use.position * dim;
            if (use.distinct == share.sums.size()) {
                share.sums.push_back(gradient);
                continue;
            }
            const float *sum = share.sums[use.distinct];
            float *&total = share.totals[use.distinct];
            if (total) {
                for (size_t column = 0; column < dim; column++) total[column] += gradient[column];
                continue;
            }
            for (size_t column = 0; column < dim; column++)
                spare[column] = sum[column] + gradient[column];
            share.sums[use.distinct] = total = spare;
            spare += dim;
        }
    }

    void update(const Share &share)
    {
        const std::vector<int64_t> &numbers = share.dedup.keys;
        for (size_t i = 0; i < numbers.size(); i++) {
            size_t later = std::min(i + ahead_ / 2, numbers.size() - 1);
            prefetch_floats(&rows_[numbers[later] * row_floats_], row_floats_);
            prefetch_floats(share.sums[later], dim_);
            float *row = &rows_[numbers[i] * row_floats_];
            adagrad(row, row + dim_, share.sums[i], dim_);
        }
    }

    /* A DIM of 0 means that the dim is known only at run time. */
    template <size_t DIM> void gather(const uint64_t *numbers, size_t count, float *out) const
    {
        const size_t dim = DIM ? DIM : dim_, ahead = ahead_, stride = row_floats_;
        const bool streaming = streaming_;
        const float *rows = rows_.data();
        for (size_t i = 0; i < count; i++) {
            prefetch_floats(rows + numbers[std::min(i + ahead, count - 1)] * stride, dim);
            if (streaming)
                stream_row(out + i * dim, rows + numbers[i] * stride, dim);
            else
                copy_row(out + i * dim, rows + numbers[i] * stride, dim);
        }
        /* Streaming stores are weakly ordered. */
        std::atomic_thread_fence(std::memory_order_seq_cst);
    }

    const size_t dim_, row_floats_; /* In training, Adagrad's slots follow a row's weights. */
    HugeVector<float> rows_;
    std::vector<Share> shares_;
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
    ops.train = [](void *self, const side_batch *batch, const float *gradients, float *rows_out) {
        return guarded([&] { static_cast<Gather *>(self)->train(*batch, gradients, rows_out); });
    };
    return ops;
}();
