//! Medians and spreads.

use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

/// Repeated samples of one quantity.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    /// The middle sample, or the mean of the middle two.
    pub median: f64,
    /// The lowest sample.
    pub min: f64,
    /// The highest sample.
    pub max: f64,
}

impl Summary {
    /// All three figures are NaN if there is no sample.
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<f64> = samples.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        match sorted.len() {
            0 => Self { median: f64::NAN, min: f64::NAN, max: f64::NAN },
            n => Self { median: sorted[(n - 1) / 2].midpoint(sorted[n / 2]), min: sorted[0], max: sorted[n - 1] },
        }
    }

    /// Such as `1.20 s (1.10 to 1.40)`, for samples in seconds.
    pub fn time(&self) -> String {
        let (scale, unit, digits) = time_unit(self.median);
        let [median, min, max] = [self.median, self.min, self.max].map(|seconds| seconds * scale);
        format!("{median:.digits$} {unit} ({min:.digits$} to {max:.digits$})")
    }

    /// Such as `12.0 (11.0 to 14.0)`.
    pub fn rate(&self) -> String {
        let digits = if self.median < 10.0 { 2 } else { 1 };
        format!("{:.digits$} ({:.digits$} to {:.digits$})", self.median, self.min, self.max)
    }
}

/// The median, which is NaN if there is no sample.
pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    Summary::of(samples).median
}

/// Runs `work` once, and returns the seconds that it took.
pub fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

/// The median of the seconds that `rounds` runs of `work` take.
pub fn median_seconds(rounds: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    Ok(median((0..rounds).map(|_| seconds(&mut work)).collect::<Result<Vec<_>>>()?))
}

/// The median of sizes, which is zero if there is no sample.
pub fn median_bytes(samples: impl IntoIterator<Item = u64>) -> u64 {
    median(samples.into_iter().map(|bytes| bytes as f64)) as u64
}

/// The mean that suits ratios.
pub fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

fn time_unit(seconds: f64) -> (f64, &'static str, usize) {
    match seconds {
        1.0.. => (1.0, "s", 2),
        0.1.. => (1e3, "ms", 0),
        0.003.. => (1e3, "ms", 1),
        _ => (1e3, "ms", 2),
    }
}

/// Such as `1.20 s` or `4.0 ms`.
pub fn time(seconds: f64) -> String {
    let (scale, unit, digits) = time_unit(seconds);
    format!("{:.digits$} {unit}", seconds * scale)
}

/// Such as `2.5 MiB` or `120 MiB`.
pub fn mib(bytes: u64) -> String {
    let mib = bytes as f64 / f64::from(1 << 20);
    format!("{mib:.0$} MiB", usize::from(bytes > 0 && mib < 10.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle_sample_or_between_the_two() {
        assert_eq!(Summary::of([9.0, 1.0, 2.0]), Summary { median: 2.0, min: 1.0, max: 9.0 });
        assert_eq!(median([4.0, 1.0, 2.0, 100.0]), 3.0);
        assert!(median([]).is_nan());
    }

    #[test]
    fn a_spread_shares_the_unit_of_its_median() {
        assert_eq!(Summary::of([0.9, 1.2, 1.25]).time(), "1.20 s (0.90 to 1.25)");
        assert_eq!(Summary::of([0.004, 0.0031, 1.0]).time(), "4.0 ms (3.1 to 1000.0)");
        assert_eq!(Summary::of([0.00025]).time(), "0.25 ms (0.25 to 0.25)");
    }

    #[test]
    fn the_geometric_mean_multiplies() {
        assert!((geometric_mean(&[1.0, 4.0, 16.0]) - 4.0).abs() < 1e-12);
    }
}
