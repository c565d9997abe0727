// The border between the patched llama.cpp and the pager. No exception or panic crosses it.
#pragma once

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

struct llama_context;

#define LLAMA_PAGING_BLOCK_TOKENS 256

// A weight, and where the model file holds it.
struct llama_paging_weight {
    struct ggml_tensor * tensor;
    int                  fd; // open only during the call
    uint64_t             offset;
    bool                 lookup_only; // an embedding table that is not also the output matrix
};

// One layer's keys or values: [channels, cells, streams].
struct llama_paging_kv {
    struct ggml_tensor * tensor;
    uint32_t             layer;
    bool                 is_value;
    bool                 transposed;
};

// A tensor that the scheduler copies to a split's back end before the split runs.
struct llama_paging_input {
    struct ggml_tensor * source;
    struct ggml_tensor * copy;
};

// The nodes that run on one back end.
struct llama_paging_split {
    const struct llama_paging_input * inputs;
    size_t                            n_inputs;
    struct ggml_tensor * const *      nodes;
    size_t                            n_nodes;
};

// Why memory is left as stock llama.cpp holds it.
enum llama_paging_unpaged {
    LLAMA_PAGING_UNPAGED_MLOCK,
    LLAMA_PAGING_UNPAGED_CHECK_TENSORS,
    LLAMA_PAGING_UNPAGED_NO_FILE,
    LLAMA_PAGING_UNPAGED_BUFFER_TYPE,
    LLAMA_PAGING_UNPAGED_RECURRENT,
};

// One thread of the CPU back end, at work on one node.
struct llama_paging_thread {
    size_t index;
    size_t count;
    void * work;
    size_t work_size;
    void * pool; // for llama_paging_barrier
};

// What the pager implements. Every member is set.
struct llama_paging_hooks {
    // Whether a pager is alive, so that new models and contexts are to be paged.
    bool (*enabled)(void);
    // How many failures this thread has had. A call failed if the count moved while it ran.
    uint64_t (*failures)(void);
    // Reports, as a failure, a use of a context whose cache an earlier failure left half updated.
    void (*cache_unusable)(void);

    // These give a buffer with the tensors placed in it, or NULL. NULL without a failure means
    // that the buffer type is not one that can be paged.
    ggml_backend_buffer_t (*alloc_weights)(const void * model, ggml_backend_buffer_type_t buft, const struct llama_paging_weight * weights, size_t n);
    ggml_backend_buffer_t (*alloc_kv)(const void * cache, ggml_backend_buffer_type_t buft, const struct llama_paging_kv * tensors, size_t n);
    // All of a model's buffers exist.
    void (*model_loaded)(void);
    // The owner is a buffer or a context, and the note lasts until that is freed.
    void (*unpaged)(const void * owner, ggml_backend_buffer_type_t buft, size_t bytes, enum llama_paging_unpaged why);
    void (*buffer_freed)(ggml_backend_buffer_t buffer);
    void (*context_freed)(const struct llama_context * ctx);

    // Each returns true if the memory is paged, and the work was then done or counted as a failure.
    bool (*buffer_clear)(ggml_backend_buffer_t buffer, uint8_t value);
    bool (*tensor_get)(const struct ggml_tensor * tensor, void * data, size_t offset, size_t size);
    bool (*tensor_set)(struct ggml_tensor * tensor, const void * data, size_t offset, size_t size);
    bool (*tensor_memset)(struct ggml_tensor * tensor, uint8_t value, size_t offset, size_t size);
    bool (*tensor_copy)(const struct ggml_tensor * src, struct ggml_tensor * dst);

    // A pass is one run of a graph. Its steps are, for each split, the input copies and then each
    // node. NULL without a failure means that it touches nothing paged.
    void * (*pass_begin)(const struct llama_paging_split * splits, size_t n_splits);
    // Waits until step `first` can run. Returns the end of the steps from there to `limit` that can,
    // or `first` after a failure. `pinned` tells whether pass_release must follow their completion.
    size_t (*pass_acquire)(void * pass, size_t first, size_t limit, bool * pinned);
    // Whether restore threads are at work, with no core that compute leaves free.
    bool (*crowded)(void);
    void (*pass_release)(void * pass);
    void (*pass_end)(void * pass);

    // These bracket decode and encode, during which a context's compute buffers are in use.
    void (*compute_begin)(struct llama_context * ctx);
    void (*compute_end)(const struct llama_context * ctx);
    // Whether this thread is applying a deferred shift, which also writes to cells that are empty.
    void (*updating)(bool on);
    // Whether the next pass may have to restore something, and so can fail part of the way through.
    bool (*restore_expected)(void);
    // Restores a sequence's KV (-1: all) ahead of its use, if the budget has room for it.
    void (*restore_sequence)(struct llama_context * ctx, int32_t seq);
    // How many cells of each block are in use, stream after stream.
    void (*cells)(const void * cache, const uint16_t * used, size_t n_blocks);

    // Flash attention on the CPU. Each returns false to leave the node to ggml.
    bool (*attention_work_size)(const struct ggml_tensor * node, size_t n_threads, size_t * size);
    bool (*attention)(struct ggml_tensor * node, const struct llama_paging_thread * thread);
};

// `hooks` must stay valid for the rest of the process.
void llama_paging_install(const struct llama_paging_hooks * hooks);

// The name of a file whose stock version was linked in place of the patched one, or NULL.
const char * llama_paging_missing_patch(void);

// Waits for the other threads that work on the node.
void llama_paging_barrier(const struct llama_paging_thread * thread);

// The context last given to llama_n_ctx on this thread. llama-cpp-2 keeps its pointer private.
struct llama_context * llama_paging_last_context(void);

// Receives or supplies a sequence's state in llama.cpp's own order, with tensor data left in place.
// A callback returns false to stop.
struct llama_paging_state_io {
    void * user;
    bool (*bytes)(void * user, void * data, size_t size);
    bool (*tensor)(void * user, struct ggml_tensor * tensor, size_t offset, size_t size);
};

// The rest return false if they fail. `seq` must be one that the context has.

bool llama_paging_export(struct llama_context * ctx, int32_t seq, const struct llama_paging_state_io * io);
// These pass only recurrent state, and nothing if the model has none.
bool llama_paging_export_recurrent(struct llama_context * ctx, int32_t seq, const struct llama_paging_state_io * io);
bool llama_paging_import_recurrent(struct llama_context * ctx, int32_t seq, const struct llama_paging_state_io * io);
// Carries out the shifts and copies that llama.cpp would leave until the next decode.
bool llama_paging_apply_updates(struct llama_context * ctx);

#define LLAMA_PAGING_MOST_CACHES 2

// The stream of one KV cache that holds a sequence.
struct llama_paging_stream {
    const void * cache;
    uint32_t     index;
    uint32_t     n_cells;
    uint32_t     head; // where the search for a free cell starts
};

struct llama_paging_layout {
    struct llama_paging_stream streams[LLAMA_PAGING_MOST_CACHES];
    size_t                     n_streams;
    // The settings, besides the model and the tensors' types, that decide what is in a KV cell.
    float settings[10];
};

struct llama_paging_cell {
    int32_t position, x, y, token;
    bool    ours;   // the sequence's
    bool    theirs; // some other sequence's, whether or not it is ours too
};

// Fails unless all of the context's KV is paged, and its cells tell all that it holds.
bool llama_paging_describe(struct llama_context * ctx, int32_t seq, struct llama_paging_layout * layout);
// `cells` are all of stream number `stream` of the layout.
bool llama_paging_get_cells(struct llama_context * ctx, int32_t seq, size_t stream, struct llama_paging_cell * cells);
// Gives the sequence the cells marked as ours, which must be empty.
bool llama_paging_set_cells(struct llama_context * ctx, int32_t seq, size_t stream, const struct llama_paging_cell * cells, uint32_t head);
// Tells the pager of the cells that have been set.
bool llama_paging_cells_changed(struct llama_context * ctx);

#ifdef __cplusplus
}
#endif
