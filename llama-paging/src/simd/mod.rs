//! Vectors of eight `f32`, so that a hot loop is written once and runs on any back end.
//!
//! Code that is generic over [`Simd`] must be `#[inline(always)]` all the way up to [`Task::run`]: only then is it
//! compiled with the back end's CPU features.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
mod scalar;

#[cfg(target_arch = "x86_64")]
use avx2::Avx2 as Native;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
use neon::Neon as Native;
use scalar::Scalar;
#[cfg(not(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little"))))]
use scalar::Scalar as Native;

/// Values in a vector.
pub(crate) const LANES: usize = 8;

/// A vector in memory.
pub(crate) type Floats = [f32; LANES];

/// A vector in memory as little-endian F16, at any alignment.
pub(crate) type Halves = [u8; 2 * LANES];

/// Bytes that are only moved about.
pub(crate) type Bytes = [u8; 16];

/// An instruction set. Holding a value proves that the CPU has it.
///
/// Back ends give the same bits, but for NaNs, the sign of a zero from `min` or `max`, `mul_add` and `sums`.
pub(crate) trait Simd: Copy {
    type Vector: Copy;
    const NAME: &'static str;

    /// `None` if this CPU lacks the instructions.
    fn detect() -> Option<Self>;
    /// Runs `task` in a function that is compiled for these instructions.
    fn enter<T: Task>(self, task: T) -> T::Output;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, from: &Floats) -> Self::Vector;
    fn store(self, v: Self::Vector) -> Floats;
    fn load_halves(self, from: &Halves) -> Self::Vector;
    /// Rounds to nearest, ties to even.
    fn store_halves(self, v: Self::Vector) -> Halves;
    fn load_bytes(self, from: &[u8; LANES]) -> Self::Vector;
    fn load_signed_bytes(self, from: &[u8; LANES]) -> Self::Vector;
    /// Rounds to nearest, ties to even. Lanes must lie in `0..=255`.
    fn store_bytes(self, v: Self::Vector) -> [u8; LANES];
    /// The low half of a byte comes first.
    fn load_nibbles(self, from: &[u8; LANES / 2]) -> Self::Vector;

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`. Only some back ends round the product.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Shifts the low bits of each lane up into its exponent.
    fn shift_to_exponent(self, v: Self::Vector) -> Self::Vector;
    /// Lane `i` is the sum of the lanes of `vectors[i]`.
    fn sums(self, vectors: [Self::Vector; LANES]) -> Self::Vector;
    /// `CHUNK` bytes of `a` and of `b` in turn. `CHUNK` is 1, 2, 4 or 8.
    fn zip<const CHUNK: usize>(self, a: Bytes, b: Bytes) -> [Bytes; 2];
    /// Asks for the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8);
}

/// Work that can run on any back end.
pub(crate) trait Task {
    type Output;
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// An instruction set chosen at run time.
#[derive(Clone, Copy)]
pub(crate) enum Backend {
    Scalar,
    Native(Native),
}

impl Backend {
    /// The fastest that this CPU has.
    pub(crate) fn best() -> Self {
        Native::detect().map_or(Self::Scalar, Self::Native)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Scalar => Scalar::NAME,
            Self::Native(_) => Native::NAME,
        }
    }

    pub(crate) fn run<T: Task>(self, task: T) -> T::Output {
        match self {
            Self::Scalar => Scalar.enter(task),
            Self::Native(simd) => simd.enter(task),
        }
    }

    /// Every back end of this architecture. Says which they are, past the test harness's capture.
    #[cfg(test)]
    pub(crate) fn all(suite: &str) -> [Self; 2] {
        use std::io::Write;
        let all = [Self::Scalar, Self::Native(Native::detect().expect("this CPU cannot run the SIMD back end"))];
        let line = format!("{suite}: back ends {} and {}\n", all[0].name(), all[1].name());
        std::io::stderr().write_all(line.as_bytes()).unwrap();
        all
    }
}
