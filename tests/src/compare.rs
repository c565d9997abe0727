//! Comparisons of logits and embeddings.

/// Panics unless `actual` has the very bits of `expected`, which must be finite and not all alike.
#[track_caller]
pub fn assert_identical(expected: &[f32], actual: &[f32], what: impl std::fmt::Display) {
    assert!(expected.iter().all(|value| value.is_finite()), "{what}: the expected values are not finite");
    assert!(expected.iter().any(|value| *value != expected[0]), "{what}: the expected values are empty or all alike");
    assert_eq!(expected.len(), actual.len(), "{what}: the lengths differ");
    let mut wrong = (0..expected.len()).filter(|&index| expected[index].to_bits() != actual[index].to_bits());
    if let Some(first) = wrong.next() {
        let (count, len) = (1 + wrong.count(), expected.len());
        panic!("{what}: {count} of {len} values differ; value {first} is {}, not {}", actual[first], expected[first]);
    }
}

/// The largest absolute difference. It is infinite if either side holds a NaN.
#[track_caller]
pub fn max_difference(expected: &[f32], actual: &[f32]) -> f32 {
    assert!(
        !expected.is_empty() && expected.len() == actual.len(),
        "{} values against {}",
        expected.len(),
        actual.len()
    );
    let differences = expected.iter().zip(actual).map(|(expected, actual)| (expected - actual).abs());
    differences.map(|difference| if difference.is_nan() { f32::INFINITY } else { difference }).fold(0.0, f32::max)
}

/// [`max_difference`] as a share of the largest expected value.
#[track_caller]
pub fn relative_difference(expected: &[f32], actual: &[f32]) -> f32 {
    let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert!(largest > 0.0, "the expected values are all zero");
    max_difference(expected, actual) / largest
}
