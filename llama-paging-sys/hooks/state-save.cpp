// Saves state, whose tensors llama.cpp reads in destructors that cannot report an error.
#include "llama-paging-state.h"
#include "llama-paging-transaction.h"

#include <filesystem>
#include <fstream>
#include <random>

namespace fs = std::filesystem;

namespace llama_paging {

namespace {

// The file that a save writes. Unless it is kept, what was at the path before is left as it was where that is possible.
class replacement {
public:
    explicit replacement(const char * path) : target(fs::u8path(path)), written(path) {
        std::error_code       error;
        const fs::file_status status = fs::status(target, error);
        is_ours                      = !fs::exists(status) && !fs::is_symlink(target, error);
        // Renaming would part a file from its other names, and would replace one that may not be written.
        if (!fs::is_regular_file(status) || fs::hard_link_count(target, error) != 1 || !std::ofstream(target, std::ios::app)) {
            return;
        }
        target                 = fs::canonical(target);
        const fs::path sibling = target.parent_path() / (".saving-" + std::to_string(std::random_device()()));
        if (std::ofstream(sibling)) {
            fs::permissions(sibling, status.permissions(), error);
            written = sibling.u8string();
            is_ours = is_sibling = true;
        }
    }

    replacement(const replacement &) = delete;

    ~replacement() {
        if (is_ours) {
            std::error_code ignored;
            fs::remove(fs::u8path(written), ignored);
        }
    }

    const char * path() const { return written.c_str(); }

    void keep() {
        if (is_sibling) {
            fs::rename(fs::u8path(written), target);
        }
        is_ours = false;
    }

private:
    fs::path    target;
    std::string written;
    bool        is_ours;  // this save creates the file that it writes
    bool        is_sibling = false;
};

}  // namespace

size_t save_state(llama_context * ctx, llama_seq_id seq, const std::function<size_t()> & transfer) {
    context_record * record = find_record(ctx);
    if (!record) {
        return transfer();
    }
    const failure_watch watch;
    const call_scope    scope(*record, false);
    if (scope && record->half_updated) {
        hooks()->fail(LLAMA_PAGING_FAILURE_CACHE_UNUSABLE);
    } else if (scope) {
        // Restoring ahead is faster than block by block.
        hooks()->restore_sequence(ctx, seq);
    }
    const size_t size = watch.failed() ? 0 : transfer();
    return watch.failed() ? 0 : size;
}

size_t save_state(llama_context * ctx, llama_seq_id seq, const char * path, const std::function<size_t(const char *)> & transfer) {
    if (!find_record(ctx)) {
        return transfer(path);
    }
    std::optional<replacement> file;
    const size_t               size = save_state(ctx, seq, [&] { return transfer(file.emplace(path).path()); });
    if (size) {
        file->keep();
    }
    return size;
}

}  // namespace llama_paging
