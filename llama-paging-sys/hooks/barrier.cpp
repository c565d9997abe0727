// Keeps compute threads from spinning while restore threads need their cores.
#include "llama-paging-barrier.h"

#include <chrono>
#include <climits>
#include <thread>

#ifdef __linux__
#    include <linux/futex.h>
#    include <sys/syscall.h>
#    include <unistd.h>

// Null without OpenMP.
extern "C" int omp_pause_resource_all(int kind) __attribute__((weak));
#endif

// About what it costs to sleep and be woken.
static constexpr auto SPIN = std::chrono::microseconds(30);

static thread_local bool is_crowded = false;

bool llama_paging_is_crowded() {
    return is_crowded;
}

void llama_paging_sleeping_barrier(int * arrived, int * passed, int n_threads) {
    const int round = __atomic_load_n(passed, __ATOMIC_ACQUIRE);
    if (__atomic_add_fetch(arrived, 1, __ATOMIC_ACQ_REL) == n_threads) {
        __atomic_store_n(arrived, 0, __ATOMIC_RELAXED);
        __atomic_add_fetch(passed, 1, __ATOMIC_RELEASE);
#ifdef __linux__
        syscall(SYS_futex, passed, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
#endif
        return;
    }
    const auto sleep_from = std::chrono::steady_clock::now() + SPIN;
    while (__atomic_load_n(passed, __ATOMIC_ACQUIRE) == round) {
        if (std::chrono::steady_clock::now() >= sleep_from) {
#ifdef __linux__
            syscall(SYS_futex, passed, FUTEX_WAIT_PRIVATE, round, nullptr, nullptr, 0);
#else
            std::this_thread::yield();
#endif
        }
    }
}

namespace llama_paging {

crowding::crowding(bool crowded) {
    is_crowded = crowded;
}

// OpenMP's idle workers would spin for milliseconds while the next piece waits for its memory.
crowding::~crowding() {
#ifdef __linux__
    constexpr int omp_pause_soft = 1;
    if (is_crowded && omp_pause_resource_all) {
        omp_pause_resource_all(omp_pause_soft);
    }
#endif
    is_crowded = false;
}

}  // namespace llama_paging
