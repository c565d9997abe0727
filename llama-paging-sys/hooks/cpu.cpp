// The pager's part in the CPU back end: stopping early, sleeping at barriers, and the attention kernel.
#include "llama-paging-cpu.h"

#include "ggml-cpu/ggml-cpu-impl.h"
#include "ggml-impl.h"
#include "llama-paging-ggml.h"

#include <chrono>
#include <climits>
#include <thread>
#include <utility>

#ifdef __linux__
#    include <linux/futex.h>
#    include <sys/syscall.h>
#    include <unistd.h>

// Null without OpenMP.
extern "C" int omp_pause_resource_all(int kind) __attribute__((weak));
#endif

using llama_paging::hooks;

// About what it costs to sleep and be woken.
static constexpr auto SPIN = std::chrono::microseconds(30);

static thread_local llama_paging_cpu_run * current_run = nullptr;

llama_paging_cpu_run * llama_paging_cpu_run_of(const ggml_cgraph * graph) {
    llama_paging::probe("ggml-cpu.c");
    return current_run && current_run->graph == graph ? current_run : nullptr;
}

bool llama_paging_cpu_stops(llama_paging_cpu_run * run, int nodes_run) {
    const bool asked = run->piece.stop && __atomic_load_n(run->piece.stop, __ATOMIC_RELAXED);
    // A norm that was not fused here must stay in one step with the scaling after it.
    const bool may_cut = run->graph->nodes[nodes_run - 1]->op != GGML_OP_RMS_NORM;
    if (!(asked && may_cut) && !__atomic_load_n(&run->failed, __ATOMIC_RELAXED)) {
        return false;
    }
    run->nodes_run = nodes_run;
    return true;
}

static bool is_offered(const llama_paging_cpu_run * run, const ggml_tensor * node) {
    return run && run->piece.block_attention && node->op == GGML_OP_FLASH_ATTN_EXT;
}

bool llama_paging_cpu_work_size(const llama_paging_cpu_run * run, int n_threads, const ggml_tensor * node, size_t * size) {
    return is_offered(run, node) && hooks()->attention_work_size(node, size_t(n_threads), size);
}

bool llama_paging_cpu_compute(llama_paging_cpu_run * run, ggml_compute_params * params, ggml_tensor * node) {
    if (!is_offered(run, node)) {
        return false;
    }
    const llama_paging_thread thread = {
        size_t(params->ith), size_t(params->nth), params->wdata, params->wsize, params->threadpool,
    };
    const auto result = hooks()->attention(run->pass, node, &thread);
    if (result == LLAMA_PAGING_KERNEL_FAILED) {
        __atomic_store_n(&run->failed, true, __ATOMIC_RELAXED);
    }
    return result != LLAMA_PAGING_KERNEL_DECLINED;
}

void llama_paging_barrier(const llama_paging_thread * thread) {
    ggml_barrier(static_cast<ggml_threadpool *>(thread->pool));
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

cpu_run_scope::cpu_run_scope(llama_paging_cpu_run & run) : outer(std::exchange(current_run, &run)) {}

cpu_run_scope::~cpu_run_scope() {
#ifdef __linux__
    // OpenMP's idle workers would spin for milliseconds while the next piece waits for its memory.
    constexpr int omp_pause_soft = 1;
    if (current_run->piece.crowded && omp_pause_resource_all) {
        omp_pause_resource_all(omp_pause_soft);
    }
#endif
    current_run = outer;
}

}  // namespace llama_paging
