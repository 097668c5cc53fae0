//! Packs a tile's rows for [`super::pairs`]: centred, scaled, and perhaps rounded to integers.
//!
//! ```text
//! for each row:
//!     offsets = row - center
//!     if their squares could overflow or underflow: scale them by a power of two
//!     for the screen: scale again so that no lane's sum can overflow, round, and note the error
//!     note the unit of the packed values, and the row's squared length
//! ```

use fearless_simd::prelude::*;

use super::convert::{Peak, magnitude};
use super::float::{Float, Vector, load};
use super::prefetch::{LINE, Prefetcher};
use crate::error::{Result, try_zeroed};

/// Vectors that a lane adds up before its sum moves to a second one. It bounds the rounding
/// error of floats, and the range that integers need.
pub(super) const RUN: usize = 32;

/// Rows past the last that a block may read, and whose products are dropped.
const SPARE_ROWS: usize = 4;

/// `f32` offsets whose magnitude is outside 2^-30..2^50, and not zero, are scaled.
const TAME: std::ops::Range<u32> = (127 - 30) << 23..(127 + 50) << 23;

/// The most that the integers in one lane of a run may measure together: by the Cauchy-Schwarz
/// inequality, no inner product then reaches 2^31. No one of them may reach 2^15.
const RUN_NORM: f32 = 46_000.0;
const LARGEST_INTEGER: f32 = 32_000.0;

/// Adding this rounds a small float to an integer, and leaves that in its low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// Vector operations for each vector that is packed, by which prefetching is paced.
const OPERATIONS: usize = 6;

/// Rows of equally many whole vectors in aligned memory, which is kept from tile to tile.
#[derive(Default)]
pub(crate) struct Rows {
    bytes: Vec<u8>,
    start: usize,
    stride: usize,
    len: usize,
}

impl Rows {
    pub fn resize(&mut self, count: usize, len: usize) -> Result<()> {
        // An odd number of lines apart, the rows spread over all the sets of the cache.
        (self.len, self.stride) = (len, len.next_multiple_of(LINE) | LINE);
        if self.bytes.len() < count * self.stride + LINE {
            self.bytes = try_zeroed(count * self.stride + LINE)?;
        }
        self.start = self.bytes.as_ptr().align_offset(LINE);
        Ok(())
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[u8] {
        &self.bytes[self.start + row * self.stride..][..self.len]
    }

    /// The memory of some rows, with the gaps between them.
    #[inline(always)]
    pub fn span(&self, rows: std::ops::Range<usize>) -> &[u8] {
        &self.bytes[self.start + rows.start * self.stride..self.start + rows.end * self.stride]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [u8] {
        &mut self.bytes[self.start + row * self.stride..][..self.len]
    }
}

/// A tile's rows, ready to be multiplied.
#[derive(Default)]
pub(crate) struct Packed {
    pub(super) rows: Rows,
    pub columns: usize,
    /// What a packed 1 stands for in each row.
    pub(super) units: Vec<f64>,
    /// The squared length of each packed row, in true units.
    pub squared_norms: Vec<f64>,
    /// For integers, a bound on each row's squared distance from its rounded copy.
    pub squared_errors: Vec<f64>,
    /// One row of floats on its way to integers.
    floats: Rows,
}

impl Packed {
    /// Packs `rows`, unless one of them or the centre is not finite.
    pub fn fill<T: Float, S: Simd, const INTEGERS: bool>(
        &mut self,
        simd: S,
        rows: &[&[u8]],
        center: &[u8],
        ahead: &mut Prefetcher,
    ) -> Result<bool> {
        self.columns = center.len() / size_of::<T>();
        let float_bytes = self.columns * size_of::<f32>();
        let len = if INTEGERS {
            float_bytes.div_ceil(2).next_multiple_of(S::u8s::LEN)
        } else {
            center.len()
        };
        self.rows.resize(rows.len() + SPARE_ROWS, len)?;
        self.floats.resize(1, if INTEGERS { 2 * len } else { 0 })?;
        for numbers in [&mut self.units, &mut self.squared_norms, &mut self.squared_errors] {
            numbers.resize(rows.len() + SPARE_ROWS, 0.0);
        }
        Ok(simd.vectorize(
            #[inline(always)]
            || {
                for (index, row) in rows.iter().enumerate() {
                    let packed = if INTEGERS {
                        let floats = self.floats.row_mut(0);
                        floats[float_bytes..].fill(0);
                        offsets_as_f32::<T, S>(simd, row, center, &mut floats[..float_bytes]).map(
                            #[inline(always)]
                            |unit| round::<S>(simd, floats, unit, self.rows.row_mut(index)),
                        )
                    } else {
                        offsets::<T, S>(simd, row, center, self.rows.row_mut(index))
                    };
                    let Some(Scale { unit, squared_norm, squared_error }) = packed else {
                        return false;
                    };
                    self.units[index] = unit;
                    self.squared_norms[index] = squared_norm * unit * unit;
                    self.squared_errors[index] = squared_error * unit * unit;
                    ahead.advance(OPERATIONS * row.len() / S::u8s::LEN);
                }
                true
            },
        ))
    }
}

/// What a packed row stands for. Its norm and its error are in its own units.
struct Scale {
    unit: f64,
    squared_norm: f64,
    squared_error: f64,
}

/// Fills `out` with `row - center`, in a unit at which squares of `f32` are safe.
#[inline(always)]
fn offsets<T: Float, S: Simd>(simd: S, row: &[u8], center: &[u8], out: &mut [u8]) -> Option<Scale> {
    let size = S::u8s::LEN;
    let (mut peak, mut norm) = (Peak::<T, S>::new(simd), SquaredNorm::<T, S>::new(simd));
    let (run, whole_runs) = (NORM_RUN * size, row.len() - row.len() % (NORM_RUN * size));
    // With a constant length, a run's loop is unrolled and needs no checks of bounds.
    macro_rules! add_run {
        ($start:expr, $len:expr) => {
            let (row, center) = (&row[$start..][..$len], &center[$start..][..$len]);
            for (at, out) in out[$start..][..$len].chunks_exact_mut(size).enumerate() {
                let offset = load::<T, S>(simd, row, at) - load::<T, S>(simd, center, at);
                peak.see(offset.to_bytes());
                norm.add(offset);
                offset.to_bytes().store_slice(out);
            }
            norm.end_run();
        };
    }
    for start in (0..whole_runs).step_by(run) {
        add_run!(start, run);
    }
    add_run!(whole_runs, row.len() - whole_runs);
    let peak = peak.magnitude();
    if peak == 0
        || if size_of::<T>() == 4 { TAME.contains(&peak) } else { peak < T::INFINITE_MAGNITUDE }
    {
        return Some(Scale { unit: 1.0, squared_norm: norm.total(), squared_error: 0.0 });
    }
    if size_of::<T>() == 8 {
        // An offset that overflows is infinite, and its distances are then taken from differences.
        let largest = magnitude::<T, S>(simd, row).max(magnitude::<T, S>(simd, center));
        let scale = Scale { unit: 1.0, squared_norm: f64::INFINITY, squared_error: 0.0 };
        return (largest < T::INFINITE_MAGNITUDE).then_some(scale);
    }
    let unit = if peak < T::INFINITE_MAGNITUDE {
        // The offsets are right as they are, and a power of two changes none of their bits.
        let exponent = ((peak >> 23) as i32 - 127).clamp(-126, 126);
        for vector in out.chunks_exact_mut(size) {
            let scaled = load::<T, S>(simd, vector, 0) * T::from_f64(2_f64.powi(-exponent));
            scaled.to_bytes().store_slice(vector);
        }
        2_f64.powi(exponent)
    } else {
        scaled_offsets::<T, S>(simd, row, center, out)?
    };
    let mut norm = SquaredNorm::<T, S>::new(simd);
    for run in out.chunks(NORM_RUN * size) {
        for vector in run.chunks_exact(size) {
            norm.add(load::<T, S>(simd, vector, 0));
        }
        norm.end_run();
    }
    Some(Scale { unit, squared_norm: norm.total(), squared_error: 0.0 })
}

/// Fills `out` with `row - center` as tame `f32` values, and returns their unit.
#[inline(always)]
fn offsets_as_f32<T: Float, S: Simd>(
    simd: S,
    row: &[u8],
    center: &[u8],
    out: &mut [u8],
) -> Option<f64> {
    if size_of::<T>() == 4 {
        return Some(offsets::<T, S>(simd, row, center, out)?.unit);
    }
    scaled_offsets::<T, S>(simd, row, center, out)
}

/// The general way, through `f64`, with the largest offset brought near 1.
#[inline(always)]
fn scaled_offsets<T: Float, S: Simd>(
    simd: S,
    row: &[u8],
    center: &[u8],
    out: &mut [u8],
) -> Option<f64> {
    if magnitude::<T, S>(simd, row).max(magnitude::<T, S>(simd, center)) >= T::INFINITE_MAGNITUDE {
        return None;
    }
    let value = |bytes: &[u8]| bytemuck::pod_read_unaligned::<T>(bytes).into();
    let pairs = row.chunks_exact(size_of::<T>()).zip(center.chunks_exact(size_of::<T>()));
    // Halved, so that not even those of float64 overflow.
    let halves = pairs.map(|(row, center)| -> f64 { value(row) * 0.5 - value(center) * 0.5 });
    let largest = halves.clone().fold(0, |most, half| half.abs().to_bits().max(most));
    let exponent = ((largest >> 52) as i32 - 1023).clamp(-1000, 1000);
    let factor = 2_f64.powi(-exponent);
    for (out, half) in out.as_chunks_mut::<4>().0.iter_mut().zip(halves) {
        *out = ((half * factor) as f32).to_ne_bytes();
    }
    Some(2.0 / factor)
}

/// Vectors whose squares are added in their own precision.
const NORM_RUN: usize = 8;

/// A sum of squares that is within `NORM_RUN` roundings of the truth.
struct SquaredNorm<T: Float, S: Simd> {
    zero: Vector<T, S>,
    run: Vector<T, S>,
    total: [S::f64s; 2],
}

impl<T: Float, S: Simd> SquaredNorm<T, S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        let zero = Vector::<T, S>::splat(simd, T::default());
        Self { zero, run: zero, total: [S::f64s::splat(simd, 0.0); 2] }
    }

    #[inline(always)]
    fn add(&mut self, values: Vector<T, S>) {
        self.run = values.mul_add(values, self.run);
    }

    #[inline(always)]
    fn end_run(&mut self) {
        let [low, high] = T::offsets::<S>(self.run, self.zero);
        (self.total, self.run) = ([self.total[0] + low, self.total[1] + high], self.zero);
    }

    #[inline(always)]
    fn total(&self) -> f64 {
        (self.total[0] + self.total[1]).reduce_sum()
    }
}

/// Rounds tame floats of this `unit`. Each 32-bit lane of `out` gets that lane of two vectors.
#[inline(always)]
fn round<S: Simd>(simd: S, floats: &[u8], unit: f64, out: &mut [u8]) -> Scale {
    let (size, zero) = (S::u8s::LEN, S::f32s::splat(simd, 0.0));
    debug_assert_eq!(floats.len(), 2 * out.len());
    let (mut heaviest, mut peak) = (zero, Peak::<f32, S>::new(simd));
    for run in floats.chunks(2 * RUN * size) {
        let mut squares = [zero; 2];
        for pair in run.chunks_exact(2 * size) {
            for (half, squares) in squares.iter_mut().enumerate() {
                let values = load::<f32, S>(simd, pair, half);
                peak.see(values.to_bytes());
                *squares = values.mul_add(values, *squares);
            }
        }
        heaviest = heaviest.max(squares[0] + squares[1]);
    }
    if peak.magnitude() == 0 {
        out.fill(0);
        return Scale { unit: 0.0, squared_norm: 0.0, squared_error: 0.0 };
    }
    let scale = (RUN_NORM / heaviest.reduce_max().sqrt())
        .min(LARGEST_INTEGER / f32::from_bits(peak.magnitude()));
    let (mut errors, mut norms) = ([zero; 2], zero);
    for (run, out) in floats.chunks(2 * RUN * size).zip(out.chunks_mut(RUN * size)) {
        let mut norm = S::i32s::splat(simd, 0);
        for (pair, out) in run.chunks_exact(2 * size).zip(out.chunks_exact_mut(size)) {
            let mut bits = [S::u32s::splat(simd, 0); 2];
            for half in 0..2 {
                let values = load::<f32, S>(simd, pair, half);
                let shifted = values.mul_add(scale, ROUNDER);
                let error = values.mul_sub(scale, shifted - ROUNDER);
                (bits[half], errors[half]) =
                    (shifted.bitcast(), error.mul_add(error, errors[half]));
            }
            let packed: S::i16s = ((bits[0] & 0xffff) | (bits[1] << 16)).bitcast();
            norm += packed.pairwise_dot_product(packed);
            packed.to_bytes().store_slice(out);
        }
        norms += norm.to_float::<S::f32s>();
    }
    let squared_norm = f64::from(norms.reduce_sum());
    // The margins cover every float rounding and underflow on the way, many times over.
    let error = f64::from((errors[0] + errors[1]).reduce_sum()).sqrt() * 1.001
        + squared_norm.sqrt() * 1e-6
        + 1e-6;
    Scale { unit: unit / f64::from(scale), squared_norm, squared_error: error * error }
}
