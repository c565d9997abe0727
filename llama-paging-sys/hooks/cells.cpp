// Tells the pager which KV blocks are in use, at a cost that follows the cells that changed.
#include "llama-context.h"
#include "llama-memory-recurrent.h"
#include "llama-paging-context.h"

#include <algorithm>
#include <iterator>
#include <new>
#include <set>

namespace llama_paging {

namespace {

uint32_t blocks_per_stream(const cache_record & cache) {
    return cache.cache->get_size() / LLAMA_PAGING_BLOCK_TOKENS;
}

bool is_empty(const cache_record & cache) {
    return std::all_of(cache.cells->begin(), cache.cells->end(), [](const auto & cells) { return cells.get_used() == 0; });
}

// A deferred copy still has to read its source, even if that sequence has been removed since.
// The update that carries it out reports every block.
bool may_report(const context_record & record, const cache_record & cache) {
    return record.cells_tell_all && cache.has_paged && (cache.copies->empty() || is_empty(cache));
}

// The blocks that hold a sequence's first or latest tokens, sorted. Only the streams of `changed` are looked at anew.
std::vector<uint32_t> find_edges(const cache_record & cache, const std::vector<uint32_t> & changed) {
    constexpr size_t FIRST_TOKENS = 64, LATEST_TOKENS = LLAMA_PAGING_BLOCK_TOKENS;

    const uint32_t     per_stream = blocks_per_stream(cache);
    std::set<uint32_t> streams, edges;
    for (const uint32_t block : changed) {
        streams.insert(block / per_stream);
    }
    for (const uint32_t block : cache.edges) {
        if (!streams.count(block / per_stream)) {
            edges.insert(block);
        }
    }
    for (const uint32_t stream : streams) {
        const auto add = [&](auto cell, size_t count) {
            for (; count > 0; --count, ++cell) {
                edges.insert(stream * per_stream + cell->second / LLAMA_PAGING_BLOCK_TOKENS);
            }
        };
        for (llama_seq_id seq = 0; seq < LLAMA_MAX_SEQ; ++seq) {
            const auto & by_position = (*cache.cells)[stream].seq_pos_get(seq);
            add(by_position.begin(), std::min(FIRST_TOKENS, by_position.size()));
            add(by_position.rbegin(), std::min(LATEST_TOKENS, by_position.size()));
        }
    }
    return { edges.begin(), edges.end() };
}

void report(cache_record & cache, std::vector<uint32_t> blocks, bool even_unchanged) {
    const uint32_t per_stream = blocks_per_stream(cache);
    cache.reported.resize(per_stream * cache.cells->size());

    std::vector<uint32_t> edges = hooks()->wants_edges() ? find_edges(cache, blocks) : std::vector<uint32_t>(), moved;
    std::set_symmetric_difference(edges.begin(), edges.end(), cache.edges.begin(), cache.edges.end(), std::back_inserter(moved));
    blocks.insert(blocks.end(), moved.begin(), moved.end());
    const auto has = [](const std::vector<uint32_t> & sorted, uint32_t block) {
        return std::binary_search(sorted.begin(), sorted.end(), block);
    };

    std::vector<llama_paging_block_use> changed;
    for (const uint32_t block : blocks) {
        const llama_kv_cells & cells = (*cache.cells)[block / per_stream];
        const uint32_t         first = block % per_stream * LLAMA_PAGING_BLOCK_TOKENS;
        const uint32_t         end   = std::min(first + LLAMA_PAGING_BLOCK_TOKENS, cells.used_max_p1());

        uint16_t used = 0;
        for (uint32_t cell = first; cell < end; ++cell) {
            used += !cells.is_empty(cell);
        }
        if (used != cache.reported[block] || even_unchanged || has(moved, block)) {
            changed.push_back({ block, used, has(edges, block) });
        }
    }
    if (!changed.empty()) {
        hooks()->cells(cache.cache, changed.data(), changed.size());
    }
    for (const llama_paging_block_use & use : changed) {
        cache.reported[use.block] = use.used;
    }
    cache.edges = std::move(edges);
}

}  // namespace

void report_blocks(const context_record & record, cache_record & cache, const std::vector<uint32_t> & blocks) {
    if (may_report(record, cache)) {
        report(cache, blocks, false);
    }
}

void report_streams(context_record & record, llama_seq_id seq, bool even_unchanged) {
    for (cache_record & cache : record.caches) {
        if (!may_report(record, cache)) {
            continue;
        }
        // Changes to other streams have gone unreported while a copy was pending.
        const size_t streams = cache.cells->size();
        const bool   all     = seq < 0 || size_t(seq) >= streams || !cache.copies->empty();
        const size_t first   = all ? 0 : cache.cache->get_stream(seq) * blocks_per_stream(cache);

        std::vector<uint32_t> blocks((all ? streams : 1) * blocks_per_stream(cache));
        for (size_t i = 0; i < blocks.size(); ++i) {
            blocks[i] = uint32_t(first + i);
        }
        report(cache, blocks, even_unchanged);
    }
    if (record.half_updated) {
        const llama_memory_recurrent * recurrent = recurrent_part(record.ctx->get_memory());
        record.half_updated = (recurrent && recurrent->used > 0) || !std::all_of(record.caches.begin(), record.caches.end(), is_empty);
    }
}

cell_change::~cell_change() {
    try {
        if (record) {
            report_streams(*record, seq, false);
        }
    } catch (const std::bad_alloc &) {
        // Dead blocks keep their memory until the next report.
        hooks()->fail(LLAMA_PAGING_FAILURE_NO_MEMORY);
    }
}

}  // namespace llama_paging
