//! Runs one seed's script on stock llama.cpp, and prints a line for each call.

use llama_cpp_2::llama_backend::LlamaBackend;
use llama_paging_stock::script::{self, Side};
use llama_paging_stock::{FAMILIES, Setup};

const USAGE: &str = "usage: stock-reference FOLDER FAMILY SEED SNAPSHOTS [REFUSED_ATTEMPT...]";

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, family, seed, snapshots, refused @ ..] = &arguments[..] else { panic!("{USAGE}") };
    let family = FAMILIES.into_iter().find(|known| known.architecture() == *family).expect(USAGE);
    let setup = Setup::new(family, seed.parse().expect(USAGE)).with_snapshots(snapshots.parse().expect(USAGE));
    let refused: Vec<_> = refused.iter().map(|attempt| attempt.parse().expect(USAGE)).collect();

    let mut backend = LlamaBackend::init().expect("the back end starts");
    if std::env::var_os("LLAMA_PAGING_TEST_LOG").is_none() {
        backend.void_logs();
    }
    script::run(&backend, setup, folder.as_ref(), Side::Stock(&refused), |line| println!("{line}"));
}
