// How kernels reach tensors. Every program starts with this file, after the host's defines: NVIDIA and VECTOR_UNITS
// say which fast paths apply, and a launch in opencl/ops/ adds its own constants, such as HEAD, TEAM and TYPE.

// A fused kernel must round exactly as the separate kernels do, so every fma is written out.
#pragma OPENCL FP_CONTRACT OFF

#define GLOBAL(type, address) ((global type *)(uintptr_t)(address))
#define KERNEL(items) kernel __attribute__((reqd_work_group_size(items, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))

#define BLOCK_TOKENS 256u

// Mirrors `Operand` on the host. A dimension of size 1 has stride 0, so it broadcasts.
typedef struct {
    ulong address; // with a table: the offset in the cache tensor. Otherwise 0 means no tensor.
    ulong table;   // the address of each KV block, or 0 for a contiguous tensor
    ulong block;   // bytes in a KV block
    ulong nb[4];
    uint ne[4];
    uint is_half;
    uint unused;
} Tensor;

// The address of a row, or 0 if its KV block has no memory. No row crosses a block.
// Only attention meets compact blocks, and `cache.cl` finds those.
INLINE ulong row_at(Tensor t, uint i1, uint i2, uint i3) {
    ulong offset = t.address + i1 * t.nb[1] + i2 * t.nb[2] + i3 * t.nb[3];
    if (t.table == 0) return offset;
    ulong index = offset / t.block;
    ulong start = GLOBAL(const ulong, t.table)[index];
    return start == 0 ? 0 : start + (offset - index * t.block);
}

// The indices, in y, z and w, of the n-th row.
INLINE uint4 nth_row(Tensor t, uint n) {
    uint plane = n / t.ne[1];
    return (uint4)(0, n - plane * t.ne[1], plane % t.ne[2], plane / t.ne[2]);
}

// The row that SET_ROWS sends row `at` to. The low word serves for 32-bit and 64-bit indices alike.
INLINE uint index_of(Tensor indices, uint4 at) {
    return *GLOBAL(const uint, row_at(indices, at.z % indices.ne[1], at.w % indices.ne[2], 0) + at.y * indices.nb[0]);
}

INLINE float load(Tensor t, ulong row, uint i) {
    ulong address = row + i * t.nb[0];
    return t.is_half ? vload_half(0, GLOBAL(const half, address)) : *GLOBAL(const float, address);
}

INLINE void store(Tensor t, ulong row, uint i, float value) {
    ulong address = row + i * t.nb[0];
    if (t.is_half) vstore_half_rte(value, 0, GLOBAL(half, address));
    else *GLOBAL(float, address) = value;
}

// Eight floats from a 16-byte boundary.
INLINE float8 aligned8(ulong address) {
    return (float8)(GLOBAL(const float4, address)[0], GLOBAL(const float4, address)[1]);
}
