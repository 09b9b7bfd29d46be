/* RocksDB as an embedding store: a value is a row's weights, then its slots. */
#include "adapter.h"
#include "thread_group.h"

#include <endian.h>
#include <future>
#include <memory>
#include <rocksdb/cache.h>
#include <rocksdb/db.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/listener.h>
#include <rocksdb/memtablerep.h>
#include <rocksdb/slice_transform.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/table.h>
#include <stdexcept>

namespace
{

using rocksdb::Slice;

constexpr uint64_t MIB = 1 << 20;

void check(const rocksdb::Status &status)
{
    if (!status.ok()) throw std::runtime_error(status.ToString());
}

Slice key_bytes(const int64_t &key)
{
    return {reinterpret_cast<const char *>(&key), sizeof key};
}

Slice row_bytes(const float *row, size_t floats)
{
    return {reinterpret_cast<const char *>(row), floats * sizeof(float)};
}

/* Dead rows are in steady state once compaction reaches the last level, where most rows are. */
struct LastLevelCounter : rocksdb::EventListener {
    std::atomic<uint64_t> count{0};

    void OnCompactionCompleted(rocksdb::DB *db, const rocksdb::CompactionJobInfo &job) override
    {
        if (job.output_level == db->NumberLevels() - 1 && job.stats.num_records_replaced) count++;
    }
};

/* RocksDB's fastest bulk load: threads write sorted table files, which it then ingests. Through
 * memtables, a third of the time would go to sorting with its generic comparator. */
class Loader
{
  public:
    Loader(rocksdb::DB &db, uint64_t ram_bytes, size_t row_floats)
        : db_(db), row_floats_(row_floats),
          buffers_(std::clamp<uint64_t>(ram_bytes / (16 * MIB), 4, 64)),
          buffer_rows_(ram_bytes / buffers_.size() / (sizeof(Entry) + row_floats * sizeof(float)) +
                       1)
    {
    }

    /* Returns the buffer for a new key's row. The floats that the caller does not set are zero. */
    float *add(int64_t key)
    {
        if (current().entries.size() == buffer_rows_) start_file();
        Buffer &buffer = current();
        buffer.rows.resize(buffer_rows_ * row_floats_);
        float *row = &buffer.rows[buffer.entries.size() * row_floats_];
        buffer.entries.emplace_back(be64toh(key), row);
        return row;
    }

    void finish()
    {
        if (!current().entries.empty()) start_file();
        for (Buffer &buffer : buffers_) buffer.wait();
        rocksdb::IngestExternalFileOptions options;
        options.move_files = true;
        options.write_global_seqno = false;
        check(db_.IngestExternalFile(files_, options));
    }

  private:
    /* The key is byte-swapped, so that its numeric order is RocksDB's bytewise order. */
    using Entry = std::pair<uint64_t, const float *>;

    struct Buffer {
        std::vector<Entry> entries;
        HugeVector<float> rows;
        /* This member is last, so that its thread ends before the rows are destroyed. */
        std::future<void> written;

        void wait()
        {
            if (written.valid()) written.get();
        }
    };

    Buffer &current()
    {
        return buffers_[files_.size() % buffers_.size()];
    }

    void start_file()
    {
        Buffer &full = current();
        files_.push_back(db_.GetName() + "/load-" + std::to_string(files_.size()));
        full.written = std::async(std::launch::async, &Loader::write_file, this,
                                  std::ref(full.entries), files_.back());
        current().wait();
    }

    void write_file(std::vector<Entry> &entries, const std::string &path) const
    {
        std::sort(entries.begin(), entries.end());
        rocksdb::Options options = db_.GetOptions();
        rocksdb::EnvOptions io(options);
        io.use_direct_writes = true;
        rocksdb::SstFileWriter writer(io, options, nullptr, false);
        check(writer.Open(path));
        for (auto [swapped, row] : entries) {
            auto key = static_cast<int64_t>(htobe64(swapped));
            check(writer.Put(key_bytes(key), row_bytes(row, row_floats_)));
        }
        check(writer.Finish());
        entries.clear();
    }

    rocksdb::DB &db_;
    const size_t row_floats_;
    std::vector<Buffer> buffers_;
    const size_t buffer_rows_;
    std::vector<std::string> files_;
};

class Rocks
{
  public:
    explicit Rocks(const side_options &options)
        : dir_(options.dir), ram_bytes_(options.ram_bytes), dim_(options.dim),
          training_(options.work == SIDE_TRAIN), row_floats_(training_ ? 2 * dim_ : dim_),
          rows_(options.batch * row_floats_), sums_(options.batch * dim_)
    {
        no_wal_.disableWAL = true;
        rocksdb::Options loading = shared_options();
        loading.disable_auto_compactions = true;
        open(loading);
        loader_ = std::make_unique<Loader>(*db_, ram_bytes_, row_floats_);
        choose(4); /* This is the setting until the peer is tuned. */
    }

    void put(const side_batch &batch, const float *rows)
    {
        std::vector<float> row(row_floats_, 0.0F);
        rocksdb::WriteBatch writes;
        for (size_t i = 0; i < batch.count; i++) {
            copy_row(loader_ ? loader_->add(batch.keys[i]) : row.data(), rows + i * dim_, dim_);
            if (!loader_)
                check(writes.Put(key_bytes(batch.keys[i]), row_bytes(row.data(), row_floats_)));
        }
        if (!loader_) check(db_->Write(no_wal_, &writes));
    }

    void flush()
    {
        if (loader_) loader_->finish();
        loader_.reset();
        check(db_->Flush(rocksdb::FlushOptions()));
    }

    /* Compacts the data into one sorted run, so that a miss costs one read. */
    void reopen(unsigned threads)
    {
        updaters_ = std::make_unique<ThreadGroup>(threads, false);
        writes_.resize(threads);
        if (serving_) return;
        serving_ = true;
        rocksdb::CompactRangeOptions to_last_level;
        to_last_level.change_level = true;
        to_last_level.target_level = db_->NumberLevels() - 1;
        check(db_->CompactRange(to_last_level, nullptr, nullptr));
        open(serving_options(property(rocksdb::DB::Properties::kEstimateTableReadersMem)));
    }

    void lookup(const side_batch &batch, float *rows_out)
    {
        dedup_.run(batch, 0, 1);
        std::atomic<size_t> next{0};
        std::vector<rocksdb::Status> failures(thread_group_->size());
        thread_group_->run([&](unsigned member) { failures[member] = read_chunks(next); });
        for (const auto &failure : failures) check(failure);
        dedup_.spread(rows_.data(), row_floats_, dim_, rows_out);
    }

    void train(const side_batch &batch, const float *gradients, float *rows_out)
    {
        lookup(batch, rows_out);
        std::vector<rocksdb::Status> failures(updaters_->size());
        updaters_->run([&](unsigned member) { failures[member] = update(member, gradients); });
        for (const auto &failure : failures) check(failure);
    }

    /* Pending work usually starts at once, but RocksDB may also decide that it is not worth doing.
     */
    double wait_idle()
    {
        using Names = rocksdb::DB::Properties;
        auto busy_at = std::chrono::steady_clock::now();
        for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
            if (property(Names::kBackgroundErrors))
                throw std::runtime_error("a flush or compaction failed; is the disk full?");
            bool pending = property(Names::kMemTableFlushPending) ||
                           (serving_ && property(Names::kCompactionPending));
            bool running =
                property(Names::kNumRunningFlushes) || property(Names::kNumRunningCompactions);
            auto now = std::chrono::steady_clock::now();
            double idle_s = std::chrono::duration<double>(now - busy_at).count();
            if (running)
                busy_at = now;
            else if (!pending || idle_s > 0.1)
                return idle_s;
        }
    }

    const char *choose(unsigned setting)
    {
        if (setting > 6) return nullptr;
        thread_group_ = std::make_unique<ThreadGroup>(2U << setting, false);
        setting_ = std::to_string(thread_group_->size()) + " threads";
        return setting_.c_str();
    }

    void count(side_counters &counters)
    {
        counters.compactions = last_level_->count;
        counters.disk_bytes = property(rocksdb::DB::Properties::kTotalSstFilesSize);
        rocksdb::Options options = db_->GetOptions();
        counters.ram_bytes = property(rocksdb::DB::Properties::kEstimateTableReadersMem);
        if (options.row_cache) counters.ram_bytes += options.row_cache->GetCapacity();
        if (!serving_)
            counters.ram_bytes += ram_bytes_; /* The loader's buffers. */
        else if (training_)
            counters.ram_bytes += options.write_buffer_size * options.max_write_buffer_number;
    }

  private:
    rocksdb::Options shared_options() const
    {
        rocksdb::BlockBasedTableOptions table;
        /* Rows that share a block are unrelated, so caching blocks is wasteful. Indexes stay in
         * RAM. */
        table.no_block_cache = true;
        table.checksum = rocksdb::kXXH3; /* A portable build computes CRC32C in software. */
        /* Smaller blocks are slower to read from a disk with 4 KiB sectors, and their larger index
         * takes RAM from the row cache. */
        table.block_size = 4096;
        table.block_align = true;
        if (training_) table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));

        rocksdb::Options options;
        options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
        options.create_if_missing = true;
        options.compression = rocksdb::kNoCompression;
        options.use_direct_reads = true;
        options.use_direct_io_for_flush_and_compaction = true;
        options.compaction_readahead_size = 4 * MIB;
        options.writable_file_max_buffer_size = 4 * MIB;
        options.optimize_filters_for_hits = true;
        options.avoid_flush_during_shutdown = true;
        options.allow_concurrent_memtable_write = false;
        unsigned cpus = std::max(2U, std::thread::hardware_concurrency());
        options.max_background_flushes = options.max_background_compactions =
            static_cast<int>(cpus);
        options.max_subcompactions = cpus;
        return options;
    }

    rocksdb::Options serving_options(uint64_t index_bytes) const
    {
        rocksdb::Options options = shared_options();
        options.level_compaction_dynamic_level_bytes = true;
        options.listeners.push_back(last_level_);
        uint64_t cache_bytes = std::max(ram_bytes_, index_bytes + MIB) - index_bytes;
        if (training_) {
            /* Each row that is read is written at once, which makes its cached copy stale. So the
             * memtables are the cache: hashed, and updated in place to hold the most keys. */
            options.max_write_buffer_number = 2;
            options.write_buffer_size = cache_bytes / 2;
            options.inplace_update_support = true;
            options.prefix_extractor.reset(rocksdb::NewFixedPrefixTransform(sizeof(int64_t)));
            options.memtable_factory.reset(rocksdb::NewHashLinkListRepFactory(
                options.write_buffer_size / (row_floats_ * sizeof(float))));
            options.max_bytes_for_level_base =
                options.level0_file_num_compaction_trigger * options.write_buffer_size;
        } else {
            /* Most of the cache is kept for rows that were hit again, which resists one-off ids. */
            options.row_cache = rocksdb::NewLRUCache(cache_bytes, -1, false, 0.9);
        }
        return options;
    }

    void open(const rocksdb::Options &options)
    {
        db_.reset();
        rocksdb::DB *db = nullptr;
        check(rocksdb::DB::Open(options, dir_, &db));
        db_.reset(db);
    }

    uint64_t property(const std::string &name)
    {
        uint64_t value = 0;
        if (!db_->GetIntProperty(name, &value)) throw std::runtime_error("no property " + name);
        return value;
    }

    /* Each thread updates its share of the distinct keys, and writes them in its own WriteBatch. */
    rocksdb::Status update(unsigned member, const float *gradients)
    {
        rocksdb::WriteBatch &writes = writes_[member];
        writes.Clear();
        dedup_.sum(gradients, dim_, sums_.data(), member, updaters_->size());
        for (size_t i = member; i < dedup_.keys.size(); i += updaters_->size()) {
            float *row = &rows_[i * row_floats_];
            adagrad(row, row + dim_, &sums_[i * dim_], dim_);
            rocksdb::Status status =
                writes.Put(key_bytes(dedup_.keys[i]), row_bytes(row, row_floats_));
            if (!status.ok()) return status;
        }
        return db_->Write(no_wal_, &writes);
    }

    /* Threads claim small chunks, so that a run of misses is not left to one thread. */
    rocksdb::Status read_chunks(std::atomic<size_t> &next)
    {
        constexpr size_t CHUNK = 32; /* MultiGet's own unit of work. */
        rocksdb::ReadOptions options;
        Slice keys[CHUNK];
        rocksdb::PinnableSlice values[CHUNK];
        rocksdb::Status statuses[CHUNK];
        for (size_t begin; (begin = next.fetch_add(CHUNK)) < dedup_.keys.size();) {
            size_t count = std::min(CHUNK, dedup_.keys.size() - begin);
            for (size_t i = 0; i < count; i++) keys[i] = key_bytes(dedup_.keys[begin + i]);
            db_->MultiGet(options, db_->DefaultColumnFamily(), count, keys, values, statuses);
            for (size_t i = 0; i < count; i++) {
                if (!statuses[i].ok()) return statuses[i];
                std::memcpy(&rows_[(begin + i) * row_floats_], values[i].data(),
                            row_floats_ * sizeof(float));
                values[i].Reset();
            }
        }
        return rocksdb::Status::OK();
    }

    const std::string dir_;
    const uint64_t ram_bytes_;
    const size_t dim_;
    const bool training_;
    const size_t row_floats_;
    bool serving_ = false;
    HugeVector<float> rows_, sums_; /* Both have one row per distinct key. */
    Dedup dedup_;
    rocksdb::WriteOptions no_wal_;
    std::vector<rocksdb::WriteBatch> writes_; /* One per updating thread. */
    std::shared_ptr<LastLevelCounter> last_level_ = std::make_shared<LastLevelCounter>();
    std::unique_ptr<rocksdb::DB> db_;
    std::unique_ptr<Loader> loader_; /* It exists until the first flush. */
    std::unique_ptr<ThreadGroup> thread_group_, updaters_;
    std::string setting_;
};

Rocks &rocks(void *self)
{
    return *static_cast<Rocks *>(self);
}

} // namespace

const side_ops tierbench_peer = [] {
    side_ops ops = adapt<Rocks>();
    ops.open = [](const side_options *options, void **self_out) {
        return guarded([&] { *self_out = new Rocks(*options); });
    };
    ops.flush = [](void *self) { return guarded([&] { rocks(self).flush(); }); };
    ops.reopen = [](void *self, uint32_t threads) {
        return guarded([&] { rocks(self).reopen(threads); });
    };
    ops.train = [](void *self, const side_batch *batch, const float *gradients, float *rows_out) {
        return guarded([&] { rocks(self).train(*batch, gradients, rows_out); });
    };
    ops.wait_idle = [](void *self, double *idle_s_out) {
        return guarded([&] { *idle_s_out = rocks(self).wait_idle(); });
    };
    ops.count = [](void *self, side_counters *counters_out) {
        guarded([&] { rocks(self).count(*counters_out); });
    };
    return ops;
}();
