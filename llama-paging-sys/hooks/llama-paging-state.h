// Makes saving and loading llama.cpp's own state files and buffers all or nothing.
//
// A load runs llama.cpp's reader with its writes to tensors deferred. Only if all of the state was there, and the
// cells make sense, are the writes carried out. Otherwise the cells are put back. This needs no pager.
#pragma once

#include "llama-paging-context.h"

#include <functional>
#include <string>

struct llama_file;
struct llama_memory_buffer;
class llama_io_read_i;

namespace llama_paging {

// Each runs `transfer`, and returns 0 if the pager failed meanwhile. `seq` is -1 for the whole state.
size_t save_state(llama_context * ctx, llama_seq_id seq, const std::function<size_t()> & transfer);
// `transfer` is given the path to write. An older file at `path` is replaced only if all went well.
size_t save_state(llama_context * ctx, llama_seq_id seq, const char * path, const std::function<size_t(const char *)> & transfer);
size_t load_state(llama_context * ctx, llama_seq_id seq, const std::function<size_t()> & transfer);

// Calls a function on leaving its scope, if the pager has failed within it.
class on_failure {
public:
    explicit on_failure(std::function<void()> clean_up) : clean_up(std::move(clean_up)) {}
    on_failure(const on_failure &) = delete;

    ~on_failure() {
        if (watch.failed()) {
            clean_up();
        }
    }

private:
    std::function<void()> clean_up;
    failure_watch         watch;
};

// The rest is called from within a load, and throws if the state is damaged.

// The file stays open until the deferred writes have read from it.
llama_file & open_state(const char * path);
// llama_file itself stops quietly at the end of the file.
void check_remaining(const llama_file & file, size_t bytes);
// llama.cpp's own function allocates whatever length it reads.
std::string read_name(llama_io_read_i & io);

void before_cache_read(const cache_parts & cache, llama_seq_id seq);
void before_recurrent_read(llama_memory_recurrent & memory, llama_seq_id seq, uint32_t n_cells);

// For state that is kept on the device, whose reader aborts unless these hold. If they do not, the load fails.
bool device_state_fits(std::map<ggml_backend_buffer_type_t, size_t> wanted, const std::map<ggml_backend_buffer_type_t, llama_memory_buffer> & kept, size_t unread);

template <typename Reads, typename Kept> bool device_reads_fit(const Reads & reads, const Kept & kept, size_t unread) {
    std::map<ggml_backend_buffer_type_t, size_t> wanted;
    for (const auto & read : reads) {
        wanted[ggml_backend_buffer_get_type(read.tensor->buffer)] += read.size;
    }
    return device_state_fits(std::move(wanted), kept, unread);
}

// Each returns false outside a load that defers its writes.
bool defer_clear(ggml_backend_buffer_t buffer, uint8_t value);
bool defer_set(ggml_tensor * tensor, const void * data, size_t offset, size_t size);
bool defer_copy(const ggml_tensor * src, ggml_tensor * dst);
// Skips `size` bytes of the file, which are read when the write is carried out.
bool defer_read(llama_file & file, ggml_tensor * tensor, size_t offset, size_t size);

}  // namespace llama_paging
