// Calls on a back end's own buffers, past the hooks. Vulkan's throw.
#include "ggml-backend-impl.h"
#include "llama-paging-ggml.h"

#include <memory>
#include <stdexcept>

using llama_paging::catch_message;

// A tensor of the first `len` bytes of a buffer, since ggml moves only tensors.
static ggml_tensor bytes_of(ggml_backend_buffer_t buffer, size_t len) {
    ggml_tensor tensor = {};
    tensor.type        = GGML_TYPE_I8;
    tensor.buffer      = buffer;
    tensor.data        = buffer->iface.get_base(buffer);
    for (int i = 0; i < GGML_MAX_DIMS; ++i) {
        tensor.ne[i] = i == 0 ? int64_t(len) : 1;
        tensor.nb[i] = i == 0 ? 1 : len;
    }
    return tensor;
}

const char * llama_paging_buffer_alloc(ggml_backend_buffer_type_t buft, size_t len, ggml_backend_buffer_t * buffer) {
    return catch_message([&] { *buffer = buft->iface.alloc_buffer(buft, len); });
}

const char * llama_paging_buffer_import(ggml_backend_dev_t device, void * memory, size_t len, ggml_backend_buffer_t * buffer) {
    const auto import = device->iface.buffer_from_host_ptr;
    return catch_message([&] { *buffer = import ? import(device, memory, len, len) : nullptr; });
}

const char * llama_paging_buffer_free(ggml_backend_buffer_t buffer) {
    return catch_message([&] {
        const std::unique_ptr<ggml_backend_buffer> owner(buffer);
        if (buffer->iface.free_buffer) {
            buffer->iface.free_buffer(buffer);
        }
    });
}

const char * llama_paging_buffer_write(ggml_backend_buffer_t buffer, llama_paging_strips to, const uint8_t * data) {
    return catch_message([&] {
        ggml_tensor all = bytes_of(buffer, buffer->size);
        if (to.count > 1 && buffer->iface.set_tensor_2d) {
            return buffer->iface.set_tensor_2d(buffer, &all, data, to.offset, to.len, to.count, to.stride, to.len);
        }
        for (size_t i = 0; i < to.count; ++i) {
            buffer->iface.set_tensor(buffer, &all, data + i * to.len, to.offset + i * to.stride, to.len);
        }
    });
}

const char * llama_paging_buffer_read(ggml_backend_buffer_t buffer, llama_paging_strips from, uint8_t * data) {
    return catch_message([&] {
        const ggml_tensor all = bytes_of(buffer, buffer->size);
        if (from.count > 1 && buffer->iface.get_tensor_2d) {
            return buffer->iface.get_tensor_2d(buffer, &all, data, from.offset, from.len, from.count, from.stride, from.len);
        }
        for (size_t i = 0; i < from.count; ++i) {
            buffer->iface.get_tensor(buffer, &all, data + i * from.len, from.offset + i * from.stride, from.len);
        }
    });
}

const char * llama_paging_buffer_zero(ggml_backend_buffer_t buffer, size_t offset, size_t len) {
    return catch_message([&] {
        ggml_tensor all = bytes_of(buffer, buffer->size);
        buffer->iface.memset_tensor(buffer, &all, 0, offset, len);
    });
}

const char * llama_paging_buffer_copy(ggml_backend_buffer_t from, ggml_backend_buffer_t to, size_t len) {
    return catch_message([&] {
        const ggml_tensor source = bytes_of(from, len);
        ggml_tensor       target = bytes_of(to, len);
        if (!ggml_backend_buffer_copy_tensor(&source, &target)) {
            throw std::runtime_error("the back end cannot copy between its buffers");
        }
    });
}
