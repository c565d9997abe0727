// Measures stock llama.cpp's CUDA back end as ../src/main.rs measures the OpenCL device, and its cold reload.
// Usage: cuda-peer MODEL STATE_FILE CONTEXT...

#include <cuda_runtime.h>
#include <fcntl.h>
#include <llama.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

void require(bool holds, const char * what) {
    if (!holds) {
        std::fprintf(stderr, "cannot %s\n", what);
        std::exit(1);
    }
}

template <typename Work> double seconds(Work work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

template <typename Measure> double median(int repeats, Measure measure) {
    std::vector<double> times(repeats);
    std::generate(times.begin(), times.end(), measure);
    std::sort(times.begin(), times.end());
    return times[repeats / 2];
}

struct Session {
    llama_model * model;
    llama_context * context;

    Session(const char * path, int prompt, llama_load_mode mode) {
        auto model_params = llama_model_default_params();
        model_params.n_gpu_layers = 1000;
        model_params.load_mode = mode;
        model = llama_model_load_from_file(path, model_params);
        require(model, "load the model");
        auto params = llama_context_default_params();
        params.n_ctx = prompt + 256;
        context = llama_init_from_model(model, params);
        require(context, "make a context");
    }

    ~Session() {
        llama_free(context);
        llama_model_free(model);
    }

    // Appends `count` tokens, up to the last one's logits.
    double decode(int count) {
        return seconds([&] {
            int position = llama_memory_seq_pos_max(llama_get_memory(context), 0) + 1;
            while (count > 0) {
                std::vector<llama_token> tokens(std::min<int>(count, llama_n_batch(context)));
                std::generate(tokens.begin(), tokens.end(), [&] { return 5 + position++ * 31 % 500; });
                require(llama_decode(context, llama_batch_get_one(tokens.data(), tokens.size())) == 0, "decode");
                count -= tokens.size();
            }
            require(llama_get_logits_ith(context, -1), "get logits");
        });
    }
};

void drop_from_page_cache(const char * path) {
    const int file = open(path, O_RDONLY);
    require(file >= 0 && fdatasync(file) == 0 && posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED) == 0, "drop a file");
    close(file);
}

// Bytes read and written a second by a large copy within the card.
double copy_rate() {
    const size_t len = size_t(2) << 30;
    char * memory = nullptr;
    require(cudaMalloc(&memory, 2 * len) == cudaSuccess && cudaMemset(memory, 0x5a, len) == cudaSuccess, "allocate");
    const double time = median(11, [&] {
        return seconds([&] {
            cudaMemcpy(memory + len, memory, len, cudaMemcpyDeviceToDevice);
            require(cudaDeviceSynchronize() == cudaSuccess, "copy");
        });
    });
    cudaFree(memory);
    return 2 * len / time;
}

void measure(const char * model, const char * state, int prompt) {
    {
        Session session(model, prompt, LLAMA_LOAD_MODE_AUTO);
        session.decode(std::min(prompt, 1024));
        llama_memory_clear(llama_get_memory(session.context), true);
        const double prefill = prompt / session.decode(prompt);
        require(llama_state_seq_save_file(session.context, state, 0, nullptr, 0) > 0, "save the state");
        const double question = median(5, [&] { return session.decode(8); });
        const double step = median(64, [&] { return session.decode(1); });
        std::printf("cuda       context %6d  prefill %6.0f tokens/s  question %6.2f ms  decode %6.1f tokens/s\n",
                    prompt, prefill, question * 1e3, 1 / step);
    }
    // The process and its CUDA context stay warm. Only the two files are cold.
    for (const auto mode : {LLAMA_LOAD_MODE_MMAP, LLAMA_LOAD_MODE_DIRECT_IO}) {
        const double reload = median(3, [&] {
            drop_from_page_cache(model);
            drop_from_page_cache(state);
            Session * session = nullptr;
            const double time = seconds([&] {
                session = new Session(model, prompt, mode);
                llama_token token;
                size_t count;
                require(llama_state_seq_load_file(session->context, state, 0, &token, 1, &count) > 0, "load the state");
                session->decode(8);
            });
            delete session;
            return time;
        });
        std::printf("cuda       context %6d  cold reload (%s) %.3f s\n", prompt, llama_load_mode_name(mode), reload);
    }
    unlink(state);
}

} // namespace

int main(int argc, char ** argv) {
    require(argc > 3, "run without MODEL STATE_FILE CONTEXT...");
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    llama_log_set([](ggml_log_level level, const char * text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
    }, nullptr);
    llama_backend_init();
    const auto device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU);
    require(device, "find a GPU");
    std::printf("device: %s, which copies at %.0f GB/s\n", ggml_backend_dev_description(device), copy_rate() / 1e9);
    for (int i = 3; i < argc; i++) measure(argv[1], argv[2], std::atoi(argv[i]));
}
