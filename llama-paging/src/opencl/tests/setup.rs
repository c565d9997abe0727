use std::fs;

use super::harness::{op, run};
use super::{facts, native, open};
use crate::opencl::driver::Facts;
use crate::opencl::gpu::Gpu;
use crate::opencl::{OpenClError, Options, lock};

#[test]
fn a_kernel_that_does_not_build_is_an_error_with_the_log() {
    let error = native().gpu().programs.program("broken", "kernel void broken() { undeclared_name; }").err();
    assert!(matches!(&error, Some(OpenClError::Build { log, .. }) if log.contains("undeclared_name")), "{error:?}");
}

#[test]
fn a_device_that_falls_short_is_refused_with_the_reason() {
    let lacking = [
        (Facts { version: (1, 1), ..facts() }, "OpenCL 1.1"),
        (Facts { group_items: 32, ..facts() }, "32 items"),
        (Facts { local_bytes: 1024, ..facts() }, "local memory"),
        (Facts { memory_bytes: 1024, ..facts() }, "are taken"),
    ];
    for (facts, reason) in lacking {
        let error = Gpu::open(&facts, &Options::new()).err().expect(reason).to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn programs_are_cached_and_a_damaged_file_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    // Opening a device runs a kernel, and fails if that gives the wrong answer.
    let open = || {
        Gpu::open(&facts(), &Options::new().with_cache_dir(folder.path())).map(drop).unwrap();
        let files: Vec<_> = fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().path()).collect();
        assert_eq!(files.len(), 1);
        (files[0].clone(), files[0].metadata().unwrap().modified().unwrap())
    };
    let (path, _) = open();
    fs::File::options().write(true).open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(open().1, std::time::UNIX_EPOCH, "the program was built again");

    let mut damaged = fs::read(&path).unwrap();
    damaged[40] ^= 1;
    fs::write(&path, &damaged).unwrap();
    open();
    assert_ne!(fs::read(&path).unwrap(), damaged);
}

#[test]
fn an_upload_that_fails_fails_the_graph_and_not_the_next_one() {
    let device = open(&Facts { memory_bytes: 1 << 20, ..facts() }, &Options::new());
    let double = |len| {
        run(Some(device), false, &|b| {
            let x = b.floats([len, 1, 1, 1]);
            op!(b, ggml_add(x, x))
        })
    };
    assert_eq!(double(1 << 18), None);
    let error = lock(&device.gpu().last_error).take();
    assert!(matches!(error, Some(OpenClError::OutOfMemory { .. })), "{error:?}");
    assert!(double(100).is_some());
}
