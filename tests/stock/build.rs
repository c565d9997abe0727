//! llama-cpp-2 alone does not link under MinGW.

#[path = "../../llama-paging-sys/build/mingw.rs"]
mod mingw;

fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    println!("cargo::rerun-if-changed=build.rs");
    mingw::link_the_rest()
}
