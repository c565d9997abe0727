// Copies of the parts of a context's memory that a call is about to change.
#pragma once

#include "llama-memory-recurrent.h"
#include "llama-paging-context.h"

#include <bitset>
#include <list>
#include <map>
#include <optional>
#include <unordered_map>

namespace llama_paging {

// Bytes from the pager, which have huge pages and go straight back to the system. Throws std::bad_alloc.
class copy_buffer {
public:
    explicit copy_buffer(size_t bytes);
    copy_buffer(const copy_buffer &) = delete;
    ~copy_buffer() { hooks()->copy_free(owner); }

    uint8_t * data() const { return start; }

private:
    uint8_t * start = nullptr;
    void *    owner;
};

// The cells of one KV cache as they were. The pager keeps the blocks behind them.
class cache_snapshot {
public:
    explicit cache_snapshot(const cache_parts & parts) : parts(parts) {}

    // Keeps one whole stream, or with no argument all, and the pending copies. It must come before keep_slot.
    void keep_streams(std::optional<uint32_t> only = {});
    // Keeps the cells that placing a micro-batch in `slot` will change.
    void keep_slot(const llama_kv_cache::slot_info & slot);

    void restore();
    // For after `restore`, in a cache whose data cannot be put back: removes the cells that were overwritten,
    // and the older ones. Returns false if the sliding window still needs one.
    bool drop_overwritten(const llama_hparams & hparams);

    bool has_streams() const { return !streams.empty(); }
    // Whether a micro-batch takes a cell that was in use, or that a pending copy had yet to read.
    bool overwrites() const { return any_overwritten; }
    // The blocks of the cells that keep_slot kept, sorted.
    std::vector<uint32_t> blocks() const;

    const cache_parts parts;

private:
    struct cell {
        llama_pos                 pos = -1;
        llama_kv_cell_ext         ext;
        llama_kv_cells::seq_set_t seqs;
        bool                      overwritten = false;
    };

    // Null if the cell was empty.
    cell * keep_cell(uint32_t stream, uint32_t index);

    // The cells that may have changed, by block. Most were empty, and `cells` holds only the others.
    std::map<uint32_t, std::bitset<LLAMA_PAGING_BLOCK_TOKENS>> touched;

    std::vector<uint32_t>              heads;
    llama_kv_cache::stream_copy_info   copies;
    std::map<uint32_t, llama_kv_cells> streams;
    // By the stream's number times the size of a stream, plus the cell's index.
    std::unordered_map<uint64_t, cell> cells;
    bool                               any_overwritten = false;
};

// Recurrent state as it was: all of its cells, and the rows of the cells that micro-batches write.
class recurrent_snapshot {
public:
    explicit recurrent_snapshot(llama_memory_recurrent & memory);

    // The size of the rows that the micro-batch in hand writes, and that are not kept yet.
    size_t bytes_to_keep() const;
    void   keep_rows();

    void restore();

    llama_memory_recurrent & memory;

private:
    // Calls `visit` with each tensor, offset and size that holds a cell's state or a rollback snapshot of it.
    template <typename Visit> void for_each_row(uint32_t cell, Visit visit) const;
    size_t                         cell_bytes() const;

    std::unique_ptr<saved_members>      fields;
    std::list<copy_buffer>              copies;
    std::map<uint32_t, const uint8_t *> rows;  // by cell
};

}  // namespace llama_paging
