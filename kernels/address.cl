// Plain buffers have no address on the host, so a kernel reports it. `follow` checks that it holds.

KERNEL(1) address(global uchar *buffer, global ulong *answer) {
    *answer = (uintptr_t)buffer;
}

// Copies a word between two buffers that are not arguments, as every other kernel does.
KERNEL(1) follow(ulong from, ulong to) {
    *GLOBAL(ulong, to) = *GLOBAL(const ulong, from);
}
