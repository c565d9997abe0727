//! What is found, and what happens where there is nothing to find.

use llama_paging::opencl::{self, OpenClError, Options};
use llama_paging_tests::{assert_passes, exclusive, scratch, test_in_child};

#[test]
fn the_list_has_the_device_that_is_used() {
    let _exclusive = exclusive();
    let (name, listed) = (crate::device().name().to_owned(), opencl::devices().unwrap());
    let entry = listed.iter().find(|entry| entry.name == name).expect("the device is listed");
    assert!(entry.refusal.is_none() && entry.to_string().ends_with("usable"), "{entry}");

    let error = opencl::enable_with(&Options::new().with_device(listed.len())).unwrap_err();
    assert!(error.to_string().contains(&format!("there is no device {}", listed.len())), "{error}");
}

#[test]
fn no_driver_is_an_error() {
    const IN_CHILD: &str = "LLAMA_PAGING_TEST_NO_DRIVER";
    if std::env::var_os(IN_CHILD).is_some() {
        assert!(matches!(opencl::enable(), Err(OpenClError::NoDevice(_))));
        assert_eq!(opencl::devices(), Ok(Vec::new()));
        return;
    }
    // The loader reads its list of drivers once in a process.
    let mut child = test_in_child("absence::no_driver_is_an_error");
    assert_passes(child.env(IN_CHILD, "1").env("OCL_ICD_VENDORS", scratch().path()).env_remove("OCL_ICD_FILENAMES"));
}
