//! The AArch64 back end. A vector is a pair of registers.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::{Bytes, Floats, Halves, LANES, Simd, Task};

/// Only [`Simd::detect`] makes one.
#[derive(Clone, Copy)]
pub(crate) struct Neon(());

type Pair = [float32x4_t; 2];

macro_rules! lanewise {
    ($($name:ident($($arg:ident),+) = $intrinsic:ident($($operand:ident),+);)+) => {$(
        #[inline(always)]
        fn $name(self, $($arg: Pair),+) -> Pair {
            // SAFETY: `self` proves the CPU feature.
            unsafe { [$intrinsic($($operand[0]),+), $intrinsic($($operand[1]),+)] }
        }
    )+};
}

impl Simd for Neon {
    type Vector = Pair;
    const NAME: &'static str = "neon";

    fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }

    #[inline(always)]
    fn enter<T: Task>(self, task: T) -> T::Output {
        #[target_feature(enable = "neon")]
        fn with_features<T: Task>(simd: Neon, task: T) -> T::Output {
            task.run(simd)
        }
        // SAFETY: `self` proves the CPU feature.
        unsafe { with_features(self, task) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Pair {
        // SAFETY: `self` proves the CPU feature.
        [unsafe { vdupq_n_f32(value) }; 2]
    }

    #[inline(always)]
    fn load(self, from: &Floats) -> Pair {
        // SAFETY: both types are 32 bytes of plain data.
        unsafe { transmute(*from) }
    }

    #[inline(always)]
    fn store(self, v: Pair) -> Floats {
        // SAFETY: both types are 32 bytes of plain data.
        unsafe { transmute(v) }
    }

    // The intrinsics for F16 are not stable in Rust 1.93, hence the assembly here and in `store_halves`.
    #[inline(always)]
    fn load_halves(self, from: &Halves) -> Pair {
        let (low, high);
        // SAFETY: `self` proves the CPU feature, `from` has 16 bytes, and the instructions touch only registers.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) vld1q_u8(from.as_ptr()),
                low = out(vreg) low,
                high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        [low, high]
    }

    #[inline(always)]
    fn store_halves(self, v: Pair) -> Halves {
        let halves: uint8x16_t;
        // SAFETY: `self` proves the CPU feature, the instructions touch only registers, and both types of the
        // transmutation are 16 bytes of plain data.
        unsafe {
            asm!(
                "fcvtn {halves:v}.4h, {low:v}.4s",
                "fcvtn2 {halves:v}.8h, {high:v}.4s",
                low = in(vreg) v[0],
                high = in(vreg) v[1],
                halves = out(vreg) halves,
                options(pure, nomem, nostack),
            );
            transmute(halves)
        }
    }

    #[inline(always)]
    fn load_bytes(self, from: &[u8; LANES]) -> Pair {
        // SAFETY: `self` proves the CPU feature, and `from` has 8 bytes.
        unsafe {
            let wide = vmovl_u8(vld1_u8(from.as_ptr()));
            [vcvtq_f32_u32(vmovl_u16(vget_low_u16(wide))), vcvtq_f32_u32(vmovl_high_u16(wide))]
        }
    }

    #[inline(always)]
    fn load_signed_bytes(self, from: &[u8; LANES]) -> Pair {
        // SAFETY: `self` proves the CPU feature, and `from` has 8 bytes.
        unsafe {
            let wide = vmovl_s8(vld1_s8(from.as_ptr().cast()));
            [vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))), vcvtq_f32_s32(vmovl_high_s16(wide))]
        }
    }

    #[inline(always)]
    fn store_bytes(self, v: Pair) -> [u8; LANES] {
        // SAFETY: `self` proves the CPU feature, and both types are 8 bytes of plain data.
        unsafe { transmute(vmovn_u16(vmovn_high_u32(vmovn_u32(vcvtnq_u32_f32(v[0])), vcvtnq_u32_f32(v[1])))) }
    }

    #[inline(always)]
    fn load_nibbles(self, from: &[u8; LANES / 2]) -> Pair {
        // SAFETY: `self` proves the CPU feature, and each load has four lanes to read.
        unsafe {
            let (word, mask) = (vdupq_n_u32(u32::from_le_bytes(*from)), vdupq_n_u32(15));
            let low = vshlq_u32(word, vld1q_s32([0, -4, -8, -12].as_ptr()));
            let high = vshlq_u32(word, vld1q_s32([-16, -20, -24, -28].as_ptr()));
            [vcvtq_f32_u32(vandq_u32(low, mask)), vcvtq_f32_u32(vandq_u32(high, mask))]
        }
    }

    lanewise! {
        add(a, b) = vaddq_f32(a, b);
        sub(a, b) = vsubq_f32(a, b);
        mul(a, b) = vmulq_f32(a, b);
        mul_add(a, b, c) = vfmaq_f32(c, a, b);
        min(a, b) = vminq_f32(a, b);
        max(a, b) = vmaxq_f32(a, b);
        div(a, b) = vdivq_f32(a, b);
    }

    #[inline(always)]
    fn shift_to_exponent(self, v: Pair) -> Pair {
        // SAFETY: `self` proves the CPU feature.
        v.map(|half| unsafe { vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(half))) })
    }

    #[inline(always)]
    fn sums(self, vectors: [Pair; LANES]) -> Pair {
        // SAFETY: `self` proves the CPU feature.
        unsafe {
            let v = vectors.map(|pair| vaddq_f32(pair[0], pair[1]));
            [0, 4].map(|i| vpaddq_f32(vpaddq_f32(v[i], v[i + 1]), vpaddq_f32(v[i + 2], v[i + 3])))
        }
    }

    #[inline(always)]
    fn zip<const CHUNK: usize>(self, a: Bytes, b: Bytes) -> [Bytes; 2] {
        macro_rules! zip {
            ($vector:ty, $low:ident, $high:ident) => {
                // SAFETY: `self` proves the CPU feature, and each transmutation is between plain data of one size.
                unsafe {
                    let [a, b] = transmute::<[Bytes; 2], [$vector; 2]>([a, b]);
                    transmute::<[$vector; 2], [Bytes; 2]>([$low(a, b), $high(a, b)])
                }
            };
        }
        match CHUNK {
            1 => zip!(uint8x16_t, vzip1q_u8, vzip2q_u8),
            2 => zip!(uint16x8_t, vzip1q_u16, vzip2q_u16),
            4 => zip!(uint32x4_t, vzip1q_u32, vzip2q_u32),
            _ => zip!(uint64x2_t, vzip1q_u64, vzip2q_u64),
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults and changes nothing.
        unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }
}
