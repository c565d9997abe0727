// Keeps the pager told of each context's caches, and keeps a context whole when the pager fails.
#include "llama-paging-context.h"

#include "llama-context.h"
#include "llama-kv-cache-iswa.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-model.h"

#include <algorithm>
#include <cstdio>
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

bool is_recurrent(const llama_model & model) {
    return llama_model_is_recurrent(&model) || llama_model_is_hybrid(&model);
}

// The cache that overwrites old cells, if there is one.
const llama_kv_cache * sliding_cache(llama_memory_t memory) {
    const auto * hybrid = dynamic_cast<llama_memory_hybrid_iswa *>(memory);
    const auto * both   = hybrid ? hybrid->get_mem_attn() : dynamic_cast<llama_kv_cache_iswa *>(memory);
    return both ? both->get_swa() : nullptr;
}

std::map<llama_seq_id, llama_pos> first_positions(const llama_ubatch & ubatch) {
    std::map<llama_seq_id, llama_pos> firsts;
    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        for (int32_t s = 0; s < ubatch.n_seq_id[i]; ++s) {
            auto & first = firsts.emplace(ubatch.seq_id[i][s], ubatch.pos[i]).first->second;
            first        = std::min(first, ubatch.pos[i]);
        }
    }
    return firsts;
}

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

compute_call::compute_call(llama_context * ctx) : cell_change(ctx->get_memory()), ctx(ctx) {
    if (hooks()) {
        hooks()->compute_begin(ctx);
    }
    // Merely finding cells for a batch can move these.
    for (size_t i = 0; record && i < record->caches.size(); ++i) {
        heads.push_back(*record->caches[i].heads);
    }
}

compute_call::~compute_call() {
    if (hooks()) {
        hooks()->compute_end(ctx);
    }
}

bool compute_call::update() {
    const auto is_pending = [](const cache_record & cache) {
        return cache.cache->get_has_shift() || !cache.copies->empty();
    };
    if (!usable()) {
        return false;
    }
    if (!record || std::none_of(record->caches.begin(), record->caches.end(), is_pending)) {
        ctx->memory_update(false);
        return true;
    }

    // An update cannot be taken back, so whatever can fail is done before it starts.
    hooks()->restore_sequence(ctx, -1);
    if (watch.failed()) {
        return false;
    }
    struct update_scope {
        update_scope() { hooks()->updating(true); }
        ~update_scope() { hooks()->updating(false); }
    } scope;
    ctx->memory_update(false);
    // A shift that was refused, say for its budget, is still pending.
    record->half_updated = watch.failed_midway();
    return !watch.failed();
}

bool compute_call::before(const llama_ubatch & ubatch, size_t batch_tokens) {
    if (!hooks()) {
        return true;
    }
    // Recurrent state is updated in place, layer by layer, so a batch that may stop half-way needs a copy.
    const bool copy_state = is_recurrent(ctx->get_model()) && (ubatch.n_tokens < batch_tokens || hooks()->restore_expected());
    const llama_kv_cache * sliding = sliding_cache(ctx->get_memory());
    for (const auto & [seq, position] : first_positions(ubatch)) {
        const auto [start, is_new] = starts.try_emplace(seq, sequence_start{ position, 0, {} });
        if (is_new && sliding) {
            const llama_pos oldest      = sliding->seq_pos_min(seq);
            const llama_pos in_window   = position + 1 - llama_pos(ctx->get_model().hparams.n_swa);
            start->second.oldest_needed = oldest < 0 ? position : std::max(oldest, in_window);
        }
        if (is_new && copy_state) {
            auto & state = start->second.recurrent_state;
            state.resize(ctx->state_seq_get_size(seq, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY));
            if (!ctx->state_seq_get_data(seq, state.data(), state.size(), LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) || watch.failed()) {
                state.clear();
            }
        }
    }
    undo(ubatch);
    return !watch.failed();
}

bool compute_call::window_has_moved_on() const {
    const llama_kv_cache * sliding = sliding_cache(ctx->get_memory());
    return sliding && std::any_of(starts.begin(), starts.end(), [&](const auto & start) {
        const auto & [seq, was] = start;
        return was.oldest_needed < was.position && sliding->seq_pos_min(seq) > was.oldest_needed;
    });
}

void compute_call::undo(const llama_ubatch & ubatch) {
    if (!watch.failed()) {
        return;
    }
    // llama.cpp removes only the failed ubatch, and each of its tokens from only the first of its sequences.
    auto removed = first_positions(ubatch);
    bool whole   = true;
    // A hybrid's copy of its state holds its window too.
    if (is_recurrent(ctx->get_model()) || !window_has_moved_on()) {
        for (const auto & [seq, start] : starts) {
            const auto & state = start.recurrent_state;
            if (!state.empty()) {
                whole &= ctx->state_seq_set_data(seq, state.data(), state.size(), LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) != 0;
            }
            removed[seq] = start.position;
        }
    } else {
        heads.clear();
    }
    for (const auto & [seq, position] : removed) {
        whole &= ctx->get_memory()->seq_rm(seq, position, -1);
    }
    // A retry then takes the same cells, and so adds up attention in the same order.
    for (size_t i = 0; i < heads.size(); ++i) {
        *record->caches[i].heads = heads[i];
    }
    if (record && !whole) {
        record->half_updated = true;
    }
}

size_t save_state(llama_context * ctx, llama_seq_id seq, const char * path, const std::function<size_t()> & transfer) {
    const cell_change change(ctx->get_memory());
    if (!hooks()) {
        return transfer();
    }
    // Restoring first is faster than block by block, and an older file survives if it fails.
    const failure_watch watch;
    hooks()->restore_sequence(ctx, seq);
    if (!change.usable() || watch.failed()) {
        return 0;
    }
    const size_t size = transfer();
    if (watch.failed() && path) {
        std::remove(path);
    }
    return watch.failed() ? 0 : size;
}

size_t load_state(llama_context * ctx, llama_seq_id seq, const std::function<size_t()> & transfer) {
    const cell_change   change(ctx->get_memory());
    const failure_watch watch;
    const size_t        size = transfer();
    if (!watch.failed()) {
        return size;
    }
    ctx->get_memory()->seq_rm(seq, -1, -1);
    return 0;
}

}  // namespace llama_paging

llama_context * llama_paging_last_context() {
    return const_cast<llama_context *>(llama_paging::last_context);
}
