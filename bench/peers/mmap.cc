/* A file of dense rows, read through mmap. Each call first asks the kernel for all of its pages, so
 * that their reads overlap. */
#include "adapter.h"
#include "thread_group.h"

#include <climits>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <system_error>
#include <unistd.h>

namespace
{

void check(bool ok, const char *call)
{
    if (!ok) throw std::system_error(errno, std::generic_category(), call);
}

class MappedFile
{
  public:
    explicit MappedFile(const side_options &options)
        : dim_(options.dim), bytes_(options.keys * dim_ * sizeof(float)),
          thread_group_(options.threads, false)
    {
        check(mkdir(options.dir, 0700) == 0, "mkdir");
        file_ = open((std::string(options.dir) + "/rows").c_str(), O_RDWR | O_CREAT, 0600);
        check(file_ >= 0 && ftruncate(file_, static_cast<off_t>(bytes_)) == 0, "making the file");
        rows_ = static_cast<float *>(mmap(nullptr, bytes_, PROT_READ, MAP_SHARED, file_, 0));
        check(rows_ != MAP_FAILED && madvise(rows_, bytes_, MADV_RANDOM) == 0, "mmap");
        process_ = static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0));
        iovec first = pages_of(0);
        batched_ = advise_many(&first, 1);
    }

    ~MappedFile()
    {
        munmap(rows_, bytes_);
        close(file_);
        close(process_);
    }

    /* Loading lists the rows in order, so a batch is one run of the file. */
    void put(const side_batch &batch, const float *rows) const
    {
        size_t row_bytes = dim_ * sizeof(float), bytes = batch.count * row_bytes;
        check(pwrite(file_, rows, bytes, static_cast<off_t>(batch.numbers[0] * row_bytes)) ==
                  static_cast<ssize_t>(bytes),
              "writing the rows");
    }

    void lookup(const side_batch &batch, float *rows_out)
    {
        thread_group_.run([&](unsigned member) {
            size_t begin = batch.count * member / thread_group_.size();
            size_t end = batch.count * (member + 1) / thread_group_.size();
            for (size_t first = begin; first < end; first += IOV_MAX)
                request(batch.numbers + first, std::min<size_t>(end - first, IOV_MAX));
            for (size_t i = begin; i < end; i++)
                copy_row(rows_out + i * dim_, rows_ + batch.numbers[i] * dim_, dim_);
        });
    }

    void drop_cache() const
    {
        check(fdatasync(file_) == 0 && madvise(rows_, bytes_, MADV_DONTNEED) == 0, "madvise");
        errno = posix_fadvise(file_, 0, 0, POSIX_FADV_DONTNEED);
        check(errno == 0, "posix_fadvise");
    }

    /* Before Linux 6.13, process_madvise needs CAP_SYS_NICE. */
    const char *choose(unsigned setting) const
    {
        return setting > 0 ? nullptr : batched_ ? "process_madvise" : "madvise for each row";
    }

  private:
    iovec pages_of(uint64_t number) const
    {
        size_t start = number * dim_ * sizeof(float), lead = start & (page_bytes_ - 1);
        return {reinterpret_cast<char *>(rows_) + start - lead, lead + dim_ * sizeof(float)};
    }

    bool advise_many(const iovec *ranges, size_t count) const
    {
        return syscall(SYS_process_madvise, process_, ranges, count, MADV_WILLNEED, 0) >= 0;
    }

    void request(const uint64_t *numbers, size_t count) const
    {
        iovec ranges[IOV_MAX];
        for (size_t i = 0; i < count; i++) ranges[i] = pages_of(numbers[i]);
        if (batched_ && advise_many(ranges, count)) return;
        for (size_t i = 0; i < count; i++)
            madvise(ranges[i].iov_base, ranges[i].iov_len, MADV_WILLNEED);
    }

    const size_t dim_, bytes_, page_bytes_ = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    ThreadGroup thread_group_;
    int file_ = -1, process_ = -1;
    float *rows_ = nullptr;
    bool batched_ = false;
};

} // namespace

const side_ops tierbench_peer = [] {
    side_ops ops = adapt<MappedFile>();
    ops.open = [](const side_options *options, void **self_out) {
        return guarded([&] { *self_out = new MappedFile(*options); });
    };
    ops.drop_cache = [](void *self) {
        return guarded([&] { static_cast<MappedFile *>(self)->drop_cache(); });
    };
    return ops;
}();
