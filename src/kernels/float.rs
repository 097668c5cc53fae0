//! What the kernels need from `f32` and `f64`, where the two differ.

use fearless_simd::{SimdFloatElement, prelude::*};

use super::keys::Keys;
use crate::element::Element;

pub(crate) type Vector<T, S> = <T as Float>::Vector<S>;

/// A running sum for each lane: two halves in `f64` for `f32`; Kahan's sum and excess for `f64`.
pub(crate) type Sum<S> = [<S as Simd>::f64s; 2];

pub(crate) trait Float: SimdFloatElement + Element + Keys + Send + Sync + Into<f64> {
    type Vector<S: Simd>: SimdFloat<S, Element = Self, ByteVector = S::u8s>;

    const MAX: Self;
    /// The magnitude of an infinity: its top 32 bits, less the sign. Only NaNs have more.
    const INFINITE_MAGNITUDE: u32;
    /// The second part of an empty [`Sum`].
    const SECOND_SUM_START: f64;

    fn from_f64(value: f64) -> Self;

    fn add_weighted<S: Simd>(sum: Sum<S>, values: Vector<Self, S>, weight: f64) -> Sum<S>;

    fn divide<S: Simd>(sum: Sum<S>, divisor: f64) -> Vector<Self, S>;

    /// `values - origin` in `f64`: two halves for `f32`; for `f64`, one and zeros.
    fn offsets<S: Simd>(values: Vector<Self, S>, origin: Vector<Self, S>) -> [S::f64s; 2];

    /// The way back from [`Self::offsets`].
    fn from_f64s<S: Simd>(halves: [S::f64s; 2]) -> Vector<Self, S>;
}

impl Float for f32 {
    type Vector<S: Simd> = S::f32s;

    const MAX: Self = f32::MAX;
    const INFINITE_MAGNITUDE: u32 = f32::INFINITY.to_bits();
    const SECOND_SUM_START: f64 = -0.0;

    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value as f32
    }

    #[inline(always)]
    fn add_weighted<S: Simd>(sum: Sum<S>, values: S::f32s, weight: f64) -> Sum<S> {
        let (low, high) = values.widen();
        [low.mul_add(weight, sum[0]), high.mul_add(weight, sum[1])]
    }

    #[inline(always)]
    fn divide<S: Simd>(sum: Sum<S>, divisor: f64) -> S::f32s {
        // The reciprocal's error is far below what the narrowing rounds away.
        let factor = divisor.recip();
        (sum[0] * factor).narrow(sum[1] * factor)
    }

    #[inline(always)]
    fn offsets<S: Simd>(values: S::f32s, origin: S::f32s) -> [S::f64s; 2] {
        let (values, origin) = (values.widen(), origin.widen());
        [values.0 - origin.0, values.1 - origin.1]
    }

    #[inline(always)]
    fn from_f64s<S: Simd>([low, high]: [S::f64s; 2]) -> S::f32s {
        low.narrow(high)
    }
}

impl Float for f64 {
    type Vector<S: Simd> = S::f64s;

    const MAX: Self = f64::MAX;
    const INFINITE_MAGNITUDE: u32 = (f64::INFINITY.to_bits() >> 32) as u32;
    const SECOND_SUM_START: f64 = 0.0;

    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn add_weighted<S: Simd>([sum, excess]: Sum<S>, values: S::f64s, weight: f64) -> Sum<S> {
        let term = values.mul_sub(weight, excess);
        let next = sum + term;
        [next, (next - sum) - term]
    }

    #[inline(always)]
    fn divide<S: Simd>(sum: Sum<S>, divisor: f64) -> S::f64s {
        sum[0] / divisor
    }

    #[inline(always)]
    fn offsets<S: Simd>(values: S::f64s, origin: S::f64s) -> [S::f64s; 2] {
        [values - origin, S::f64s::splat(values.token(), 0.0)]
    }

    #[inline(always)]
    fn from_f64s<S: Simd>([values, _]: [S::f64s; 2]) -> S::f64s {
        values
    }
}

/// The vector at `index` in a row of a tile. Rows are bytes, since they need not be aligned.
#[inline(always)]
pub(crate) fn load<T: Float, S: Simd>(simd: S, row: &[u8], index: usize) -> Vector<T, S> {
    Bytes::from_bytes(vector_at(simd, row, index))
}

/// The same as bytes.
#[inline(always)]
pub(crate) fn vector_at<S: Simd>(simd: S, row: &[u8], index: usize) -> S::u8s {
    let size = S::u8s::LEN;
    S::u8s::from_slice(simd, &row[index * size..(index + 1) * size])
}
