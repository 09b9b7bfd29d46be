/* libcuckoo as TFRA uses it: rows inline in the buckets, and a second table for Adagrad's slots. */
#include "adapter.h"
#include "thread_group.h"

#include <array>
#include <libcuckoo/cuckoohash_map.hh>
#include <stdexcept>

namespace
{

struct AnyCuckoo {
    virtual ~AnyCuckoo() = default;
    virtual void put(const side_batch &batch, const float *rows) = 0;
    virtual void lookup(const side_batch &batch, float *rows_out) = 0;
    virtual void train(const side_batch &batch, const float *gradients, float *rows_out) = 0;
    virtual const char *choose(unsigned setting) = 0;
};

template <size_t DIM> class Cuckoo final : public AnyCuckoo
{
  public:
    explicit Cuckoo(const side_options &options)
        : training_(options.work == SIDE_TRAIN), weights_(options.keys),
          slots_(training_ ? options.keys : 1), shares_(options.threads),
          thread_group_(options.threads, true)
    {
        for (Share &share : shares_) {
            share.rows.resize(options.batch * DIM);
            share.sums.resize(options.batch * DIM);
        }
    }

    void put(const side_batch &batch, const float *rows) override
    {
        for (size_t i = 0; i < batch.count; i++) {
            Row row;
            copy_row(row.data(), rows + i * DIM, DIM);
            weights_.insert_or_assign(batch.keys[i], row);
            if (training_) slots_.insert_or_assign(batch.keys[i], Row{});
        }
    }

    void lookup(const side_batch &batch, float *rows_out) override
    {
        thread_group_.run([&](unsigned member) {
            if (dedup_) return find_distinct(batch, member, rows_out);
            size_t end = batch.count * (member + 1) / thread_group_.size();
            for (size_t i = batch.count * member / thread_group_.size(); i < end; i++)
                find(weights_, batch.keys[i], rows_out + i * DIM);
        });
    }

    /* Two passes, since a model computes its gradients between them. The weights found in the first
     * are kept for the second. */
    void train(const side_batch &batch, const float *gradients, float *rows_out) override
    {
        thread_group_.run([&](unsigned member) { find_distinct(batch, member, rows_out); });
        thread_group_.run([&](unsigned member) { update(shares_[member], gradients); });
    }

    const char *choose(unsigned setting) override
    {
        if (setting > (training_ ? 0 : 1)) return nullptr;
        dedup_ = setting == 0;
        return dedup_ ? "dedup first" : "no dedup";
    }

  private:
    using Row = std::array<float, DIM>;
    using Table = libcuckoo::cuckoohash_map<int64_t, Row, KeyHash, std::equal_to<int64_t>,
                                            HugeAllocator<std::pair<const int64_t, Row>>>;
    struct alignas(64) Share {
        Dedup dedup;
        HugeVector<float> rows, sums;
    };

    static void find(const Table &table, int64_t key, float *row_out)
    {
        if (!table.find_fn(key, [&](const Row &row) { copy_row(row_out, row.data(), DIM); }))
            std::fill_n(row_out, DIM, 0.0F);
    }

    static void write(Table &table, int64_t key, const float *values)
    {
        table.update_fn(key, [&](Row &row) { copy_row(row.data(), values, DIM); });
    }

    void find_distinct(const side_batch &batch, unsigned member, float *rows_out)
    {
        Share &share = shares_[member];
        share.dedup.run(batch, member, thread_group_.size());
        for (size_t i = 0; i < share.dedup.keys.size(); i++)
            find(weights_, share.dedup.keys[i], &share.rows[i * DIM]);
        share.dedup.spread(share.rows.data(), DIM, DIM, rows_out);
    }

    void update(Share &share, const float *gradients)
    {
        share.dedup.sum(gradients, DIM, share.sums.data());
        for (size_t i = 0; i < share.dedup.keys.size(); i++) {
            int64_t key = share.dedup.keys[i];
            Row slots;
            find(slots_, key, slots.data());
            adagrad(&share.rows[i * DIM], slots.data(), &share.sums[i * DIM], DIM);
            write(weights_, key, &share.rows[i * DIM]);
            write(slots_, key, slots.data());
        }
    }

    const bool training_;
    bool dedup_ = false;
    Table weights_, slots_;
    std::vector<Share> shares_;
    ThreadGroup thread_group_;
};

AnyCuckoo *make(const side_options &options)
{
    switch (options.dim) {
    case 8:
        return new Cuckoo<8>(options);
    case 16:
        return new Cuckoo<16>(options);
    case 32:
        return new Cuckoo<32>(options);
    case 64:
        return new Cuckoo<64>(options);
    case 128:
        return new Cuckoo<128>(options);
    default:
        throw std::invalid_argument("inline rows are compiled for --dim 8, 16, 32, 64 and 128");
    }
}

} // namespace

const side_ops tierbench_peer = [] {
    side_ops ops = adapt<AnyCuckoo>();
    ops.open = [](const side_options *options, void **self_out) {
        return guarded([&] { *self_out = make(*options); });
    };
    ops.train = [](void *self, const side_batch *batch, const float *gradients, float *rows_out) {
        return guarded([&] { static_cast<AnyCuckoo *>(self)->train(*batch, gradients, rows_out); });
    };
    return ops;
}();
