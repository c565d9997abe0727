//! The `llama-paging` command.
fn main() {}
