// Keeps the pager told of each context's caches, and of which cells they use.
#include "llama-paging-context.h"

#include "llama-context.h"
#include "llama-kv-cache-iswa.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-model.h"

#include <cstring>
#include <memory>
#include <mutex>
#include <typeinfo>

namespace llama_paging {

namespace {

std::mutex                               records_mutex;
std::map<llama_memory_t, context_record> records;

thread_local context_record *      under_construction = nullptr;
thread_local const llama_context * last_context       = nullptr;

void report_unpaged(const llama_context * ctx, const context_record & record) {
    for (const auto & [buft, sizes] : ctx->memory_breakdown()) {
        const auto   paged  = record.paged_bytes.find(buft);
        const size_t bytes  = sizes.context - (paged == record.paged_bytes.end() ? 0 : paged->second);
        const bool   states = is_recurrent(ctx->get_model());
        if (bytes > 0) {
            hooks()->unpaged(ctx, buft, bytes, states ? LLAMA_PAGING_UNPAGED_RECURRENT : LLAMA_PAGING_UNPAGED_BUFFER_TYPE);
        }
    }
}

}  // namespace

bool is_recurrent(const llama_model & model) {
    return llama_model_is_recurrent(&model) || llama_model_is_hybrid(&model);
}

context_record * find_record(llama_memory_t memory) {
    const std::lock_guard<std::mutex> lock(records_mutex);
    const auto                        found = records.find(memory);
    return found == records.end() ? nullptr : &found->second;
}

ggml_backend_buffer_t alloc_kv(const cache_record & cache, ggml_context * ctx, ggml_backend_buffer_type_t buft, bool v_transposed) {
    if (!under_construction) {
        return ggml_backend_alloc_ctx_tensors_from_buft(ctx, buft);
    }
    std::vector<llama_paging_kv> tensors;
    for (ggml_tensor * tensor = ggml_get_first_tensor(ctx); tensor; tensor = ggml_get_next_tensor(ctx, tensor)) {
        if (!tensor->view_src) {
            // Names end in k_l<layer> or v_l<layer>.
            const char * suffix   = std::strrchr(tensor->name, '_');
            const bool   is_value = suffix[-1] == 'v';
            tensors.push_back({ tensor, uint32_t(std::atoi(suffix + 2)), is_value, is_value && v_transposed });
        }
    }

    const failure_watch   watch;
    ggml_backend_buffer_t buffer = hooks()->alloc_kv(cache.cache, buft, tensors.data(), tensors.size());
    if (!buffer) {
        under_construction->all_paged = false;
        return watch.failed() ? nullptr : ggml_backend_alloc_ctx_tensors_from_buft(ctx, buft);
    }
    for (ggml_tensor * tensor = ggml_get_first_tensor(ctx); tensor; tensor = ggml_get_next_tensor(ctx, tensor)) {
        if (tensor->view_src) {
            ggml_backend_view_init(tensor);
        }
    }
    auto & caches = under_construction->caches;
    if (caches.empty() || caches.back().cache != cache.cache) {
        caches.push_back(cache);
    }
    under_construction->paged_bytes[buft] += ggml_backend_buffer_get_size(buffer);
    return buffer;
}

llama_context * new_context(const llama_model & model, const llama_context_params & params) {
    if (!hooks() || !hooks()->enabled() || model.hparams.no_alloc) {
        return new llama_context(model, params);
    }
    context_record record;
    struct construction {
        explicit construction(context_record & record) { under_construction = &record; }
        ~construction() { under_construction = nullptr; }
    } scope(record);
    auto ctx = std::make_unique<llama_context>(model, params);

    if (llama_memory_t memory = ctx->get_memory()) {
        const auto & type     = typeid(*memory);
        record.cells_tell_all = type == typeid(llama_kv_cache) || type == typeid(llama_kv_cache_iswa) ||
                                type == typeid(llama_memory_hybrid) || type == typeid(llama_memory_hybrid_iswa);
        report_unpaged(ctx.get(), record);
        const std::lock_guard<std::mutex> lock(records_mutex);
        records[memory] = std::move(record);
    }
    return ctx.release();
}

void free_context(llama_context * ctx) {
    probe("llama-context.cpp");
    if (ctx && hooks()) {
        hooks()->context_freed(ctx);
        const std::lock_guard<std::mutex> lock(records_mutex);
        records.erase(ctx->get_memory());
    }
}

void note_context(const llama_context * ctx) {
    last_context = ctx;
}

cell_change::cell_change(llama_memory_t memory) : record(hooks() ? find_record(memory) : nullptr) {}

cell_change::~cell_change() {
    if (!record) {
        return;
    }
    bool                  any_used = false;
    std::vector<uint16_t> used;
    for (const cache_record & cache : record->caches) {
        bool in_use = false;
        used.clear();
        for (const llama_kv_cells & cells : *cache.cells) {
            const size_t first = used.size();
            used.resize(first + (cells.size() + LLAMA_PAGING_BLOCK_TOKENS - 1) / LLAMA_PAGING_BLOCK_TOKENS);
            for (uint32_t cell = 0, end = cells.used_max_p1(); cell < end; ++cell) {
                used[first + cell / LLAMA_PAGING_BLOCK_TOKENS] += !cells.is_empty(cell);
            }
            in_use |= cells.get_used() > 0;
        }
        any_used |= in_use;
        // A deferred copy still has to read its source, even if that sequence has been removed since.
        if (record->cells_tell_all && (cache.copies->empty() || !in_use)) {
            hooks()->cells(cache.cache, used.data(), used.size());
        }
    }
    record->half_updated &= any_used;
}

bool cell_change::usable() const {
    if (record && record->half_updated) {
        hooks()->cache_unusable();
        return false;
    }
    return true;
}

}  // namespace llama_paging

llama_context * llama_paging_last_context() {
    return const_cast<llama_context *>(llama_paging::last_context);
}
