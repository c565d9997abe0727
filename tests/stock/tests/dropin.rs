//! The reference program holds llama.cpp and none of the pager.
//!
//! This file is named after the tests that run the program, so that `cargo test --test dropin` builds it.

#[test]
fn the_reference_program_has_no_paging_symbols() {
    let program = std::fs::read(env!("CARGO_BIN_EXE_stock-reference")).unwrap();
    let has = |name: &str| program.windows(name.len()).any(|window| window == name.as_bytes());
    assert!(has("_ZN13llama_context6decode"), "the program has no symbols to go by");
    // The first is the mangled name of both the C++ namespace and the Rust crate.
    for name in ["12llama_paging", "16llama_paging_sys", "llama_paging_missing_patch"] {
        assert!(!has(name), "the program holds {name}");
    }
}
