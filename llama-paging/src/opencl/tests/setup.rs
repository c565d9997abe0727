use std::fs;

use llama_cpp_sys_2::GGML_TYPE_F16;

use super::harness::{Builder, agrees, op, run};
use super::{facts, native, open};
use crate::layout::Place;
use crate::opencl::driver::Facts;
use crate::opencl::ggml::Registration;
use crate::opencl::gpu::Gpu;
use crate::opencl::tuning::Tuning;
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
fn a_discrete_card_gets_plain_buffers_though_it_has_fine_grained_svm() {
    let card = Facts { is_cpu: false, fine_grained_svm: true, unified_memory: false, ..facts() };
    let gpu = Gpu::open(&card, &Options::new().with_portable_kernels(true)).unwrap();
    assert!(!gpu.shares_memory && gpu.capabilities().place == Place::Card);
    assert!(Facts { unified_memory: true, ..card }.can_share_memory());
}

/// A device whose limit is 256 items, and whose driver allows each kernel fewer.
fn with_kernel_limit(group_items: usize) -> Registration {
    let mut gpu =
        Gpu::open(&Facts { group_items: 64, ..facts() }, &Options::new().with_portable_kernels(true)).unwrap();
    gpu.tuning = Tuning::new(&Facts { group_items: 256, local_bytes: 32 << 10, ..facts() }, true);
    gpu.programs.group_items = group_items;
    Registration::new(gpu, "test")
}

#[test]
fn a_kernel_that_cannot_have_its_work_group_gives_way_to_a_narrower_one() {
    let graph = |b: &mut Builder| {
        let (weights, x) = (b.random(GGML_TYPE_F16, [128, 21, 1, 1]), b.floats([128, 30, 1, 1]));
        let product = op!(b, ggml_mul_mat(weights, x));
        op!(b, ggml_silu(product))
    };
    agrees(with_kernel_limit(64), "narrow groups", 2e-3, graph);

    let device = with_kernel_limit(32);
    assert_eq!(run(Some(device), false, &graph), None);
    let error = lock(&device.gpu().last_error).take().unwrap().to_string();
    assert!(error.contains("mul_mat_vec in work-groups of 64: its driver allows 32"), "{error}");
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
