// What the patch on model loading calls.
#pragma once

#include "ggml-cpp.h"
#include "llama-paging-ggml.h"
#include "llama.h"

#include <map>

struct llama_model_loader;

namespace llama_paging {

// Has the pager make way for the tables that a model's vocabulary is about to be parsed into.
void before_vocabulary(const llama_model_loader & loader);

// The loading of one model's tensors. The loader never hears of the tensors that the pager takes.
class model_load {
public:
    // Offers each of the loader's ggml contexts to the pager. Throws if it fails.
    model_load(const llama_model * model, llama_model_loader & loader, bool mlock);

    // Whether the pager has any weights, so that reading the files ahead would be wasted.
    bool active() const { return !paged_sizes.empty(); }
    // Whether the loader has any weights left, for which it may map the files.
    bool leaves_any() const { return !active() || !refusals.empty(); }

    // The paged buffer that holds the tensors of `ctx`. NULL leaves them to stock.
    ggml_backend_buffer_ptr take(ggml_context * ctx);

    // Notes a buffer that stock made for the tensors of `ctx`.
    void left_alone(ggml_context * ctx, ggml_backend_buffer_t buffer) const;

    // Counts the paged tensors as loaded, one by one. Returns false if the app cancels.
    bool report_progress(llama_progress_callback callback, void * user) const;

    void finish() const;

private:
    void offer(ggml_context * ctx, ggml_backend_buffer_type_t buft);
    bool is_lookup_only(const ggml_tensor * tensor) const;

    const llama_model *  model;
    llama_model_loader & loader;

    std::map<ggml_context *, ggml_backend_buffer_ptr> paged;
    std::map<ggml_context *, llama_paging_unpaged>    refusals;
    std::vector<size_t>                               paged_sizes;
};

}  // namespace llama_paging
