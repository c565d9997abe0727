// The hook table, and the ggml side of the hooks.
#include "llama-paging-ggml.h"

#include "ggml-cpu/ggml-cpu-impl.h"
#include "ggml-impl.h"
#include "llama-paging-barrier.h"

#include <atomic>

static std::atomic<const llama_paging_hooks *> installed{ nullptr };

void llama_paging_install(const llama_paging_hooks * hooks) {
    installed.store(hooks, std::memory_order_release);
}

void llama_paging_barrier(const llama_paging_thread * thread) {
    ggml_barrier(static_cast<ggml_threadpool *>(thread->pool));
}

namespace llama_paging {

const llama_paging_hooks * hooks() {
    return installed.load(std::memory_order_acquire);
}

void buffer_freed(ggml_backend_buffer_t buffer) {
    probe("ggml-backend.cpp");
    if (buffer && hooks()) {
        hooks()->buffer_freed(buffer);
    }
}

bool attention_work_size(int n_threads, const ggml_tensor * node, size_t * size) {
    probe("traits.cpp");
    return node->op == GGML_OP_FLASH_ATTN_EXT &&
           handled(&llama_paging_hooks::attention_work_size, node, size_t(n_threads), size);
}

bool attention(ggml_compute_params * params, ggml_tensor * node) {
    if (node->op != GGML_OP_FLASH_ATTN_EXT) {
        return false;
    }
    const llama_paging_thread thread = {
        size_t(params->ith), size_t(params->nth), params->wdata, params->wsize, params->threadpool,
    };
    return handled(&llama_paging_hooks::attention, node, &thread);
}

pass::~pass() {
    if (handle) {
        release();
        hooks()->pass_end(handle);
    }
}

void pass::add_split(const ggml_cgraph * graph) {
    first_steps.push_back(splits.empty() ? 0 : first_steps.back() + 1 + splits.back().n_nodes);
    splits.push_back({ nullptr, 0, graph->nodes, size_t(graph->n_nodes) });
}

void pass::add_input(ggml_tensor * source, ggml_tensor * copy) {
    inputs.push_back({ source, copy });
    splits.back().n_inputs++;
}

bool pass::begin() {
    if (!hooks()) {
        return true;
    }
    const llama_paging_input * next = inputs.data();
    for (auto & split : splits) {
        split.inputs = next;
        next += split.n_inputs;
    }
    const failure_watch watch;
    handle = hooks()->pass_begin(splits.data(), splits.size());
    if (watch.failed()) {
        failure_watch::note_refused_pass();
    }
    return !watch.failed();
}

// A back end may still be working when its call returns, so memory is unpinned only after a wait.
void pass::release() {
    if (pinned_by) {
        ggml_backend_synchronize(pinned_by);
        pinned_by = nullptr;
        hooks()->pass_release(handle);
    }
}

bool pass::acquire_inputs(int split, ggml_backend_t backend) {
    if (!handle) {
        return true;
    }
    const size_t step   = first_steps[split];
    bool         pinned = false;
    const bool   ready  = hooks()->pass_acquire(handle, step, step + 1, &pinned) > step;
    pinned_by           = pinned ? backend : nullptr;
    return ready;
}

ggml_status pass::compute(int split, ggml_backend_t backend, ggml_cgraph * graph) {
    if (!handle) {
        return ggml_backend_graph_compute_async(backend, graph);
    }
    release();
    const size_t start = first_steps[split] + 1 + (graph->nodes - splits[split].nodes);
    const size_t limit = start + graph->n_nodes;
    for (size_t first = start; first < limit;) {
        bool         pinned = false;
        const size_t end    = hooks()->pass_acquire(handle, first, limit, &pinned);
        if (end == first) {
            return GGML_STATUS_FAILED;
        }
        pinned_by = pinned ? backend : nullptr;

        // An uncut graph goes as it is: back ends recognise it by its id, which a view lacks.
        const bool        whole  = first == start && end == limit;
        ggml_cgraph       piece  = ggml_graph_view(graph, int(first - start), int(end - start));
        const crowding    cores(hooks()->crowded());
        const ggml_status status = ggml_backend_graph_compute_async(backend, whole ? graph : &piece);
        release();
        if (status != GGML_STATUS_SUCCESS) {
            return status;
        }
        first = end;
    }
    return GGML_STATUS_SUCCESS;
}

}  // namespace llama_paging
