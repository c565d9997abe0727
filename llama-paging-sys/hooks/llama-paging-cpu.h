// What the patch on the CPU back end calls. None of it changes a result, but for the opt-in attention kernel.
#pragma once

#include "llama-paging.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_compute_params;

// One piece of a pass, while the CPU back end runs it.
struct llama_paging_cpu_run {
    const struct ggml_cgraph * graph;
    void *                     pass;
    struct llama_paging_piece  piece;
    int                        nodes_run; // fewer than the graph has if the piece was stopped
    bool                       failed;
};

// The run that this thread is starting, or NULL if the pager did not hand out `graph`.
struct llama_paging_cpu_run * llama_paging_cpu_run_of(const struct ggml_cgraph * graph);

// Asked by the first thread once `nodes_run` nodes have run: whether the graph ends here.
bool llama_paging_cpu_stops(struct llama_paging_cpu_run * run, int nodes_run);

// Each returns false to leave the node to ggml. `run` may be NULL.
bool llama_paging_cpu_work_size(const struct llama_paging_cpu_run * run, int n_threads, const struct ggml_tensor * node, size_t * size);
bool llama_paging_cpu_compute(struct llama_paging_cpu_run * run, struct ggml_compute_params * params, struct ggml_tensor * node);

// A barrier on two counters that start at zero, whose waiters give their cores up. When compute has every core, a
// restore thread has to displace a compute thread, and the others would spin on cores that restoring could use.
void llama_paging_sleeping_barrier(int * arrived, int * passed, int n_threads);

#ifdef __cplusplus
}

namespace llama_paging {

// Makes a run known to the CPU back end on this thread, for as long as it is in scope.
class cpu_run_scope {
public:
    explicit cpu_run_scope(llama_paging_cpu_run & run);
    cpu_run_scope(const cpu_run_scope &) = delete;
    ~cpu_run_scope();

private:
    llama_paging_cpu_run * outer;
};

}  // namespace llama_paging
#endif
