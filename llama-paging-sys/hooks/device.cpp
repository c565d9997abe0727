// Knows which back ends of a device have work running, so that any thread can wait for it.
#include "llama-paging-device.h"

#include "ggml-backend-impl.h"
#include "llama-paging-ggml.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <vector>

#ifndef _WIN32
#    include <pthread.h>
#endif

namespace llama_paging {

// It is never freed, like the device.
struct device_activity {
    ggml_backend_dev_t device = nullptr;
    device_activity *  next   = nullptr;

    // A pause holds this while it waits, so that calls which overlap each other cannot keep it out for ever.
    std::mutex turnstile;
    // Calls into back ends share it, and a pause has it alone: a back end takes one thread at a time.
    std::shared_mutex calls;

    std::mutex                  busy_lock;
    std::vector<ggml_backend_t> busy;

    bool is_busy(ggml_backend_t backend) {
        const std::lock_guard<std::mutex> guard(busy_lock);
        return backend ? std::count(busy.begin(), busy.end(), backend) > 0 : !busy.empty();
    }

    void set_busy(ggml_backend_t backend, bool is_busy) {
        const std::lock_guard<std::mutex> guard(busy_lock);
        busy.erase(std::remove(busy.begin(), busy.end(), backend), busy.end());
        if (is_busy) {
            busy.push_back(backend);
        }
    }
};

namespace {

std::atomic<device_activity *> watched{ nullptr };

device_activity * find(ggml_backend_dev_t device) {
    device_activity * activity = watched.load(std::memory_order_acquire);
    while (activity && activity->device != device) {
        activity = activity->next;
    }
    return activity;
}

}  // namespace

backend_call::backend_call(ggml_backend_dev_t device) : activity(find(device)) {
    if (activity) {
        const std::lock_guard<std::mutex> turn(activity->turnstile);
        activity->calls.lock_shared();
    }
}

backend_call::backend_call(ggml_backend_t backend, effect what) : backend_call(backend->device) {
    if (what == finishes_work) {
        finished = backend;
    } else if (activity && backend->iface.synchronize) {
        activity->set_busy(backend, true);
    }
}

backend_call::~backend_call() {
    if (activity) {
        if (finished) {
            activity->set_busy(finished, false);
        }
        activity->calls.unlock_shared();
    }
}

bool is_watched(ggml_backend_t backend) {
    return find(backend->device) != nullptr;
}

void backend_freed(ggml_backend_t backend) {
    if (device_activity * activity = find(backend->device); activity && activity->is_busy(backend)) {
        ggml_backend_synchronize(backend);
    }
}

bool copy_async(ggml_backend_t from, ggml_backend_t to, const ggml_tensor * src, ggml_tensor * dst) {
    if (!to->iface.cpy_tensor_async || is_paged(src) || is_paged(dst)) {
        return false;
    }
    bool copied;
    {
        const backend_call call(to);
        copied = to->iface.cpy_tensor_async(from, to, src, dst);
    }
    if (copied) {
        // CUDA puts the copy on the source's stream.
        const backend_call call(from);
    }
    return copied;
}

// Vulkan's own copy passes through the source's staging buffer without its lock, while the pager's threads use it too.
bool copy_between_devices(const ggml_tensor * src, ggml_tensor * dst) {
    const auto device_of = [](const ggml_tensor * tensor) {
        return ggml_backend_buffer_is_host(tensor->buffer) ? nullptr : tensor->buffer->buft->device;
    };
    const ggml_backend_dev_t from = device_of(src), to = device_of(dst);
    if (!to || from == to || !find(from)) {
        return false;
    }
    std::vector<uint8_t> bytes(ggml_nbytes(src));
    ggml_backend_tensor_get(src, bytes.data(), 0, bytes.size());
    ggml_backend_tensor_set(dst, bytes.data(), 0, bytes.size());
    return true;
}

}  // namespace llama_paging

using llama_paging::device_activity;

const char * llama_paging_device_watch(ggml_backend_dev_t device) {
    return llama_paging::catch_message([&] {
#ifndef _WIN32
        // A forked child could find the locks taken.
        [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { llama_paging::watched = nullptr; });
#endif
        for (device_activity * first = llama_paging::watched; !llama_paging::find(device); first = llama_paging::watched) {
            auto fresh    = std::make_unique<device_activity>();
            fresh->device = device;
            fresh->next   = first;
            if (llama_paging::watched.compare_exchange_strong(first, fresh.get())) {
                fresh.release();
            }
        }
    });
}

bool llama_paging_device_is_busy(ggml_backend_dev_t device) {
    device_activity * activity = llama_paging::find(device);
    return activity && activity->is_busy(nullptr);
}

const char * llama_paging_device_pause(ggml_backend_dev_t device) {
    device_activity * activity = llama_paging::find(device);
    if (!activity) {
        return nullptr;
    }
    activity->turnstile.lock();
    activity->calls.lock();
    return llama_paging::catch_message([&] {
        while (!activity->busy.empty()) {
            ggml_backend_t backend = activity->busy.back();
            backend->iface.synchronize(backend);
            activity->set_busy(backend, false);
        }
    });
}

void llama_paging_device_resume(ggml_backend_dev_t device) {
    if (device_activity * activity = llama_paging::find(device)) {
        activity->calls.unlock();
        activity->turnstile.unlock();
    }
}
