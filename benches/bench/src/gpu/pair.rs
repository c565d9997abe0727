//! Stock and the pager, each in a worker that is started when a part first needs it.

use anyhow::{Context, Result};

use super::plan::Job;
use crate::args::{Attention, DeviceArgs};
use crate::worker::{Decoded, Held, Paging, Request, Setup, Worker};
use crate::workload::Workload;

/// Tokens in the question.
pub(super) const QUESTION: u32 = 8;

/// The question is taken back, so that it has the same logits each time.
pub(super) const ASK: Request = Request::Decode { tokens: QUESTION, batch: QUESTION, keep: false };

/// llama.cpp's default for the most tokens in one call.
pub(super) const BATCH: u32 = 2048;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Stock,
    Ours,
}

/// The pager's process starts first, so that it sees the device's memory before stock takes any.
pub(super) const SIDES: [Side; 2] = [Side::Ours, Side::Stock];

struct Running {
    worker: Worker,
    has_conversation: bool,
}

pub(super) struct Pair<'a> {
    pub workload: &'a Workload,
    pub job: &'a Job,
    /// What the driver counted when the pager's process had started its back end and loaded nothing.
    pub idle_driver_bytes: u64,
    device: &'a DeviceArgs,
    sides: [Option<Running>; 2],
    answer: Option<u64>,
}

impl<'a> Pair<'a> {
    pub fn new(workload: &'a Workload, job: &'a Job, device: &'a DeviceArgs) -> Self {
        Self { workload, job, idle_driver_bytes: 0, device, sides: [None, None], answer: None }
    }

    /// A side's worker. Its context is empty until [`Self::prefill`] or [`Self::conversation`] has been called.
    pub fn worker(&mut self, side: Side) -> Result<&mut Worker> {
        Ok(&mut self.running(side)?.worker)
    }

    /// Gives an empty context the conversation, and returns what that took. The question is then asked once.
    pub fn prefill(&mut self, side: Side) -> Result<Decoded> {
        let tokens = self.workload.context;
        let running = self.running(side)?;
        let prefilled = running.worker.call(&Request::Decode { tokens, batch: BATCH, keep: true })?;
        let answer: Decoded = running.worker.call(&ASK)?;
        running.worker.call::<Held>(&Request::Settle)?;
        running.has_conversation = true;
        if side == Side::Stock {
            self.answer = Some(answer.logits);
        }
        Ok(prefilled)
    }

    /// A side's worker, which holds the conversation.
    pub fn conversation(&mut self, side: Side) -> Result<&mut Worker> {
        if !self.running(side)?.has_conversation {
            self.prefill(side)?;
        }
        self.worker(side)
    }

    /// Leaves both sides with their first `tokens`.
    pub fn truncate(&mut self, tokens: u32) -> Result<()> {
        SIDES.into_iter().try_for_each(|side| self.worker(side)?.call(&Request::Truncate(tokens)))
    }

    /// The hash of stock's logits for the question.
    pub fn stock_answer(&mut self) -> Result<u64> {
        if self.answer.is_none() {
            self.conversation(Side::Stock)?;
        }
        self.answer.context("stock gave no answer")
    }

    /// Ends stock's worker, which holds memory on the device and keeps the model's file in the page cache.
    pub fn close_stock(&mut self) {
        self.sides[Side::Stock as usize] = None;
    }

    pub fn close(&mut self) {
        self.sides = [None, None];
    }

    fn running(&mut self, side: Side) -> Result<&mut Running> {
        let running = match self.sides[side as usize].take() {
            Some(running) => running,
            None => Running { worker: self.start(side)?, has_conversation: false },
        };
        Ok(self.sides[side as usize].insert(running))
    }

    fn start(&mut self, side: Side) -> Result<Worker> {
        let setup =
            self.workload.setup(self.device.clone(), Attention::Flash, (side == Side::Ours).then(Paging::default));
        let mut worker = Worker::spawn(None)?;
        // A cache that wraps round is the harder case for a sliding window.
        let opened = worker.open(&Setup { swa_full: self.job.other_family.is_none(), ..setup })?;
        if side == Side::Ours {
            self.idle_driver_bytes = opened.driver_bytes.unwrap_or_default();
        }
        Ok(worker)
    }
}
