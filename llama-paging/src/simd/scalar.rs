//! The portable back end, which the others are tested against.

use std::array::from_fn;

use half::f16;

use super::{Bytes, Floats, Halves, LANES, Simd, Task};

#[derive(Clone, Copy)]
pub(crate) struct Scalar;

impl Simd for Scalar {
    type Vector = Floats;
    const NAME: &'static str = "scalar";

    fn detect() -> Option<Self> {
        Some(Self)
    }

    fn enter<T: Task>(self, task: T) -> T::Output {
        task.run(self)
    }

    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    fn load(self, from: &Floats) -> Floats {
        *from
    }

    fn store(self, v: Floats) -> Floats {
        v
    }

    fn load_halves(self, from: &Halves) -> Floats {
        from_fn(|i| f16::from_le_bytes([from[2 * i], from[2 * i + 1]]).to_f32_const())
    }

    fn store_halves(self, v: Floats) -> Halves {
        let halves = v.map(|value| f16::from_f32_const(value).to_le_bytes());
        from_fn(|i| halves[i / 2][i % 2])
    }

    fn load_bytes(self, from: &[u8; LANES]) -> Floats {
        from.map(f32::from)
    }

    fn load_signed_bytes(self, from: &[u8; LANES]) -> Floats {
        from.map(|byte| f32::from(byte.cast_signed()))
    }

    fn store_bytes(self, v: Floats) -> [u8; LANES] {
        v.map(|value| value.round_ties_even() as u8)
    }

    fn load_nibbles(self, from: &[u8; LANES / 2]) -> Floats {
        from_fn(|i| f32::from((from[i / 2] >> (i % 2 * 4)) & 15))
    }

    fn add(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] + b[i])
    }

    fn sub(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] - b[i])
    }

    fn mul(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] * b[i])
    }

    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        from_fn(|i| a[i] * b[i] + c[i])
    }

    fn min(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i].min(b[i]))
    }

    fn max(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i].max(b[i]))
    }

    fn div(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] / b[i])
    }

    fn shift_to_exponent(self, v: Floats) -> Floats {
        v.map(|value| f32::from_bits(value.to_bits() << 23))
    }

    fn sums(self, vectors: [Floats; LANES]) -> Floats {
        vectors.map(|v| v.iter().sum())
    }

    fn zip<const CHUNK: usize>(self, a: Bytes, b: Bytes) -> [Bytes; 2] {
        let byte = |at: usize| [a, b][at / CHUNK % 2][at / CHUNK / 2 * CHUNK + at % CHUNK];
        [0, a.len()].map(|start| from_fn(|i| byte(start + i)))
    }

    fn prefetch(self, _: *const u8) {}
}
