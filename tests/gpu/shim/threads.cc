/* Runs a kernel's threads as fibers. Blocks run one at a time, in a seeded random order. Within a
 * block, a thread runs until it ends, must wait for others, or is preempted at an atomic. A thread
 * that ends hands its fiber to the next. */
#include <cuda_runtime.h>

#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

dim3 threadIdx, blockIdx;

namespace
{
constexpr size_t STACK_BYTES = 65536, MAX_THREADS = 1024, OVERTAKE_ONE_IN = 8;

struct fiber {
    ucontext_t context;
    const void *stack;
    size_t stack_bytes;
    void *tsan;
};

struct warp {
    uint32_t arrived, masks[32];
    int sources[32];
    uint64_t values[32], results[32];
};

struct block_state {
    fiber scheduler, *running, *of_thread[MAX_THREADS];
    std::vector<fiber *> idle, at_barrier;
    std::deque<fiber *> ready;
    warp warps[MAX_THREADS / 32];
    const std::function<void()> *body;
    uint32_t threads, started, ended;
    uint64_t grids, atomics;
} &block = *new block_state();

void switch_fibers(fiber *from, fiber *to)
{
#ifdef __SANITIZE_ADDRESS__
    void *saved = nullptr;
    __sanitizer_start_switch_fiber(&saved, to->stack, to->stack_bytes);
#endif
#ifdef __SANITIZE_THREAD__
    from->tsan = __tsan_get_current_fiber();
    if (!to->tsan) to->tsan = __tsan_create_fiber(0);
    __tsan_switch_to_fiber(to->tsan, 0);
#endif
    swapcontext(&from->context, &to->context);
#ifdef __SANITIZE_ADDRESS__
    bool resumed = from != &block.scheduler;
    __sanitizer_finish_switch_fiber(saved, resumed ? &block.scheduler.stack : nullptr,
                                    resumed ? &block.scheduler.stack_bytes : nullptr);
#endif
}

void pause_thread()
{
    dim3 own = threadIdx;
    switch_fibers(block.running, &block.scheduler);
    threadIdx = own;
}

/* In every other grid a block's threads start backwards, so that nothing can rely on an order. */
uint32_t in_turn(uint32_t number, uint32_t count)
{
    return block.grids % 2 ? count - 1 - number : number;
}

void fiber_main()
{
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(nullptr, &block.scheduler.stack, &block.scheduler.stack_bytes);
#endif
    for (;; pause_thread()) {
        for (; block.started < block.threads; block.ended++) {
            threadIdx.x = in_turn(block.started++, block.threads);
            block.of_thread[threadIdx.x] = block.running;
            (*block.body)();
        }
        block.idle.push_back(block.running);
    }
}

fiber *make_fiber()
{
    void *stack = new char[STACK_BYTES];
    fiber *volatile made = new fiber{{}, stack, STACK_BYTES, nullptr};
    getcontext(&made->context);
    made->context.uc_stack = {stack, 0, STACK_BYTES};
    makecontext(&made->context, fiber_main, 0);
    return made;
}

void maybe_overtake()
{
    if (++block.atomics % OVERTAKE_ONE_IN || block.started == block.threads) return;
    block.ready.push_back(block.running);
    pause_thread();
}
} // namespace

void shim::run_grid(uint32_t blocks, uint32_t threads, const std::function<void()> &thread)
{
    block.grids++;
    block.body = &thread;
    block.threads = threads;
    std::vector<uint32_t> order(blocks);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(),
                 std::minstd_rand(shim_card.seed * 1000003 + block.grids));
    for (uint32_t number : order) {
        blockIdx.x = number;
        for (block.started = block.ended = 0; block.ended < threads;) {
            if (block.started < threads) {
                if (block.idle.empty()) block.idle.push_back(make_fiber());
                block.running = block.idle.back();
                block.idle.pop_back();
            } else {
                if (block.ready.empty()) die("threads wait for others that will never come");
                block.running = block.ready.front();
                block.ready.pop_front();
            }
            switch_fibers(&block.scheduler, block.running);
        }
    }
}

uint64_t shim::meet_in_warp(uint32_t mask, uint64_t value, int source)
{
    uint32_t own = threadIdx.x % 32, first = threadIdx.x - own, votes = 0;
    warp &all = block.warps[first / 32];
    if (!(mask >> own & 1) || (source >= 0 && !(mask >> source & 1)))
        die("a lane is outside its mask");
    all.arrived |= 1U << own;
    all.masks[own] = mask;
    all.sources[own] = source;
    all.values[own] = value;
    if ((all.arrived & mask) != mask) {
        pause_thread();
        return all.results[own];
    }
    all.arrived &= ~mask;
    for (uint32_t lane = 0; lane < 32; lane++) votes |= (uint32_t)(all.values[lane] != 0) << lane;
    for (uint32_t lane = 0; lane < 32; lane++) {
        if (!(mask >> lane & 1)) continue;
        if (all.masks[lane] != mask) die("lanes meet with different masks");
        all.results[lane] = all.sources[lane] < 0 ? votes & mask : all.values[all.sources[lane]];
        if (lane != own) block.ready.push_back(block.of_thread[first + lane]);
    }
    return all.results[own];
}

void __syncthreads()
{
    if (block.at_barrier.size() + 1 < block.threads) {
        block.at_barrier.push_back(block.running);
        pause_thread();
        return;
    }
    block.ready.insert(block.ready.end(), block.at_barrier.begin(), block.at_barrier.end());
    block.at_barrier.clear();
}

uint32_t atomicCAS(uint32_t *at, uint32_t expected, uint32_t value)
{
    maybe_overtake();
    uint32_t old = *at;
    if (old == expected) *at = value;
    return old;
}

uint32_t atomicExch(uint32_t *at, uint32_t value)
{
    maybe_overtake();
    return std::exchange(*at, value);
}

uint32_t atomicAdd(uint32_t *at, uint32_t value)
{
    maybe_overtake();
    return std::exchange(*at, *at + value);
}
