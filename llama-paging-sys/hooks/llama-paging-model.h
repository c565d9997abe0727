// What the patch on model loading calls.
#pragma once

#include "llama-paging-ggml.h"

struct llama_model;
struct llama_model_loader;

namespace llama_paging {

// The loading of one model's tensors.
class model_load {
public:
    model_load(const llama_model * model, llama_model_loader & loader, bool mlock);

    // Whether the pager, and not the loader, reads the weights that it can page.
    bool active() const { return enabled && !refused; }

    // A paged buffer for the tensors of `ctx`, which then count as loaded. NULL leaves them to stock.
    ggml_backend_buffer_t adopt(ggml_context * ctx, ggml_backend_buffer_type_t buft);

    // Notes a buffer that stock made.
    void left_alone(ggml_backend_buffer_t buffer) const;

    void finish() const;

    // Stands in for an adopted context, so that the loader still reports progress and cleans up.
    static ggml_context * nothing_to_load();

private:
    bool is_lookup_only(const ggml_tensor * tensor) const;

    const llama_model *  model;
    llama_model_loader & loader;
    bool                 enabled;
    bool                 refused = true;
    llama_paging_unpaged why;
};

}  // namespace llama_paging
