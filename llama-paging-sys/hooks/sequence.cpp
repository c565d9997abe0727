// Walks a sequence's state for the pager, without moving its tensor data.
#include "llama-paging-context.h"

#include "llama-context.h"
#include "llama-io.h"

#include <stdexcept>

namespace {

class state_io : public llama_io_write_i, public llama_io_read_i {
public:
    explicit state_io(const llama_paging_state_io & io) : io(io) {}

    void write(const void * src, size_t size) override { read(const_cast<void *>(src), size); }

    void write_tensor(ggml_tensor * tensor, size_t offset, size_t size) override { read_tensor(tensor, offset, size); }

    void read(void * dst, size_t size) override { advance(io.bytes(io.user, dst, size), size); }

    void read_tensor(ggml_tensor * tensor, size_t offset, size_t size) override {
        advance(io.tensor(io.user, tensor, offset, size), size);
    }

    size_t n_bytes() override { return total; }

private:
    void advance(bool ok, size_t size) {
        if (!ok) {
            throw std::runtime_error("stopped by the pager");
        }
        total += size;
    }

    const llama_paging_state_io & io;
    size_t                        total = 0;
};

template <typename Work> bool succeeds(Work work) {
    try {
        return work();
    } catch (...) {
        return false;
    }
}

}  // namespace

bool llama_paging_export(llama_context * ctx, int32_t seq, const llama_paging_state_io * io) {
    return succeeds([&] {
        if (llama_memory_t memory = ctx->get_memory()) {
            state_io writer(*io);
            memory->state_write(writer, seq, 0);
        }
        return true;
    });
}

bool llama_paging_import(llama_context * ctx, int32_t seq, const llama_paging_state_io * io) {
    llama_memory_t memory = ctx->get_memory();
    const bool     loaded = memory && succeeds([&] {
        ctx->synchronize();
        return 0 != llama_paging::load_state(ctx, seq, [&] {
            state_io reader(*io);
            memory->state_read(reader, seq, 0);
            return size_t(1);
        });
    });
    if (!loaded) {
        llama_memory_seq_rm(memory, seq, -1, -1);
    }
    return loaded;
}

bool llama_paging_apply_updates(llama_context * ctx) {
    return succeeds([&] {
        const bool updated = llama_paging::compute_call(ctx).update();
        ctx->synchronize();
        return updated;
    });
}
