// What the patches on contexts and KV caches call.
#pragma once

#include "llama-paging-ggml.h"

#include "llama-kv-cache.h"

#include <functional>
#include <map>

namespace llama_paging {

// A KV cache, and the private parts of it that the pager needs.
struct cache_record {
    const llama_kv_cache *                   cache;
    llama_kv_cells_vec *                     cells;
    std::vector<uint32_t> *                  heads;  // where each stream's search for free cells starts
    const llama_kv_cache::stream_copy_info * copies;
};

struct context_record {
    std::vector<cache_record> caches;
    // Bytes that need no report as unpaged, by buffer type.
    std::map<ggml_backend_buffer_type_t, size_t> paged_bytes;
    bool                                         all_paged = true;
    // Some models keep data in caches whose cells they never mark, so an unused block is not always dead.
    bool cells_tell_all = false;
    bool half_updated   = false;
};

// Whether some or all of its layers have recurrent state.
bool is_recurrent(const llama_model & model);

// NULL if the context was made with no pager alive.
context_record * find_record(llama_memory_t memory);

// A buffer for a cache's tensors in `ctx`: paged if it can be, else stock's. NULL if there is no memory.
ggml_backend_buffer_t alloc_kv(const cache_record & cache, ggml_context * ctx, ggml_backend_buffer_type_t buft, bool v_transposed);

llama_context * new_context(const llama_model & model, const llama_context_params & params);
void            free_context(llama_context * ctx);
void            note_context(const llama_context * ctx);

// On leaving its scope, tells the pager which blocks of a context's caches are still in use.
class cell_change {
public:
    explicit cell_change(llama_memory_t memory);
    cell_change(const cell_change &) = delete;
    ~cell_change();

    // False, with a failure reported, if an earlier failure left the cache half updated.
    bool usable() const;

protected:
    context_record * record;
};

// One decode or encode.
class compute_call : public cell_change {
public:
    explicit compute_call(llama_context * ctx);
    ~compute_call();

    // Applies deferred shifts and copies, whose failure llama.cpp would swallow.
    bool update();

    // These bracket each ubatch, so that a batch that the pager fails leaves no trace. The exception is a
    // sliding window that has moved on: the ubatches that finished then stay, as they do in stock.
    bool before(const llama_ubatch & ubatch, size_t batch_tokens);
    void undo(const llama_ubatch & ubatch);

private:
    void copy_recurrent_states();
    bool restore_recurrent_states();
    bool window_has_moved_on() const;

    llama_context * ctx;
    failure_watch   watch;

    // How things were before the batch.
    struct sequence_start {
        llama_pos position;
        llama_pos oldest_needed;
    };
    std::map<llama_seq_id, sequence_start> starts;
    std::vector<uint8_t>                   recurrent_states;  // Empty if they were not copied.
    std::vector<std::vector<uint32_t>>     heads;
};

// State moves in destructors that cannot report an error. These run `transfer`, and return 0 if
// the pager failed meanwhile. `seq` is -1 for the whole state; `path` is the file written, if any.
size_t save_state(llama_context * ctx, llama_seq_id seq, const char * path, const std::function<size_t()> & transfer);
size_t load_state(llama_context * ctx, llama_seq_id seq, const std::function<size_t()> & transfer);

}  // namespace llama_paging
