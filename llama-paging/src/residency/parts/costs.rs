//! What things cost on this machine: calibrated at the start, and corrected by each real restore.

use std::time::{Duration, Instant};

use super::estimate::{Correction, PerByte, Recent};
use crate::config::PagerConfig;
use crate::layout::{BLOCK_TOKENS, Format};
use crate::memory::DriverWork;
use crate::os::threads::{available_cores, process_time};
use crate::planner::Costs;
use crate::restore::{self, Survey};

/// A shorter burst of reads measures latency and not speed.
const MIN_BURST: u64 = 8 << 20;

/// An allocation counts as so many bytes in its estimate, which makes a batch of a few dozen.
const ALLOCATION_WEIGHT: u64 = 16 << 20;

const MAX_SETUP_SECONDS: f64 = 0.1;

/// The reads since flash was last idle.
struct Burst {
    start: Instant,
    /// The process's time on cores at the start.
    start_on_cores: f64,
    bytes: u64,
}

impl Burst {
    fn begin() -> Self {
        Self { start: Instant::now(), start_on_cores: process_time(), bytes: 0 }
    }
}

/// What the planner expects of the coming return, in seconds.
struct Forecast {
    compute: f64,
    /// What restoring adds to that.
    delay: f64,
}

impl Forecast {
    /// Whether the delay is lost in the compute.
    fn is_prompt(&self) -> bool {
        self.delay <= self.compute / 10.0
    }
}

pub struct CostModel {
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub stalled: Duration,
    /// Reads in flight at once.
    pub depth: usize,
    pub flash_measured: bool,
    pub cores: usize,
    pub compute_threads: usize,
    /// The format that most of the compressed tier is in.
    format: Format,

    read_time: PerByte,
    /// One core's time to put a byte in place, by the format that it was held in.
    restore_time: [PerByte; 5],
    /// A device's driver's time, which is zero until it has been measured.
    upload_time: PerByte,
    allocation_time: PerByte,
    /// Encoded bytes for each decoded one, by format.
    size: [PerByte; 5],
    burst: Burst,
    /// `None` if a prefetch has made it void.
    forecast: Option<Forecast>,
    correction: Correction,
    /// Seconds of compute: of short passes, and of those that ended a return.
    short_batch_seconds: Recent,
    return_seconds: Recent,
    /// What a driver added to returns that had nothing much to restore: compute buffers and new blocks need memory too.
    setup_seconds: Recent,
    /// Whether the running call has made a short pass.
    ran_short_batch: bool,
}

impl Default for CostModel {
    fn default() -> Self {
        Self {
            bytes_read: 0,
            bytes_written: 0,
            stalled: Duration::ZERO,
            depth: 4,
            flash_measured: false,
            cores: available_cores().min(16),
            compute_threads: 1,
            format: Format::Lossless,
            read_time: PerByte::guess(1e-9),
            restore_time: [1e-9; 5].map(PerByte::guess),
            upload_time: PerByte::guess(0.0),
            allocation_time: PerByte::guess(0.0),
            // Raw, LZ4, lossless, Q8 and Q4, on the KV of a real model.
            size: [1.0, 1.0, 0.87, 0.54, 0.3].map(PerByte::guess),
            burst: Burst::begin(),
            forecast: None,
            ran_short_batch: false,
            correction: Correction::default(),
            short_batch_seconds: Recent::default(),
            return_seconds: Recent::default(),
            setup_seconds: Recent::default(),
        }
    }
}

impl CostModel {
    /// Takes a few milliseconds. Flash is measured later, in idle time.
    pub fn calibrated(config: &PagerConfig) -> Self {
        let mut model = Self { format: config.kv_codec.lossy_format().unwrap_or(Format::Lossless), ..Self::default() };
        for format in [Format::Raw, Format::Lossless, model.format] {
            if let Some(seconds) = restore::seconds_per_byte(format) {
                model.restore_time[format as usize] = PerByte::guess(seconds);
            }
        }
        model
    }

    pub fn note_survey(&mut self, survey: Survey) {
        (self.depth, self.flash_measured) = (survey.depth, true);
        self.read_time = PerByte::guess(survey.seconds / survey.bytes as f64);
        self.read_time.observe(survey.seconds, survey.bytes);
    }

    pub fn reads_began(&mut self) {
        self.burst = Burst::begin();
    }

    pub fn note_read(&mut self, bytes: u64, last_in_flight: bool) {
        self.bytes_read += bytes;
        self.burst.bytes += bytes;
        let Burst { start, start_on_cores, bytes } = self.burst;
        if last_in_flight && bytes >= MIN_BURST {
            // With the cores busy, reads are slow for want of one, which says nothing against flash.
            let seconds = start.elapsed().as_secs_f64();
            let cores_to_spare = process_time() - start_on_cores < 0.5 * seconds * self.cores as f64;
            if cores_to_spare || seconds < self.read_time.get() * bytes as f64 {
                self.read_time.observe(seconds, bytes);
            }
        }
    }

    pub fn note_restore(&mut self, format: Option<Format>, bytes: u64, seconds: f64) {
        if let Some(format) = format.filter(|_| bytes >= 256 << 10) {
            self.restore_time[format as usize].observe(seconds, bytes);
        }
    }

    pub fn note_driver_work(&mut self, work: DriverWork) {
        if work.uploaded_bytes > 0 {
            self.upload_time.observe(work.upload_seconds, work.uploaded_bytes);
        }
        if work.allocations > 0 {
            self.allocation_time.observe(work.allocation_seconds, work.allocations * ALLOCATION_WEIGHT);
        }
    }

    pub fn note_encoded(&mut self, format: Format, bytes: u64, encoded: u64) {
        self.size[format as usize].observe(encoded as f64, bytes);
    }

    pub fn begin_call(&mut self, compute_threads: usize) {
        (self.compute_threads, self.ran_short_batch) = (compute_threads, false);
    }

    pub fn note_short_batch(&mut self, seconds: f64) {
        self.ran_short_batch = true;
        self.short_batch_seconds.observe(seconds);
    }

    /// Takes the planner's times for the coming return and for its compute alone, and gives the time to expect.
    pub fn expect_return(&mut self, planned: Duration, compute: f64) -> Duration {
        let delay = (planned.as_secs_f64() - compute).max(0.0);
        let setup =
            if self.forecast.insert(Forecast { compute, delay }).is_prompt() { self.setup_seconds.get() } else { 0.0 };
        Duration::try_from_secs_f64(compute + setup + self.correction.apply(delay)).unwrap_or(Duration::MAX)
    }

    pub fn forget_forecast(&mut self) {
        self.forecast = None;
    }

    /// `seconds` is how long the call took.
    pub fn finish_return(&mut self, seconds: f64) {
        // Nothing is learnt from a forecast that knew of no short batch.
        if let Some(forecast) = self.forecast.take().filter(|forecast| self.ran_short_batch && forecast.compute > 0.0) {
            let Forecast { compute, delay } = forecast;
            if !forecast.is_prompt() {
                self.correction.observe(delay, seconds - compute);
            } else if self.allocation_time.get() > 0.0 {
                // The bound keeps out a call that also had long batches.
                let own_compute = self.short_batch_seconds.latest().unwrap_or(compute);
                self.setup_seconds.observe((seconds - own_compute - delay).clamp(0.0, MAX_SETUP_SECONDS));
            }
        }
        if let Some(seconds) = self.short_batch_seconds.latest() {
            self.return_seconds.observe(seconds);
        }
    }

    pub fn read_rate(&self) -> f64 {
        self.read_time.get().recip()
    }

    pub fn encoded_size(&self, format: Format, bytes: u64, used_cells: u16) -> u64 {
        match format {
            Format::Lz4 => bytes * u64::from(used_cells) / BLOCK_TOKENS as u64,
            _ => (bytes as f64 * self.size[format as usize].get()) as u64,
        }
    }

    /// Whether cores that compute leaves free can decode well ahead of flash.
    pub fn lossless_pays_on_flash(&self) -> bool {
        let spare_cores = self.cores.saturating_sub(self.compute_threads) as f64;
        spare_cores * self.read_time.get() > 2.0 * self.restore_time[Format::Lossless as usize].get()
    }

    /// Whether the planner should weigh the compressed tier at all. With no core to spare, decoding takes
    /// its time from compute for certain, and an exact codec saves too little reading to bet on a forecast.
    pub fn compressed_tier_can_pay(&self) -> bool {
        let (decoding, saved) =
            (self.restore_time[self.format as usize].get(), 1.0 - self.size[self.format as usize].get());
        self.format.is_lossy()
            || self.cores > self.compute_threads
            || decoding / (self.cores as f64) < saved * self.read_time.get()
    }

    /// The planner's costs for stages of these sizes. A short batch takes time in proportion to the bytes it reads.
    pub fn costs(&self, stage_bytes: impl Iterator<Item = u64> + Clone) -> Costs {
        let seconds = self.return_seconds.get().max(self.short_batch_seconds.get());
        let seconds_per_byte = seconds / stage_bytes.clone().sum::<u64>().max(1) as f64;
        let fault_time = self.restore_time[Format::Raw as usize].get();
        Costs {
            read_rate: self.read_rate(),
            fault_rate: fault_time.recip(),
            decode_rate: (self.restore_time[self.format as usize].get() - fault_time).max(fault_time / 4.0).recip(),
            upload_rate: self.upload_time.get().recip(),
            allocation_seconds: self.allocation_time.get() * ALLOCATION_WEIGHT as f64,
            cores: self.cores,
            compute_cores: self.compute_threads.min(self.cores),
            compute: stage_bytes.map(|bytes| bytes as f64 * seconds_per_byte).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_survey_sets_the_read_rate_and_a_short_burst_does_not_move_it() {
        let mut model = CostModel::default();
        model.note_survey(Survey { depth: 3, bytes: 100_000_000, seconds: 0.5 });
        model.reads_began();
        model.note_read(MIN_BURST - 1, true);
        assert_eq!((model.depth, model.read_rate().round(), model.bytes_read), (3, 2e8, MIN_BURST - 1));
    }

    #[test]
    fn a_driver_costs_nothing_until_it_has_been_timed() {
        let mut model = CostModel::default();
        model.note_driver_work(DriverWork::default());
        let costs = model.costs([1].into_iter());
        assert_eq!((costs.upload_rate, costs.allocation_seconds), (f64::INFINITY, 0.0));
        model.note_driver_work(DriverWork {
            allocations: 64,
            allocation_seconds: 0.032,
            uploaded_bytes: 4_000_000_000,
            upload_seconds: 0.5,
        });
        let costs = model.costs([1].into_iter());
        assert_eq!(((costs.upload_rate / 1e8).round(), (costs.allocation_seconds * 1e5).round()), (80.0, 50.0));
    }

    #[test]
    fn a_return_with_nothing_to_restore_teaches_what_a_driver_adds_to_the_next() {
        for (allocations, expected) in [(0, 8), (1, 28)] {
            let (mut model, compute) = (CostModel::default(), Duration::from_millis(8));
            model.note_driver_work(DriverWork { allocations, allocation_seconds: 1e-3, ..DriverWork::default() });
            assert_eq!(model.expect_return(compute, 0.008), compute);
            model.begin_call(1);
            model.note_short_batch(0.010);
            model.finish_return(0.030);
            assert_eq!((model.expect_return(compute, 0.008).as_secs_f64() * 1e3).round(), f64::from(expected));
            assert_eq!(model.expect_return(Duration::from_secs(2), 1.0), Duration::from_secs(2));
        }
    }

    #[test]
    fn an_exact_compressed_tier_pays_with_a_spare_core_or_on_slow_flash() {
        let mut model = CostModel { cores: 2, ..CostModel::default() };
        model.begin_call(1);
        assert!(model.compressed_tier_can_pay());
        model.begin_call(2);
        assert!(!model.compressed_tier_can_pay());
        model.note_survey(Survey { depth: 2, bytes: 40_000_000, seconds: 1.0 });
        assert!(model.compressed_tier_can_pay());
    }

    #[test]
    fn a_return_that_ran_a_short_batch_corrects_the_next_forecast() {
        let mut model = CostModel::default();
        let planned = Duration::from_secs(2);
        for (short_batch, expected) in [(false, 2), (true, 2), (true, 4)] {
            assert_eq!(model.expect_return(planned, 1.0), Duration::from_secs(expected));
            model.begin_call(1);
            short_batch.then(|| model.note_short_batch(1.0));
            model.finish_return(4.0);
        }
    }
}
