//! A saved conversation resumes on the same back end, and on another.

use llama_paging::Pager;
use llama_paging::model::LlamaModel;
use llama_paging_tests::*;

use crate::checks::assert_complete;
use crate::device::{Device, load_on_cpu};
use crate::small;

on_each_device!(from_the_device_to_itself, from_the_cpu_to_the_device, from_the_device_to_the_cpu);

type Load<'a> = &'a dyn Fn(Spec) -> LlamaModel;

/// Two back ends compute different KV, so the reference carries the same KV across in a state file, with no pager.
fn check(device: Device, saver: Load, resumer: Load) {
    for (family, flash) in [(Family::Qwen3, false), (Family::Lfm2, true)] {
        let (spec, folder, history) = (small(family), scratch(), tokens(1, 270));
        let (params, file) = (|| flash_params(1024, flash), folder.path().join("state"));
        let expected = {
            let (from, to) = (saver(spec), resumer(spec));
            let (mut first, mut second) = (context(&from, params()), context(&to, params()));
            decode(&mut first, &history);
            first.state_seq_save_file(&file, 0, &[]).unwrap();
            second.state_seq_load_file(&file, 0, 1).unwrap();
            decode(&mut second, &tokens(2, 8))
        };

        let start = || Pager::new(device.config().with_conversations(folder.path().join("chats"))).unwrap();
        {
            let (pager, model) = (start(), saver(spec));
            let mut context = context(&model, params());
            decode(&mut context, &history);
            // One save reads the device, and the other reads the copy that the host keeps.
            if flash {
                assert_complete(&pager.evict_device_to(0).unwrap());
            }
            pager.conversations().unwrap().save(&mut context, 0, "chat", &history, &[]).unwrap();
        }
        let (pager, model) = (start(), resumer(spec));
        let mut context = context(&model, params());
        assert_eq!(pager.conversations().unwrap().resume(&mut context, 0, "chat").unwrap().tokens, history);
        assert_eq!(pager.stats().kv_bytes, 0, "{family:?}: the KV was restored before it was needed");
        assert_identical(&expected, &decode(&mut context, &tokens(2, 8)), format!("{family:?}"));
    }
}

fn from_the_device_to_itself(device: Device) {
    check(device, &|spec| device.load(spec), &|spec| device.load(spec));
}

fn from_the_cpu_to_the_device(device: Device) {
    check(device, &load_on_cpu, &|spec| device.load(spec));
}

fn from_the_device_to_the_cpu(device: Device) {
    check(device, &|spec| device.load(spec), &load_on_cpu);
}
