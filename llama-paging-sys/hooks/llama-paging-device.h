// What the patch on ggml calls so that another thread can take memory from a device that computes asynchronously.
#pragma once

#include "llama-paging.h"

namespace llama_paging {

struct device_activity;

// Lasts for one call into a back end. It keeps llama_paging_device_pause out, and notes whether work is left running.
// Two must never be nested. It does nothing on a device that is not watched.
class backend_call {
public:
    enum effect { starts_work, finishes_work };

    explicit backend_call(ggml_backend_t backend, effect what = starts_work);
    // For a call on one of a device's events, which leaves its back ends as busy as they were.
    explicit backend_call(ggml_backend_dev_t device);
    backend_call(const backend_call &) = delete;
    ~backend_call();

private:
    device_activity * activity;
    ggml_backend_t    finished = nullptr;
};

bool is_watched(ggml_backend_t backend);

// Waits for the work of a back end that is about to be freed.
void backend_freed(ggml_backend_t backend);

// Returns false if the copy has to be a blocking one.
bool copy_async(ggml_backend_t from, ggml_backend_t to, const ggml_tensor * src, ggml_tensor * dst);

// Makes a blocking copy from a watched device to another device, or returns false if it is not one.
bool copy_between_devices(const ggml_tensor * src, ggml_tensor * dst);

}  // namespace llama_paging
