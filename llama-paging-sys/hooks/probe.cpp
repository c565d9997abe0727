// Finds out at run time whether the linker took the patched files.
#include "llama-paging-ggml.h"

#include "llama-kv-cache.h"
#include "llama.h"

#include <cstring>

extern "C" bool ggml_cpu_extra_work_size(int n_threads, const ggml_tensor * op, size_t * size);

static thread_local const char * last_probed = "";

void llama_paging::probe(const char * file) {
    last_probed = file;
}

// The patches on the barrier and on repacking change no result, so they are not probed.
const char * llama_paging_missing_patch() {
    const struct {
        const char * file;
        void (*call)();
    } checks[] = {
        { "ggml-backend.cpp",   [] { ggml_backend_buffer_free(nullptr); } },
        { "llama-model.cpp",    [] { llama_model_default_params(); } },
        { "llama-kv-cache.cpp", [] { llama_kv_cache_context unused(LLAMA_MEMORY_STATUS_NO_UPDATE); } },
        { "llama-context.cpp",  [] { llama_free(nullptr); } },
        { "traits.cpp",         [] { ggml_tensor node = {}; size_t size = 0; ggml_cpu_extra_work_size(1, &node, &size); } },
    };
    for (const auto & check : checks) {
        last_probed = "";
        check.call();
        if (std::strcmp(last_probed, check.file) != 0) {
            return check.file;
        }
    }
    return nullptr;
}
