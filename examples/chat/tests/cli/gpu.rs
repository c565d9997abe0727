//! The chat on llama.cpp's Vulkan back end, and the flags that name a device.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use llama_paging_models::Family;

use crate::user::{BINARY, Finished, User, run, stat, tiny};

/// The replies are short, since the device may be software.
const FLAGS: &str = "-c 256 -n 3 --temp 0";

fn plugin() -> PathBuf {
    let path = env::var_os("LLAMA_PAGING_TEST_BACKEND");
    let path = path.expect("set LLAMA_PAGING_TEST_BACKEND to a libggml-vulkan.so, or run `make test`");
    fs::canonicalize(path).expect("LLAMA_PAGING_TEST_BACKEND names a file")
}

/// The variables that find the driver, and the cache of compiled shaders that the other tests share.
fn vulkan() -> impl Iterator<Item = (OsString, OsString)> {
    let starts = ["HOME", "XDG_", "GGML_", "VK_", "MESA_", "LD_"];
    env::vars_os().filter(move |(name, _)| starts.iter().any(|start| name.to_string_lossy().starts_with(start)))
}

fn on_plugin(user: &User, flags: &str) -> Command {
    let mut command = user.chat_with(&tiny(Family::Llama), &format!("{FLAGS} {flags} --cache-dir cache --backend"));
    command.arg(plugin()).envs(vulkan());
    command
}

fn chat(flags: &str, input: &str) -> Finished {
    run(&mut on_plugin(&User::new(), flags), input).ok()
}

#[test]
fn the_device_is_freed_and_the_replies_stay() {
    let kept = chat("--device vulkan", "One\nTwo\nThree\n");
    let evicted = chat("", "One\n/stats\n/evict device\n/stats\nTwo\n/evict\n/stats\nThree\n");
    assert_eq!(evicted.stdout, kept.stdout);
    assert!(kept.stderr.contains("(Vulkan), context of 256") && kept.stderr.contains(", device "), "{kept:#?}");

    let [device, in_ram] = ["on the device", "kept in RAM"].map(|row| [0, 1, 2].map(|n| stat(&evicted.stderr, row, n)));
    assert!(device[0] > 4e6 && device[1] < device[0] / 10.0 && device[2] < device[0] / 10.0, "{evicted:#?}");
    assert!(in_ram[1] > 4e6 && in_ram[2] == 0.0, "{evicted:#?}");
}

#[test]
fn a_device_budget_holds_until_it_is_lifted() {
    let free = chat("", "One\n/stats\nTwo\nThree\n");
    let budget = stat(&free.stderr, "on the device", 0) - 2e6;
    let input = format!("One\n/stats\n/budget device off\nTwo\n/stats\n/budget device {budget:.0}\nThree\n/stats\n");
    let bound = chat(&format!("--device-budget {budget:.0}"), &input);
    assert_eq!(bound.stdout, free.stdout);

    let device = [0, 1, 2].map(|n| stat(&bound.stderr, "on the device", n));
    // The rows are rounded, so the budget is read from one too.
    let budget = stat(&bound.stderr, "device budget", 0);
    assert!(device[0] <= budget && device[1] > budget && device[2] <= budget, "{bound:#?}");
}

#[test]
fn ngl_puts_only_some_layers_on_the_device() {
    let [all, some] = ["-ngl 99", "-ngl 2"].map(|flags| chat(flags, "One\n/stats\n"));
    assert!(some.stderr.contains("with 2 of 5 layers") && !all.stderr.contains(" of 5 layers"), "{some:#?}");
    let [all, some] = [all, some].map(|chat| stat(&chat.stderr, "on the device", 0));
    assert!(0.0 < some && some < all - 2e6, "{some} of {all}");
}

#[test]
fn unified_memory_is_evicted_too() {
    let kept = chat("", "One\nTwo\n");
    let evicted = chat("--unified-memory", "One\n/stats\n/evict\n/stats\nTwo\n");
    assert_eq!(evicted.stdout, kept.stdout);
    assert!(stat(&evicted.stderr, "resident", 1) < stat(&evicted.stderr, "resident", 0) / 10.0, "{evicted:#?}");
}

#[test]
fn devices_lists_those_of_a_plug_in() {
    let user = User::new();
    // The bare name of a file in the current folder must not be looked for among the system's libraries.
    let (plugin, mut devices) = (plugin(), user.command(BINARY));
    devices.args(["devices", "--backend"]).arg(plugin.file_name().unwrap()).current_dir(plugin.parent().unwrap());
    let listed = run(devices.envs(vulkan()).env("OCL_ICD_VENDORS", user.path("")), "").ok();
    assert!(listed.stdout.starts_with("Vulkan0: ") && listed.stdout.contains(" free\n"), "{listed:#?}");
}

#[test]
fn a_plug_in_that_cannot_be_used() {
    let user = User::new();
    let fails = |path: PathBuf, cause| {
        run(user.chat_with(&tiny(Family::Llama), "--backend").arg(&path), "Hi\n").fails_with(cause);
        run(user.command(BINARY).args(["devices", "--backend"]).arg(&path), "").fails_with(cause);
    };
    fails(user.path("missing.so"), "missing.so: No such file");
    fails(user.path(""), "it is a folder");
    fails(user.write("notes.so", "These are notes, and no library. ".repeat(10)), "invalid ELF header");
    fails(plugin().with_file_name("libggml-base.so"), "not a ggml back end");
    // Without the library that lies beside it, as when only one file was copied.
    fails(user.write("alone.so", fs::read(plugin()).unwrap()), "libggml-base.so");
}

#[test]
fn a_plug_in_without_the_device() {
    let user = User::new();
    run(&mut on_plugin(&user, "--device cuda"), "Hi\n").fails_with("a Vulkan back end, and --device asks for CUDA");
    run(on_plugin(&user, "").env("GGML_VK_VISIBLE_DEVICES", ""), "Hi\n").fails_with("found no device");
    let no_drivers = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].map(|name| (name, user.path("none.json")));
    run(on_plugin(&user, "").envs(no_drivers), "Hi\n").fails_with("found no driver");
}

#[test]
fn flags_that_need_a_gpu() {
    let user = User::new();
    let fails = |flags, cause| run(&mut user.chat_with(&tiny(Family::Llama), flags), "Hi\n").fails_with(cause);
    fails("--device cpu -ngl 3", "does not go with --device cpu");
    fails("--device opencl --backend a.so", "--backend does not go with");
    fails("--device-budget 1G", "the model is on the CPU");
    fails("--unified-memory", "--unified-memory is for");
    if cfg!(not(any(feature = "cuda", feature = "vulkan", feature = "metal", target_os = "macos"))) {
        fails("-ngl 3", "-ngl needs a GPU");
        fails("--device cuda", "this build has no CUDA back end");
    }
}

#[test]
fn the_cpu_has_a_budget_and_no_device() {
    let input = "/evict device\n/budget device 1G\n/budget 1K\n/budget 1G\nHi\n/stats\n/budget off\n";
    let chat = run(&mut User::new().chat_with(&tiny(Family::Llama), &format!("{FLAGS} -ngl 0")), input);
    let errors: Vec<_> = chat.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
    let causes = ["no device memory", "no device memory", "too small"];
    assert!(errors.len() == 3 && errors.iter().zip(causes).all(|(line, cause)| line.contains(cause)), "{chat:#?}");
    assert_eq!(stat(&chat.stderr, "budget", 0), f64::from(1 << 30));
    assert!(chat.stderr.contains("budget off; ") && !chat.stderr.contains(", device "), "{chat:#?}");
}
