//! What Mesa's software device has allocated. It keeps its memory in a file, and reuses what is freed.

use std::fs;

use llama_cpp_sys_2 as ggml;

const PROBE_BYTES: usize = 1 << 20;

fn file_bytes() -> u64 {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let of_mesa =
        descriptors.filter(|path| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("allocation fd")));
    of_mesa.map(|path| fs::metadata(path).unwrap().len()).sum()
}

/// The size of that file, less all that the driver can give out before the file has to grow.
pub fn used_bytes(device: usize) -> u64 {
    let (size, mut probes) = (file_bytes(), Vec::new());
    assert!(size > 0, "this lavapipe keeps its memory elsewhere; use the one from scripts/lavapipe.sh");
    // SAFETY: the index is a device's, and each buffer is freed once.
    unsafe {
        let buffer_type = ggml::ggml_backend_dev_buffer_type(ggml::ggml_backend_dev_get(device));
        while file_bytes() == size {
            let probe = ggml::ggml_backend_buft_alloc_buffer(buffer_type, PROBE_BYTES);
            assert!(!probe.is_null(), "the device is full");
            probes.push(probe);
        }
        probes.iter().for_each(|&probe| ggml::ggml_backend_buffer_free(probe));
    }
    size - ((probes.len() - 1) * PROBE_BYTES) as u64
}
