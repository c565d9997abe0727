// Hands a model's weights, and their places in its files, to the pager.
#include "llama-paging-model.h"

#include "llama-model-loader.h"
#include "llama-model.h"

#include <stdexcept>

namespace llama_paging {

model_load::model_load(const llama_model * model, llama_model_loader & loader, bool mlock) :
    model(model), loader(loader), enabled(!loader.no_alloc && hooks() && hooks()->enabled()) {
    if (mlock) {
        why = LLAMA_PAGING_UNPAGED_MLOCK;
    } else if (loader.check_tensors) {
        why = LLAMA_PAGING_UNPAGED_CHECK_TENSORS;
    } else if (loader.files.empty()) {
        why = LLAMA_PAGING_UNPAGED_NO_FILE;
    } else {
        why     = LLAMA_PAGING_UNPAGED_BUFFER_TYPE;
        refused = false;
    }
}

// A wrong answer costs speed only: the pager looks at what each graph really does with a tensor.
bool model_load::is_lookup_only(const ggml_tensor * tensor) const {
    // While any row is absent a pass may fail, and recurrent state would be copied for every token.
    if (llama_model_is_recurrent(model) || llama_model_is_hybrid(model)) {
        return false;
    }
    return tensor != model->output && (tensor == model->tok_embd || tensor == model->per_layer_tok_embd);
}

ggml_backend_buffer_t model_load::adopt(ggml_context * ctx, ggml_backend_buffer_type_t buft) {
    if (!active()) {
        return nullptr;
    }
    std::vector<llama_paging_weight> weights;
    size_t                           bytes = 0;
    for (ggml_tensor * tensor = ggml_get_first_tensor(ctx); tensor; tensor = ggml_get_next_tensor(ctx, tensor)) {
        const auto * weight = loader.get_weight(ggml_get_name(tensor));
        if (!weight || tensor->view_src) {
            return nullptr;  // no place in the file to restore it from
        }
        weights.push_back({ tensor, loader.files.at(weight->idx)->file_id(), weight->offs, is_lookup_only(tensor) });
        bytes += ggml_nbytes(tensor);
    }

    const failure_watch   watch;
    ggml_backend_buffer_t buffer = hooks()->alloc_weights(model, buft, weights.data(), weights.size());
    if (watch.failed()) {
        throw std::runtime_error("the pager could not take the weights: see Pager::take_error");
    }
    if (buffer) {
        ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        loader.size_done += bytes;
    }
    return buffer;
}

void model_load::left_alone(ggml_backend_buffer_t buffer) const {
    if (enabled) {
        hooks()->unpaged(buffer, ggml_backend_buffer_get_type(buffer), ggml_backend_buffer_get_size(buffer), why);
    }
}

void model_load::finish() const {
    if (active()) {
        hooks()->model_loaded();
    }
}

ggml_context * model_load::nothing_to_load() {
    static ggml_context * const empty = ggml_init({ ggml_tensor_overhead(), nullptr, true });
    return empty;
}

}  // namespace llama_paging
