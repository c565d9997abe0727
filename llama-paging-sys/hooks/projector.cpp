#include "llama-paging-projector.h"

#include "ggml-alloc.h"

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <utility>

namespace llama_paging {

namespace {

thread_local int current_threads = 0;

bool is_known(const void * projector) {
    return hooks() && hooks()->context_record(projector);
}

// NULL leaves the tensors to stock, for the reason that is put in `why`.
ggml_backend_buffer_t offer(const void * projector, ggml_context * ctx, ggml_backend_buffer_type_t buft, const std::string & path,
                            const std::map<std::string, size_t> & offsets, llama_paging_unpaged & why) {
    // mtmd reads through a C++ stream, which does not tell its descriptor.
    const std::unique_ptr<FILE, int (*)(FILE *)> file(ggml_fopen(path.c_str(), "rb"), fclose);

    std::vector<llama_paging_weight> weights;
    for (ggml_tensor * tensor = ggml_get_first_tensor(ctx); tensor; tensor = ggml_get_next_tensor(ctx, tensor)) {
        const auto offset = offsets.find(ggml_get_name(tensor));
        if (offset == offsets.end() || tensor->view_src) {
            why = LLAMA_PAGING_UNPAGED_NO_FILE;
            return nullptr;
        }
        weights.push_back({ tensor, file ? fileno(file.get()) : -1, offset->second, false });
    }
    const failure_watch   watch;
    ggml_backend_buffer_t buffer = hooks()->alloc_weights(projector, true, buft, weights.data(), weights.size(), &why);
    if (watch.failed()) {
        throw std::runtime_error("the pager could not take the projector's weights: see Pager::take_error");
    }
    return buffer;
}

}  // namespace

int projector_threads() {
    return current_threads;
}

projector_scope::projector_scope(int threads) : outer(std::exchange(current_threads, threads)) {}

projector_scope::~projector_scope() {
    current_threads = outer;
}

bool projector_load::alloc_weights(const void * projector, ggml_context * ctx, ggml_backend_buffer_type_t buft, const std::string & path,
                                   const std::map<std::string, size_t> & offsets, ggml_backend_buffer_t & buffer) {
    llama_paging_unpaged why = LLAMA_PAGING_UNPAGED_BUFFER_TYPE;
    if (current_threads && (buffer = offer(projector, ctx, buft, path, offsets, why))) {
        return true;
    }
    buffer = ggml_backend_alloc_ctx_tensors_from_buft(ctx, buft);
    if (current_threads && buffer) {
        hooks()->unpaged(buffer, buft, ggml_backend_buffer_get_size(buffer), why);
    }
    return false;
}

void projector_load::finish(void * projector, ggml_backend_sched_t sched) const {
    if (!current_threads) {
        return;
    }
    if (watch.failed()) {
        throw std::runtime_error("the projector has no room to compute: see Pager::take_error");
    }
    std::vector<llama_paging_compute_buffer> compute;
    for (int index = 0; index < ggml_backend_sched_get_n_backends(sched); index++) {
        ggml_backend_t backend = ggml_backend_sched_get_backend(sched, index);
        compute.push_back({ ggml_backend_sched_get_buffer_type(sched, backend), ggml_backend_sched_get_buffer_size(sched, backend) });
    }
    const llama_paging_context context = {
        projector, nullptr, projector, projector, 0, true, nullptr, 0, compute.data(), compute.size(),
    };
    hooks()->context_created(&context);
}

void projector_freed(const void * projector) {
    if (is_known(projector)) {
        hooks()->context_freed(projector);
    }
}

// ggml has a number of its own for a request of none.
projector_call::projector_call(const void * projector, int threads) :
    began(is_known(projector) && hooks()->call_begin(projector, threads > 0 ? threads : GGML_DEFAULT_N_THREADS)),
    scope(began ? std::max(threads, 1) : 0) {}

projector_call::~projector_call() {
    if (began) {
        hooks()->call_end();
    }
}

}  // namespace llama_paging
