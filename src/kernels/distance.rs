//! Squared distances between the rows of a tile, from differences.
//!
//! ```text
//! for each block of R x C pairs, with its sums in registers:
//!     sum[a][b] += (a - b)^2, in f32 unless a row is huge or tiny
//!     if a sum is so small that squares may have underflowed: take it again in f64
//! ```
//!
//! Differences need no centre and no packing. So they serve a few rows, or a few points, where
//! memory sets the pace; [`super::pairs`] serves many.

use std::marker::PhantomData;

use fearless_simd::prelude::*;

use super::float::{Float, Vector, load};
use super::prefetch::Prefetcher;

/// A lane adds up at most this many squares before it is flushed to `f64`. The worst rounding
/// error in `f32` is then (128 + 7) * 2^-24, under 1e-5.
pub(crate) const MAX_VECTORS: usize = 128;

/// `f32` rows whose magnitude is outside 2^-40..2^55, and not zero, are measured in `f64`.
const TAME: std::ops::Range<u32> = (127 - 40) << 23..(127 + 55) << 23;

/// An `f32` sum below this may have lost squares to underflow.
const SUSPECT_BELOW: f64 = 1e-33;

/// Vectors between two reports to the prefetcher.
const PACED_VECTORS: usize = 16;

/// Enough for a block of 4 x 4 sums; 16 registers take 4 x 2.
pub(super) const fn has_32_registers<S: Simd>() -> bool {
    S::u8s::LEN == 64 || cfg!(target_arch = "aarch64")
}

/// Rows of equally many whole vectors, with the magnitude of each.
pub(crate) struct TileRows<'a> {
    pub rows: Vec<&'a [u8]>,
    pub magnitudes: &'a [u32],
}

/// A row's slot in the tile, and its index on its side of the result.
#[derive(Clone, Copy)]
struct Member {
    slot: usize,
    index: usize,
}

/// The rows on one side of the result, split by the arithmetic that they need.
#[derive(Default)]
struct Side {
    tame: Vec<Member>,
    wild: Vec<Member>,
}

impl Side {
    fn split<T: Float>(&mut self, slots: &[usize], magnitudes: &[u32]) {
        self.tame.clear();
        self.wild.clear();
        for (index, &slot) in slots.iter().enumerate() {
            let magnitude = magnitudes[slot];
            let tame = size_of::<T>() == 8 || magnitude == 0 || TAME.contains(&magnitude);
            if tame { &mut self.tame } else { &mut self.wild }.push(Member { slot, index });
        }
    }
}

/// Working memory that is kept from tile to tile.
#[derive(Default)]
pub(crate) struct DistanceKernel {
    left: Side,
    right: Side,
    twins: Vec<usize>,
}

impl DistanceKernel {
    /// Adds the distance from each of `left` to each of `right` to `totals`, which has a row for
    /// each of `left`. Without `right` it takes `left` against itself, and adds each pair to just
    /// one of its two places.
    pub fn add<T: Float, S: Simd>(
        &mut self,
        simd: S,
        tile: &TileRows,
        left: &[usize],
        right: Option<&[usize]>,
        totals: &mut [f64],
        ahead: &mut Prefetcher,
    ) {
        self.left.split::<T>(left, tile.magnitudes);
        self.twins.clear();
        self.twins.extend(0..tile.magnitudes.len());
        let columns = right.unwrap_or(left).len();
        let mut job = Job::<T, S> {
            simd,
            tile,
            stored: PhantomData,
            totals,
            columns,
            twins: &mut self.twins,
            ahead,
        };
        let (left, within) = (&self.left, right.is_none());
        let right = right.map_or(left, |slots| {
            self.right.split::<T>(slots, tile.magnitudes);
            &self.right
        });
        job.sweep::<T>(&left.tame, &right.tame, within);
        job.sweep::<f64>(&left.wild, &right.wild, within);
        job.sweep::<f64>(&left.tame, &right.wild, false);
        if !within {
            job.sweep::<f64>(&left.wild, &right.tame, false);
        }
    }
}

struct Job<'a, 'data, T: Float, S: Simd> {
    simd: S,
    tile: &'a TileRows<'a>,
    stored: PhantomData<T>,
    totals: &'a mut [f64],
    columns: usize,
    /// Slots with the same entry are known to be equal in this tile.
    twins: &'a mut [usize],
    ahead: &'a mut Prefetcher<'data>,
}

impl<T: Float, S: Simd> Job<'_, '_, T, S> {
    /// Measures in the arithmetic `A`, with blocks that fill the registers.
    fn sweep<A: Float>(&mut self, left: &[Member], right: &[Member], triangle: bool) {
        if left.is_empty() || right.is_empty() {
        } else if right.len() > 2 && const { has_32_registers::<S>() } {
            self.sweep_blocks::<A, 4, 4>(left, right, triangle);
        } else {
            self.sweep_blocks::<A, 4, 2>(left, right, triangle);
        }
    }

    fn sweep_blocks<A: Float, const R: usize, const C: usize>(
        &mut self,
        left: &[Member],
        right: &[Member],
        triangle: bool,
    ) {
        self.simd.vectorize(
            #[inline(always)]
            || {
                for (block, a) in left.chunks(R).enumerate() {
                    for b in right[if triangle { block * R } else { 0 }..].chunks(C) {
                        let sums = self.block::<A, R, C>(a, b);
                        self.flush::<A, C>(a, b, &sums, triangle);
                    }
                }
            },
        );
    }

    /// The distances of `a` to `b`, `C` to a row. A short block repeats its last member.
    #[inline(always)]
    fn block<A: Float, const R: usize, const C: usize>(
        &mut self,
        a: &[Member],
        b: &[Member],
    ) -> [A; 16] {
        let (simd, size, rows) = (self.simd, S::u8s::LEN, &self.tile.rows);
        let (mut a_rows, mut b_rows) = ([rows[0]; R], [rows[0]; C]);
        for (i, row) in a_rows.iter_mut().enumerate() {
            *row = &rows[a[i.min(a.len() - 1)].slot][..rows[0].len()];
        }
        for (j, row) in b_rows.iter_mut().enumerate() {
            *row = &rows[b[j.min(b.len() - 1)].slot][..rows[0].len()];
        }
        let zero = Vector::<A, S>::splat(simd, A::default());
        let mut sums = [zero; 16];
        let len = rows[0].len() / size;
        debug_assert!(len <= MAX_VECTORS);
        for start in (0..len).step_by(PACED_VECTORS) {
            // A subtraction and a multiply-add for each pair.
            self.ahead.advance(PACED_VECTORS * 2 * R * C);
            let (steps, mut a_rows, mut b_rows) = (PACED_VECTORS.min(len - start), a_rows, b_rows);
            // Cut to one length, the rows need no checks of bounds in the loop.
            for row in &mut a_rows {
                *row = &row[start * size..][..steps * size];
            }
            for row in &mut b_rows {
                *row = &row[start * size..][..steps * size];
            }
            for column in 0..steps {
                for part in 0..size_of::<A>() / size_of::<T>() {
                    let mut a_values = [zero; R];
                    for i in 0..R {
                        a_values[i] = load_as::<T, A, S>(simd, a_rows[i], column, part);
                    }
                    for j in 0..C {
                        let b_values = load_as::<T, A, S>(simd, b_rows[j], column, part);
                        for i in 0..R {
                            let difference = a_values[i] - b_values;
                            sums[i * C + j] = difference.mul_add(difference, sums[i * C + j]);
                        }
                    }
                }
            }
        }
        sum_lanes::<A, S>(sums)
    }

    #[inline(always)]
    fn flush<A: Float, const C: usize>(
        &mut self,
        a: &[Member],
        b: &[Member],
        sums: &[A; 16],
        triangle: bool,
    ) {
        for (a, sums) in a.iter().zip(sums.chunks(C)) {
            for (b, &sum) in b.iter().zip(sums) {
                if triangle && b.index <= a.index {
                    continue;
                }
                let mut sum: f64 = sum.into();
                if size_of::<A>() == 4 && sum < SUSPECT_BELOW {
                    if self.twins[a.slot] == self.twins[b.slot] {
                        continue;
                    }
                    sum = self.remeasure(*a, *b);
                }
                self.totals[a.index * self.columns + b.index] += sum;
            }
        }
    }

    /// A distance that is zero or has underflowed. Remembering equal rows keeps copies cheap.
    #[cold]
    fn remeasure(&mut self, a: Member, b: Member) -> f64 {
        let sum =
            one_distance::<T, S>(self.simd, self.tile.rows[a.slot], self.tile.rows[b.slot], true);
        if sum == 0.0 {
            let twin = self.twins[a.slot].min(self.twins[b.slot]);
            (self.twins[a.slot], self.twins[b.slot]) = (twin, twin);
        }
        sum
    }
}

/// The squared distance between two rows of any finite values, which `may_be_copies`.
#[inline(never)]
pub(super) fn one_distance<T: Float, S: Simd>(
    simd: S,
    a: &[u8],
    b: &[u8],
    may_be_copies: bool,
) -> f64 {
    if may_be_copies && a == b {
        return 0.0;
    }
    simd.vectorize(
        #[inline(always)]
        || {
            let sum = sum_of_squares::<T, T, S>(simd, a, b);
            let is_sound = size_of::<T>() == 8 || (SUSPECT_BELOW..f64::INFINITY).contains(&sum);
            if is_sound { sum } else { sum_of_squares::<T, f64, S>(simd, a, b) }
        },
    )
}

#[inline(always)]
fn sum_of_squares<T: Float, A: Float, S: Simd>(simd: S, a: &[u8], b: &[u8]) -> f64 {
    // Four sums at once hide the latency of each addition.
    let (size, mut sums) = (S::u8s::LEN, [Vector::<A, S>::splat(simd, A::default()); 4]);
    macro_rules! add {
        ($sum:expr, $a:expr, $b:expr, $column:expr) => {
            for part in 0..size_of::<A>() / size_of::<T>() {
                let difference = load_as::<T, A, S>(simd, $a, $column, part)
                    - load_as::<T, A, S>(simd, $b, $column, part);
                $sum = difference.mul_add(difference, $sum);
            }
        };
    }
    let (a, b) = (a.chunks_exact(4 * size), b.chunks_exact(4 * size));
    for column in 0..a.remainder().len() / size {
        add!(sums[0], a.remainder(), b.remainder(), column);
    }
    for (a, b) in a.zip(b) {
        for (column, sum) in sums.iter_mut().enumerate() {
            add!(*sum, a, b, column);
        }
    }
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).reduce_sum().into()
}

/// A row's vector, or its lower or upper half where `A` is the wider type.
#[inline(always)]
fn load_as<T: Float, A: Float, S: Simd>(
    simd: S,
    row: &[u8],
    column: usize,
    part: usize,
) -> Vector<A, S> {
    let values = load::<T, S>(simd, row, column);
    if size_of::<A>() == size_of::<T>() {
        return values.bitcast();
    }
    let (low, high) = values.bitcast::<S::f32s>().widen();
    if part == 0 { low } else { high }.bitcast()
}

/// The sum of each vector's lanes. Each round adds neighbouring lanes and packs two vectors into
/// one. Every sum is added in the same order, so copies of a row get the very same distances.
#[inline(always)]
pub(super) fn sum_lanes<A: Float, S: Simd>(mut vectors: [Vector<A, S>; 16]) -> [A; 16] {
    let lanes = Vector::<A, S>::LEN;
    macro_rules! rounds {
        ($($left:literal)+) => {$(
            if 16 / $left <= lanes {
                for i in 0..$left {
                    let (even, odd) = vectors[2 * i].deinterleave(vectors[2 * i + 1]);
                    vectors[i] = even + odd;
                }
            }
        )+};
    }
    rounds!(8 4 2 1);
    let mut sums = [A::default(); 16];
    for (vector, sums) in vectors.iter().zip(sums.chunks_exact_mut(lanes)) {
        vector.store_slice(sums);
    }
    sums
}
