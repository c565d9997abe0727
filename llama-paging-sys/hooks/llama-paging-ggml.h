// What the patches on ggml call.
#pragma once

#include "llama-paging.h"

#include <vector>

struct ggml_compute_params;

namespace llama_paging {

// NULL until the first pager is made.
const llama_paging_hooks * hooks();

// Each patched file names itself here from one cheap function, for llama_paging_missing_patch.
void probe(const char * file);

// Calls a hook that may take over one of ggml's functions.
template <typename Hook, typename... Args> bool handled(Hook llama_paging_hooks::*hook, Args... args) {
    const auto * table = hooks();
    return table && (table->*hook)(args...);
}

void buffer_freed(ggml_backend_buffer_t buffer);

bool attention_work_size(int n_threads, const ggml_tensor * node, size_t * size);
bool attention(ggml_compute_params * params, ggml_tensor * node);

// Tells whether the pager has failed on this thread since the watch was made.
class failure_watch {
public:
    bool failed() const { return count() != before; }
    // Whether it did so other than by refusing a pass, none of which then ran.
    bool failed_midway() const { return count() - before > refused_passes - refused_before; }

    static void note_refused_pass() { ++refused_passes; }

private:
    static uint64_t count() { return hooks() ? hooks()->failures() : 0; }

    static inline thread_local uint64_t refused_passes = 0;

    uint64_t before         = count();
    uint64_t refused_before = refused_passes;
};

// One run of a graph. It lets each node compute only when its memory is there.
class pass {
public:
    pass() = default;
    pass(const pass &) = delete;
    ~pass();

    void add_split(const ggml_cgraph * graph);
    void add_input(ggml_tensor * source, ggml_tensor * copy);

    // These return false, or a failed status, if a restore failed.
    bool begin();
    bool acquire_inputs(int split, ggml_backend_t backend);
    // `graph` is the split's graph or a view of it.
    ggml_status compute(int split, ggml_backend_t backend, ggml_cgraph * graph);

private:
    void release();

    std::vector<llama_paging_split> splits;
    std::vector<llama_paging_input> inputs;
    std::vector<size_t>             first_steps;

    void *         handle    = nullptr;
    ggml_backend_t pinned_by = nullptr;
};

}  // namespace llama_paging
