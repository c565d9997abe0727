//! The x86-64 back end: AVX2, FMA and F16C.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Bytes, Floats, Halves, LANES, Simd, Task};

/// Only [`Simd::detect`] makes one.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

macro_rules! lanewise {
    ($($name:ident($($arg:ident),+) = $intrinsic:ident;)+) => {$(
        #[inline(always)]
        fn $name(self, $($arg: __m256),+) -> __m256 {
            // SAFETY: `self` proves the CPU features.
            unsafe { $intrinsic($($arg),+) }
        }
    )+};
}

impl Simd for Avx2 {
    type Vector = __m256;
    const NAME: &'static str = "avx2";

    fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }

    #[inline(always)]
    fn enter<T: Task>(self, task: T) -> T::Output {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_features<T: Task>(simd: Avx2, task: T) -> T::Output {
            task.run(simd)
        }
        // SAFETY: `self` proves the CPU features.
        unsafe { with_features(self, task) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        // SAFETY: `self` proves the CPU features.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, from: &Floats) -> __m256 {
        // SAFETY: `self` proves the CPU features, and `from` has 32 bytes.
        unsafe { _mm256_loadu_ps(from.as_ptr()) }
    }

    #[inline(always)]
    fn store(self, v: __m256) -> Floats {
        // SAFETY: both types are 32 bytes of plain data.
        unsafe { transmute(v) }
    }

    #[inline(always)]
    fn load_halves(self, from: &Halves) -> __m256 {
        // SAFETY: `self` proves the CPU features, and `from` has 16 bytes.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.as_ptr().cast())) }
    }

    #[inline(always)]
    fn store_halves(self, v: __m256) -> Halves {
        // SAFETY: `self` proves the CPU features, and both types are 16 bytes of plain data.
        unsafe { transmute(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v)) }
    }

    #[inline(always)]
    fn load_bytes(self, from: &[u8; LANES]) -> __m256 {
        // SAFETY: `self` proves the CPU features.
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(*from)))) }
    }

    #[inline(always)]
    fn load_signed_bytes(self, from: &[u8; LANES]) -> __m256 {
        // SAFETY: `self` proves the CPU features.
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(*from)))) }
    }

    #[inline(always)]
    fn store_bytes(self, v: __m256) -> [u8; LANES] {
        // SAFETY: `self` proves the CPU features.
        unsafe {
            let wide = _mm256_cvtps_epi32(v);
            let narrow = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256::<1>(wide));
            _mm_cvtsi128_si64(_mm_packus_epi16(narrow, narrow)).to_le_bytes()
        }
    }

    #[inline(always)]
    fn load_nibbles(self, from: &[u8; LANES / 2]) -> __m256 {
        // SAFETY: `self` proves the CPU features.
        unsafe {
            let word = _mm256_set1_epi32(i32::from_le_bytes(*from));
            let shifted = _mm256_srlv_epi32(word, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32(15)))
        }
    }

    lanewise! {
        add(a, b) = _mm256_add_ps;
        sub(a, b) = _mm256_sub_ps;
        mul(a, b) = _mm256_mul_ps;
        mul_add(a, b, c) = _mm256_fmadd_ps;
        min(a, b) = _mm256_min_ps;
        max(a, b) = _mm256_max_ps;
        div(a, b) = _mm256_div_ps;
    }

    #[inline(always)]
    fn shift_to_exponent(self, v: __m256) -> __m256 {
        // SAFETY: `self` proves the CPU features.
        unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(v))) }
    }

    #[inline(always)]
    fn sums(self, v: [__m256; LANES]) -> __m256 {
        // SAFETY: `self` proves the CPU features.
        unsafe {
            let first = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
            let second = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
            _mm256_add_ps(_mm256_blend_ps::<0xf0>(first, second), _mm256_permute2f128_ps::<0x21>(first, second))
        }
    }

    #[inline(always)]
    fn zip<const CHUNK: usize>(self, a: Bytes, b: Bytes) -> [Bytes; 2] {
        // SAFETY: `self` proves the CPU features, and each transmutation is between plain data of one size.
        unsafe {
            let [a, b] = transmute::<[Bytes; 2], [__m128i; 2]>([a, b]);
            transmute(match CHUNK {
                1 => [_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)],
                2 => [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)],
                4 => [_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)],
                _ => [_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)],
            })
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
