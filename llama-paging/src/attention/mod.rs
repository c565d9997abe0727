//! Block-wise flash attention on the CPU.
