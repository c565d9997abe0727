#include "llama-paging-snapshot.h"

#include "llama-hparams.h"

#include <algorithm>
#include <new>

namespace llama_paging {

copy_buffer::copy_buffer(size_t bytes) : owner(hooks()->copy_alloc(bytes, &start)) {
    if (!owner) {
        throw std::bad_alloc();
    }
}

void cache_snapshot::keep_streams(std::optional<uint32_t> only) {
    if (streams.empty()) {
        heads  = *parts.heads;
        copies = *parts.copies;
    }
    for (uint32_t stream = 0; stream < parts.cells->size(); ++stream) {
        if (only.value_or(stream) == stream) {
            streams.try_emplace(stream, (*parts.cells)[stream]);
        }
    }
}

cache_snapshot::cell * cache_snapshot::keep_cell(uint32_t stream, uint32_t index) {
    const llama_kv_cells & live = (*parts.cells)[stream];
    const uint64_t         key  = uint64_t(stream) * live.size() + index;

    auto is_touched = touched[uint32_t(key / LLAMA_PAGING_BLOCK_TOKENS)][key % LLAMA_PAGING_BLOCK_TOKENS];
    if (!is_touched && !live.is_empty(index)) {
        cells[key] = { live.pos_get(index), live.ext_get(index), live.seq_get_all(index) };
    }
    is_touched      = true;
    const auto kept = cells.find(key);
    return kept == cells.end() ? nullptr : &kept->second;
}

void cache_snapshot::keep_slot(const llama_kv_cache::slot_info & slot) {
    if (heads.empty()) {
        heads = *parts.heads;
    }
    for (size_t s = 0; s < slot.n_stream(); ++s) {
        const uint32_t         stream = slot.strm[s];
        const llama_kv_cells & live   = (*parts.cells)[stream];

        // After `restore` a copy is pending again, and reads cells of its source that have been freed since.
        any_overwritten |= std::count(copies.ssrc.begin(), copies.ssrc.end(), stream) > 0;

        std::map<llama_seq_id, llama_pos> newest_overwritten;
        for (const uint32_t index : slot.idxs[s]) {
            if (cell * kept = keep_cell(stream, index)) {
                kept->overwritten = any_overwritten = true;
            }
            if (!live.is_empty(index)) {
                llama_pos & newest = newest_overwritten[live.seq_get(index)];
                newest             = std::max(newest, live.pos_get(index));
            }
        }
        // llama.cpp also purges each sequence's cells from before the ones that it overwrites.
        for (const auto & [seq, newest] : newest_overwritten) {
            for (const auto & [pos, index] : live.seq_pos_get(seq)) {
                if (pos > newest) {
                    break;
                }
                keep_cell(stream, index);
            }
        }
    }
}

void cache_snapshot::restore() {
    const uint32_t size = parts.cache->get_size();
    for (const auto & [block, is_touched] : touched) {
        for (uint32_t within = 0; within < is_touched.size(); ++within) {
            const uint64_t key = uint64_t(block) * is_touched.size() + within;
            if (is_touched[within] && !(*parts.cells)[key / size].is_empty(key % size)) {
                (*parts.cells)[key / size].rm(key % size);
            }
        }
    }
    for (const auto & [key, kept] : cells) {
        llama_kv_cells & live  = (*parts.cells)[key / size];
        const uint32_t   index = key % size;
        live.pos_set(index, kept.pos);
        live.ext_set(index, kept.ext);
        for (llama_seq_id seq = 0; seq < LLAMA_MAX_SEQ; ++seq) {
            if (kept.seqs.test(seq)) {
                live.seq_add(index, seq);
            }
        }
    }
    if (!streams.empty()) {
        *parts.copies = std::move(copies);
    }
    for (auto & [stream, kept] : streams) {
        (*parts.cells)[stream] = std::move(kept);
    }
    if (!heads.empty()) {
        *parts.heads = std::move(heads);
    }
}

bool cache_snapshot::drop_overwritten(const llama_hparams & hparams) {
    auto & cache = const_cast<llama_kv_cache &>(*parts.cache);
    bool   whole = true;
    for (const auto & [key, kept] : cells) {
        for (llama_seq_id seq = 0; kept.overwritten && seq < LLAMA_MAX_SEQ; ++seq) {
            if (kept.seqs.test(seq)) {
                whole &= llama_hparams::is_masked_swa(hparams.n_swa, hparams.swa_type, kept.pos, cache.seq_pos_max(seq) + 1);
                cache.seq_rm(seq, -1, kept.pos + 1);
            }
        }
    }
    return whole;
}

std::vector<uint32_t> cache_snapshot::blocks() const {
    std::vector<uint32_t> blocks;
    for (const auto & entry : touched) {
        blocks.push_back(entry.first);
    }
    return blocks;
}

recurrent_snapshot::recurrent_snapshot(llama_memory_recurrent & memory) :
    memory(memory), fields(members(memory.cells, memory.head, memory.used, memory.n, memory.rs_z, memory.rs_idx)) {
    fields->save();
}

template <typename Visit> void recurrent_snapshot::for_each_row(uint32_t cell, Visit visit) const {
    for (const auto * tensors : { &memory.r_l, &memory.s_l, &memory.p_l }) {
        for (ggml_tensor * tensor : *tensors) {
            for (uint32_t group = 0; tensor && group <= memory.n_rs_seq; ++group) {
                visit(tensor, (size_t(group) * memory.size + cell) * tensor->nb[1], tensor->nb[1]);
            }
        }
    }
}

size_t recurrent_snapshot::cell_bytes() const {
    size_t bytes = 0;
    for_each_row(0, [&](ggml_tensor *, size_t, size_t size) { bytes += size; });
    return bytes;
}

// A graph writes the cells from `head` on: those of its sequences, and those between them, which it moves aside.
size_t recurrent_snapshot::bytes_to_keep() const {
    size_t missing = 0;
    for (uint32_t cell = memory.head; cell < memory.head + memory.n; ++cell) {
        missing += rows.count(cell) == 0;
    }
    return missing * cell_bytes();
}

void recurrent_snapshot::keep_rows() {
    uint8_t * next = copies.emplace_back(bytes_to_keep()).data();
    for (uint32_t cell = memory.head; cell < memory.head + memory.n; ++cell) {
        if (!rows.emplace(cell, next).second) {
            continue;
        }
        for_each_row(cell, [&](ggml_tensor * tensor, size_t offset, size_t size) {
            ggml_backend_tensor_get(tensor, next, offset, size);
            next += size;
        });
    }
}

void recurrent_snapshot::restore() {
    fields->restore();
    for (const auto & [cell, copy] : rows) {
        const uint8_t * next = copy;
        for_each_row(cell, [&](ggml_tensor * tensor, size_t offset, size_t size) {
            ggml_backend_tensor_set(tensor, next, offset, size);
            next += size;
        });
    }
}

}  // namespace llama_paging
