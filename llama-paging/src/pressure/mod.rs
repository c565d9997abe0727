//! Eviction driven by signals from the operating system.
