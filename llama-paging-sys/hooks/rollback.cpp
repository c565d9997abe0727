// Keeps a context whole when the pager fails during a decode, a state save or a state load.
#include "llama-paging-context.h"

#include "llama-context.h"
#include "llama-kv-cache-iswa.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-model.h"

#include <algorithm>
#include <cstdio>

namespace llama_paging {

namespace {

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

}  // namespace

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
    if (starts.empty() && is_recurrent(ctx->get_model()) && (ubatch.n_tokens < batch_tokens || hooks()->restore_expected())) {
        copy_recurrent_states();
    }
    const llama_kv_cache * sliding = sliding_cache(ctx->get_memory());
    for (const auto & [seq, position] : first_positions(ubatch)) {
        const auto [start, is_new] = starts.try_emplace(seq, sequence_start{ position, 0 });
        if (is_new && sliding) {
            const llama_pos oldest      = sliding->seq_pos_min(seq);
            const llama_pos in_window   = position + 1 - llama_pos(ctx->get_model().hparams.n_swa);
            start->second.oldest_needed = oldest < 0 ? position : std::max(oldest, in_window);
        }
    }
    undo(ubatch);
    return !watch.failed();
}

// Of all sequences: llama.cpp gives those outside the batch other cells, and only the graph moves their data.
// They are copied as one state, which keeps shared cells shared.
void compute_call::copy_recurrent_states() {
    auto & states = recurrent_states;
    states.resize(ctx->state_seq_get_size(-1, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY));
    if (!ctx->state_seq_get_data(-1, states.data(), states.size(), LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) || watch.failed()) {
        states.clear();
    }
}

// Returns false if the state of a sequence outside the batch may now be wrong.
bool compute_call::restore_recurrent_states() {
    if (const auto & states = recurrent_states; !states.empty()) {
        return ctx->state_seq_set_data(-1, states.data(), states.size(), LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) != 0;
    }
    for (llama_seq_id seq = 0; seq < llama_seq_id(ctx->n_seq_max()); ++seq) {
        if (starts.count(seq) == 0 && ctx->get_memory()->seq_pos_max(seq) >= 0) {
            return false;
        }
    }
    return true;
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
    auto       removed   = first_positions(ubatch);
    const bool recurrent = is_recurrent(ctx->get_model());
    bool       whole     = !recurrent || restore_recurrent_states();
    // A hybrid's copy of its state holds its window too.
    if (recurrent || !window_has_moved_on()) {
        for (const auto & [seq, start] : starts) {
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
