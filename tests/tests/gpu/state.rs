//! State that is saved from an evicted cache has stock's bytes, and loads into one.

use std::cell::RefCell;

use llama_paging_tests::*;

use crate::checks::assert_survives;
use crate::device::Device;
use crate::small;

on_each_device!(state_files);

fn state_files(device: Device) {
    for (family, flash) in [(Family::Qwen3, true), (Family::Qwen3, false), (Family::Lfm2, true)] {
        let (what, files) = (format!("{family:?}, flash attention {flash}"), RefCell::new(Vec::new()));
        assert_survives(device, &what, |evict| {
            let (model, folder) = (device.load(small(family)), scratch());
            let [whole, one] = ["whole", "one"].map(|name| folder.path().join(name));
            let [mut first, mut second] =
                [(); 2].map(|()| context(&model, flash_params(1024, flash).with_n_seq_max(2)));
            let mut all = decode(&mut first, &tokens(1, 270));
            evict();
            first.state_save_file(&whole, &[]).unwrap();
            all.extend(decode(&mut first, &tokens(2, 8)));
            evict();
            first.state_seq_save_file(&one, 0, &[]).unwrap();
            files.borrow_mut().push([&whole, &one].map(|path| std::fs::read(path).unwrap()));

            // The first load goes over cells that are in use, and the second into a stream that never was.
            all.extend(decode(&mut second, &tokens(3, 8)));
            evict();
            second.state_load_file(&whole, 1).unwrap();
            second.state_seq_load_file(&one, 1, 1).unwrap();
            evict();
            all.extend(decode_seq(&mut second, 0, &tokens(4, 8)));
            evict();
            all.extend(decode_seq(&mut second, 1, &tokens(5, 1)));
            all
        });
        let files = files.into_inner();
        assert!(files[0] == files[1], "{what}: the files differ from stock's");
    }
}
