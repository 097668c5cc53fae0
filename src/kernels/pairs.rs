//! All pairs of a tile's packed rows, by inner products: half the operations of differences.
//!
//! ```text
//! for each block of R x 4 pairs, with its sums in registers:
//!     product  = packed[a] . packed[b]
//!     distance = |a|^2 + |b|^2 - 2 * product
//!     if the pair's distance so far is small beside its lengths so far:
//!         take this tile's distance from the differences of the raw rows instead
//! ```
//!
//! In `f32` a product is within 41 roundings of `|a| |b|`, a squared length within 8 of itself,
//! and centring costs 3 more. So a distance is off by at most 52 roundings of `|a|^2 + |b|^2`,
//! which is under 1e-5 of itself while it is at least [`TRUSTED`] times that sum. The centre thus
//! affects speed alone. The screen's integers are left as they are, and their errors reported.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::distance::{has_32_registers, one_distance, sum_lanes};
use super::float::{Float, Vector, load};
use super::pack::{Packed, RUN};
use super::prefetch::{LINE, Prefetcher, fetch_now};

const TRUSTED: f64 = 1.0 / 3.0;

/// Rows on the right of a block.
const C: usize = 4;

/// Rows on the left that stay in the L2 cache while all rows on the right pass by.
pub(crate) const BAND: usize = 48;

/// Part of the result, for the rows `left` against the later ones of `right`.
pub(crate) struct Patch<'a> {
    pub left: Range<usize>,
    pub right: Range<usize>,
    /// For each row on the left, its squared distances to those on the right.
    pub distances: Vec<&'a mut [f64]>,
    /// Likewise its inner products; empty if they are not wanted.
    pub products: Vec<&'a mut [f64]>,
    /// How many times a pair's distance was small beside its lengths.
    pub cancelled: usize,
}

/// One tile, as the kernel needs it.
pub(crate) struct PairTile<'a> {
    pub packed: &'a Packed,
    /// The rows as they were before packing.
    pub raw: &'a [&'a [u8]],
    /// Each row's squared length over all tiles so far, this one included.
    pub norms_so_far: &'a [f64],
}

/// Adds a tile's share to a patch.
pub(crate) fn add<T: Float, S: Simd, const INTEGERS: bool>(
    simd: S,
    tile: &PairTile,
    patch: &mut Patch,
    ahead: &mut Prefetcher,
) {
    simd.vectorize(
        #[inline(always)]
        || match (INTEGERS, const { has_32_registers::<S>() }) {
            (true, true) => add_blocks::<f32, S, true, 4>(simd, tile, patch, ahead),
            (true, false) => add_blocks::<f32, S, true, 2>(simd, tile, patch, ahead),
            (false, true) => add_blocks::<T, S, false, 4>(simd, tile, patch, ahead),
            (false, false) => add_blocks::<T, S, false, 3>(simd, tile, patch, ahead),
        },
    );
}

#[inline(always)]
fn add_blocks<T: Float, S: Simd, const INTEGERS: bool, const R: usize>(
    simd: S,
    tile: &PairTile,
    patch: &mut Patch,
    ahead: &mut Prefetcher,
) {
    let (left, right) = (patch.left.clone(), patch.right.clone());
    for band in left.clone().step_by(BAND) {
        let first = right.start.max(band);
        for j in (first..right.end).step_by(C) {
            let columns = j..right.end.min(j + C);
            // Many rows outgrow the L2 cache, so the next columns' are fetched meanwhile.
            let next = columns.end..right.end.min(columns.end + C);
            let next = if right.end > 2 * BAND { tile.packed.rows.span(next) } else { &[] };
            let mut next = next.chunks((next.len() / (BAND / R)).next_multiple_of(LINE).max(LINE));
            for i in (band..left.end.min(band + BAND).min(columns.end - 1)).step_by(R) {
                fetch_now(next.next().unwrap_or_default());
                for cells in patch.distances.iter().skip(i - left.start).take(R) {
                    fetch_now(bytemuck::cast_slice(&cells[j - right.start..][..1]));
                }
                let sums = block::<T, S, INTEGERS, R>(simd, tile.packed, i, j, ahead);
                for (a, sums) in (i..left.end.min(i + R)).zip(sums.as_chunks::<C>().0) {
                    flush::<T, S, INTEGERS>(simd, tile, patch, a, &columns, sums);
                }
            }
        }
    }
}

/// The products of `R` rows from `i` on with `C` rows from `j` on.
#[inline(always)]
fn block<T: Float, S: Simd, const INTEGERS: bool, const R: usize>(
    simd: S,
    packed: &Packed,
    i: usize,
    j: usize,
    ahead: &mut Prefetcher,
) -> [T; 16] {
    let (size, zero) = (S::u8s::LEN, Vector::<T, S>::splat(simd, T::default()));
    let mut totals = [zero; 16];
    let len = packed.rows.row(0).len();
    let (mut a, mut b) = ([&[][..]; R], [&[][..]; C]);
    for (at, row) in a.iter_mut().enumerate() {
        *row = packed.rows.row(i + at);
    }
    for (at, row) in b.iter_mut().enumerate() {
        *row = packed.rows.row(j + at);
    }
    let whole_runs = len - len % (RUN * size);
    // With a constant length, a run's loop needs no checks of bounds.
    for start in (0..whole_runs).step_by(RUN * size) {
        ahead.advance(RUN * R * C);
        add_run::<T, S, INTEGERS, R>(simd, a, b, start, RUN, &mut totals);
    }
    if whole_runs < len {
        add_run::<T, S, INTEGERS, R>(
            simd,
            a,
            b,
            whole_runs,
            (len - whole_runs) / size,
            &mut totals,
        );
    }
    sum_lanes::<T, S>(totals)
}

#[inline(always)]
fn add_run<T: Float, S: Simd, const INTEGERS: bool, const R: usize>(
    simd: S,
    mut a: [&[u8]; R],
    mut b: [&[u8]; C],
    start: usize,
    steps: usize,
    totals: &mut [Vector<T, S>; 16],
) {
    debug_assert!(steps <= RUN);
    for row in &mut a {
        *row = &row[start..][..steps * S::u8s::LEN];
    }
    for row in &mut b {
        *row = &row[start..][..steps * S::u8s::LEN];
    }
    let zero = Vector::<T, S>::splat(simd, T::default());
    let mut sums = [zero; 16];
    for step in 0..steps {
        let mut a_values = [zero; R];
        for at in 0..R {
            a_values[at] = load::<T, S>(simd, a[at], step);
        }
        for column in 0..C {
            let b_values = load::<T, S>(simd, b[column], step);
            for at in 0..R {
                let sum = &mut sums[at * C + column];
                *sum = if INTEGERS {
                    let (a, b): (S::i16s, S::i16s) = (a_values[at].bitcast(), b_values.bitcast());
                    (sum.bitcast::<S::i32s>() + a.pairwise_dot_product(b)).bitcast()
                } else {
                    a_values[at].mul_add(b_values, *sum)
                };
            }
        }
    }
    for at in 0..R * C {
        totals[at] += if INTEGERS {
            sums[at].bitcast::<S::i32s>().to_float::<S::f32s>().bitcast()
        } else {
            sums[at]
        };
    }
}

/// Adds row `a`'s pairs with the later rows among `columns`. It is symmetric in each pair, so that
/// copies of a row get the very same distances.
#[inline(always)]
fn flush<T: Float, S: Simd, const INTEGERS: bool>(
    simd: S,
    PairTile { packed, raw, norms_so_far }: &PairTile,
    patch: &mut Patch,
    a: usize,
    columns: &Range<usize>,
    sums: &[T; C],
) {
    let four = |numbers: &[f64]| *numbers[columns.start..].first_chunk::<C>().expect("spare rows");
    let (units, norms, so_far) =
        (four(&packed.units), four(&packed.squared_norms), four(norms_so_far));
    let (unit, norm, own_so_far) = (packed.units[a], packed.squared_norms[a], norms_so_far[a]);
    let (mut products, mut distances) = ([0.0; C], [0.0; C]);
    for at in 0..C {
        products[at] = sums[at].into() * (unit * units[at]);
        distances[at] = (norm + norms[at]) - 2.0 * products[at];
    }
    let is_trusted = |at: usize, total: f64| {
        let total = total + distances[at];
        (total >= TRUSTED * (own_so_far + so_far[at])) & (distances[at] < f64::INFINITY)
    };
    let (row, offset) = (a - patch.left.start, columns.start - patch.right.start);
    let totals = &mut patch.distances[row][offset..];
    if let Some(totals) = totals.first_chunk_mut::<C>().filter(|_| a < columns.start)
        && (0..C).fold(true, |all, at| all & is_trusted(at, totals[at]))
    {
        (0..C).for_each(|at| totals[at] += distances[at]);
        if let Some(totals) = patch.products.get_mut(row) {
            let totals = totals[offset..].first_chunk_mut::<C>().expect("as long as the distances");
            (0..C).for_each(|at| totals[at] += products[at]);
        }
        return;
    }
    for b in columns.start.max(a + 1)..columns.end {
        let at = b - columns.start;
        let (mut distance, mut product) = (distances[at], products[at]);
        let has_cancelled = !is_trusted(at, totals[at]);
        patch.cancelled += usize::from(has_cancelled);
        if has_cancelled && !INTEGERS {
            distance = one_distance::<T, S>(simd, raw[a], raw[b], norm == norms[at]);
            product = (norm + norms[at] - distance) / 2.0;
        }
        totals[at] += distance;
        if let Some(totals) = patch.products.get_mut(row) {
            totals[offset + at] += product;
        }
    }
}
