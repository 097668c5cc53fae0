//! Moves values between the callers' bytes and a tile's vectors.

use std::marker::PhantomData;

use fearless_simd::prelude::*;
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::float::Float;
use super::keys::{Halves, Keys};
use crate::element::Dtype;

/// The largest magnitude seen so far, in the bits of [`Float::INFINITE_MAGNITUDE`]. An integer
/// maximum keeps NaNs, which a float maximum may drop.
pub(crate) struct Peak<K: Keys, S: Simd>(S::u8s, PhantomData<K>);

impl<K: Keys, S: Simd> Peak<K, S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self(S::u8s::splat(simd, 0), PhantomData)
    }

    #[inline(always)]
    pub fn see(&mut self, bytes: S::u8s) {
        self.0 = K::raise::<S>(self.0, bytes);
    }
}

impl<T: Float, S: Simd> Peak<T, S> {
    #[inline(always)]
    pub fn magnitude(&self) -> u32 {
        self.0.bitcast::<S::u32s>().reduce_max()
    }
}

impl<S: Simd> Peak<Halves, S> {
    #[inline(always)]
    pub fn is_finite(&self, dtype: Dtype) -> bool {
        let infinity =
            if dtype == Dtype::F16 { f16::INFINITY.to_bits() } else { bf16::INFINITY.to_bits() };
        self.0.bitcast::<S::u16s>().reduce_max() < infinity
    }
}

/// The largest magnitude in a row of whole vectors.
#[inline(always)]
pub(crate) fn magnitude<T: Float, S: Simd>(simd: S, row: &[u8]) -> u32 {
    let mut peak = Peak::<T, S>::new(simd);
    for chunk in row.chunks_exact(S::u8s::LEN) {
        peak.see(S::u8s::from_slice(simd, chunk));
    }
    peak.magnitude()
}

/// Copies whole vectors of `T`, and returns their magnitude.
#[inline(always)]
pub(crate) fn copy<T: Float, S: Simd>(simd: S, bytes: &[u8], row: &mut [u8]) -> u32 {
    let mut peak = Peak::<T, S>::new(simd);
    for (out, chunk) in row.chunks_exact_mut(S::u8s::LEN).zip(bytes.chunks_exact(S::u8s::LEN)) {
        let loaded = S::u8s::from_slice(simd, chunk);
        peak.see(loaded);
        loaded.store_slice(out);
    }
    peak.magnitude()
}

/// Widens float16 or bfloat16 values at any alignment.
#[inline(always)]
pub(crate) fn widen<S: Simd>(simd: S, dtype: Dtype, bytes: &[u8], out: &mut [f32]) {
    let (mut halves, _) = bytes.as_chunks::<2>();
    let mut out = out;
    if dtype == Dtype::BF16 {
        for (value, half) in out.iter_mut().zip(halves) {
            *value = f32::from_bits(u32::from(u16::from_ne_bytes(*half)) << 16);
        }
        return;
    }
    let done = widen_f16_blocks(simd, bytes, out);
    (halves, out) = (&halves[done..], &mut out[done..]);
    for (value, half) in out.iter_mut().zip(halves) {
        *value = f16::from_ne_bytes(*half).to_f32();
    }
}

/// The same for one vector, into its lower and its upper half.
#[inline(always)]
pub(crate) fn widen_vector<S: Simd>(simd: S, dtype: Dtype, halves: S::u8s) -> [S::u8s; 2] {
    if dtype == Dtype::BF16 {
        let (low, high) = halves.bitcast::<S::u16s>().widen();
        return [(low << 16).bitcast(), (high << 16).bitcast()];
    }
    let mut values = [0.0; 32];
    let values = &mut values[..S::u8s::LEN / 2];
    widen(simd, Dtype::F16, halves.as_slice(), values);
    let (low, high) = bytemuck::cast_slice(values).split_at(S::u8s::LEN);
    [S::u8s::from_slice(simd, low), S::u8s::from_slice(simd, high)]
}

/// Widens as many values as the instruction set can do in whole vectors, and returns how many.
/// `half` has slice conversions, but they need alignment and make a call for every eight values.
#[inline(always)]
#[allow(unused_variables)]
fn widen_f16_blocks<S: Simd>(simd: S, bytes: &[u8], out: &mut [f32]) -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_mm256_cvtph_ps, _mm512_cvtph_ps};
        macro_rules! blocks {
            ($token:expr, $level:ident, $lanes:literal, $convert:ident) => {{
                fearless_simd::kernel!(
                    #[inline(always)]
                    fn convert(token: $level, halves: [u8; 2 * $lanes]) -> [f32; $lanes] {
                        bytemuck::cast($convert(bytemuck::cast(halves)))
                    }
                );
                let (blocks, _) = bytes.as_chunks();
                for (values, halves) in out.as_chunks_mut().0.iter_mut().zip(blocks) {
                    *values = convert($token, *halves);
                }
                return blocks.len() * $lanes;
            }};
        }
        if let Some(avx512) = simd.level().as_avx512() {
            blocks!(avx512, Avx512, 16, _mm512_cvtph_ps)
        } else if let Some(avx2) = simd.level().as_avx2() {
            blocks!(avx2, Avx2, 8, _mm256_cvtph_ps)
        }
    }
    0
}

/// Rounds the start of `row` to `dtype`, enough of it to fill `out`. Both are aligned for 16-bit
/// types, which are always widened into scratch.
pub(crate) fn store<S: Simd>(simd: S, row: &[u8], dtype: Dtype, out: &mut [u8]) {
    if dtype == dtype.working() {
        return out.copy_from_slice(&row[..out.len()]);
    }
    let values: &[f32] = bytemuck::cast_slice(&row[..2 * out.len()]);
    if dtype == Dtype::F16 {
        return bytemuck::cast_slice_mut::<u8, f16>(out).convert_from_f32_slice(values);
    }
    simd.vectorize(
        #[inline(always)]
        || {
            for (half, value) in bytemuck::cast_slice_mut(out).iter_mut().zip(values) {
                *half = bf16::from_f32(*value);
            }
        },
    );
}
