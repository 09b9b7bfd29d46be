/* Persistent threads that divide a peer's batch among them. */
#ifndef EMBTIER_BENCH_PEERS_THREAD_GROUP_H
#define EMBTIER_BENCH_PEERS_THREAD_GROUP_H

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

class ThreadGroup
{
  public:
    /* Set spin for work in memory. Threads that wait for the disk outnumber the CPUs, so they
     * should sleep. */
    ThreadGroup(unsigned size, bool spin)
        : size_(size), spin_(spin && size <= std::thread::hardware_concurrency())
    {
        try {
            for (unsigned member = 1; member < size; member++)
                threads_.emplace_back(&ThreadGroup::serve, this, member);
        } catch (...) {
            stop();
            throw;
        }
    }

    ~ThreadGroup()
    {
        stop();
    }

    unsigned size() const
    {
        return size_;
    }

    /* Calls job(member) on every member; the caller is member 0. The job must not throw. */
    void run(const std::function<void(unsigned)> &job)
    {
        busy_ = size_ - 1;
        post(&job);
        job(0);
        wait(finished_, [&] { return busy_ == 0; });
    }

  private:
    void post(const std::function<void(unsigned)> *job)
    {
        job_ = job;
        posts_++;
        wake(posted_);
    }

    void stop()
    {
        post(nullptr);
        for (auto &thread : threads_) thread.join();
    }

    void serve(unsigned member)
    {
        for (uint64_t seen = 0;; seen++) {
            wait(posted_, [&] { return posts_ != seen; });
            if (!job_) return;
            (*job_)(member);
            if (--busy_ == 0) wake(finished_);
        }
    }

    /* The spin is bounded, so that an idle group leaves the CPUs to the other side. */
    template <class Ready> void wait(std::condition_variable &signal, Ready ready)
    {
        auto limit = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
        while (spin_ && std::chrono::steady_clock::now() < limit) {
            if (ready()) return;
            std::this_thread::yield(); /* The thread that we wait for may share this CPU. */
        }
        std::unique_lock<std::mutex> lock(mutex_);
        signal.wait(lock, ready);
    }

    /* Taking the mutex prevents a lost wakeup between a waiter's test and its sleep. */
    void wake(std::condition_variable &signal)
    {
        mutex_.lock();
        mutex_.unlock();
        signal.notify_all();
    }

    const unsigned size_;
    const bool spin_;
    const std::function<void(unsigned)> *job_ = nullptr;
    std::atomic<uint64_t> posts_{0};
    std::atomic<unsigned> busy_{0};
    std::mutex mutex_;
    std::condition_variable posted_, finished_;
    std::vector<std::thread> threads_;
};

#endif
