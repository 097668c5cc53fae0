//! Order statistics of each column: the median, trimmed means, and means around the median.

use fearless_simd::prelude::*;

use super::average::mean;
use super::convert::{Peak, magnitude, widen_vector};
use super::float::{Float, Vector, load};
use super::keys::{Halves, Keys};
use super::network::Network;
use super::prefetch::Prefetcher;
use crate::element::Dtype;
use crate::recipe::Statistic;

/// A statistic, planned for given rows of a tile.
pub(crate) struct OrderKernel {
    /// The rows to sort, and the one that [`Statistic::Held`] holds within them.
    slots: Vec<usize>,
    held: Option<usize>,
    statistic: Statistic,
    network: Network,
}

impl OrderKernel {
    pub fn new(mut slots: Vec<usize>, statistic: Statistic) -> Self {
        let held = slots.pop_if(|_| matches!(statistic, Statistic::Held(_)));
        let rows = slots.len();
        let cuts = match statistic {
            Statistic::Trimmed(trim) | Statistic::Held(trim) => Some([trim, rows - trim]),
            Statistic::NearestMedian(_) => None,
        };
        Self { slots, held, statistic, network: Network::new(rows, cuts) }
    }

    /// The length of the buffer that [`Self::run`] needs, filled with [`Keys::last`] at first.
    pub fn buffer_len(&self) -> usize {
        self.network.padded_rows()
    }

    /// Returns the result's magnitude. If an input is not finite, it returns that input's
    /// instead, and leaves `out` meaningless and `keys` spoilt.
    pub fn run<T: Float, S: Simd>(
        &self,
        simd: S,
        tile: &[&[u8]],
        keys: &mut [S::u8s],
        out: &mut [u8],
        ahead: &mut Prefetcher,
    ) -> u32 {
        let inputs: Vec<&[u8]> = self.slots.iter().map(|&slot| tile[slot]).collect();
        let rows = inputs.len();
        simd.vectorize(
            #[inline(always)]
            || {
                let mut peak = Peak::<T, S>::new(simd);
                for (column, out) in out.chunks_exact_mut(S::u8s::LEN).enumerate() {
                    self.network.run::<T, S>(simd, &inputs, column, keys, &mut peak, ahead);
                    let held = self.held.map(|slot| load::<T, S>(simd, tile[slot], column));
                    self.finish::<T, S>(simd, &mut keys[..rows], held).store_slice(out);
                }
                match peak.magnitude() {
                    unusable if unusable >= T::INFINITE_MAGNITUDE => unusable,
                    _ => magnitude::<T, S>(simd, out),
                }
            },
        )
    }

    /// As [`Self::run`], for rows of 16-bit floats, which are sorted as they are and only then
    /// widened. It returns whether all were finite.
    pub fn run_on_halves<S: Simd>(
        &self,
        simd: S,
        (tile, dtype): (&[&[u8]], Dtype),
        [keys, wide]: &mut [Vec<S::u8s>; 2],
        out: &mut [u8],
        ahead: &mut Prefetcher,
    ) -> bool {
        let inputs: Vec<&[u8]> = self.slots.iter().map(|&slot| tile[slot]).collect();
        let (rows, size) = (inputs.len(), S::u8s::LEN);
        let needed = match self.statistic {
            Statistic::Trimmed(trim) => trim..rows - trim,
            _ => 0..rows,
        };
        let (low, high) = wide[..2 * rows].split_at_mut(rows);
        simd.vectorize(
            #[inline(always)]
            || {
                let mut peak = Peak::<Halves, S>::new(simd);
                for (column, out) in out.chunks_exact_mut(2 * size).enumerate() {
                    self.network.run::<Halves, S>(simd, &inputs, column, keys, &mut peak, ahead);
                    for row in needed.clone() {
                        let wide = widen_vector(simd, dtype, Halves::toggle::<S>(keys[row]));
                        (low[row], high[row]) =
                            (f32::toggle::<S>(wide[0]), f32::toggle::<S>(wide[1]));
                    }
                    self.finish::<f32, S>(simd, low, None).store_slice(&mut out[..size]);
                    self.finish::<f32, S>(simd, high, None).store_slice(&mut out[size..]);
                }
                peak.is_finite(dtype)
            },
        )
    }

    /// The statistic of keys that the network has been through.
    #[inline(always)]
    fn finish<T: Float, S: Simd>(
        &self,
        simd: S,
        keys: &mut [S::u8s],
        held: Option<Vector<T, S>>,
    ) -> S::u8s {
        let kept = match self.statistic {
            Statistic::Trimmed(trim) | Statistic::Held(trim) => &keys[trim..keys.len() - trim],
            Statistic::NearestMedian(count) => keep_nearest_median::<T, S>(keys, count),
        };
        if let Some(held) = held {
            let [mut low, mut high] = [kept[0]; 2];
            for &key in kept {
                (low, high) = (T::order::<S>(low, key)[0], T::order::<S>(high, key)[1]);
            }
            let raised = T::order::<S>(T::toggle::<S>(held.to_bytes()), low)[1];
            return T::toggle::<S>(T::order::<S>(raised, high)[0]);
        }
        if let [only] = kept {
            return T::toggle::<S>(*only);
        }
        if let [low, high] = *kept {
            // Halving a sum rounds no more than the wider mean below does.
            let sum = value_of::<T, S>(low) + value_of::<T, S>(high);
            if sum.is_finite().all_true() {
                return (sum * T::from_f64(0.5)).to_bytes();
            }
        }
        let [mean] = mean::<T, S, 1>(
            simd,
            kept.len(),
            (kept.len() as f64, true),
            #[inline(always)]
            |index| ([value_of::<T, S>(kept[index])], 1.0),
        );
        mean.to_bytes()
    }
}

#[inline(always)]
fn value_of<T: Float, S: Simd>(key: S::u8s) -> Vector<T, S> {
    Bytes::from_bytes(T::toggle::<S>(key))
}

/// Moves the `count` keys nearest the median to the front of `sorted`.
///
/// They are a window of the sorted keys. It slides up by one whenever the key just above it is
/// nearer than its lowest, so slot `i` ends up with one of the keys `i`, `i + count`, ...
#[inline(always)]
fn keep_nearest_median<T: Float, S: Simd>(sorted: &mut [S::u8s], count: usize) -> &[S::u8s] {
    let rows = sorted.len();
    // Measuring from the two middle values is measuring from their midpoint, without rounding it.
    let lower_middle = value_of::<T, S>(sorted[(rows - 1) / 2]);
    let upper_middle = value_of::<T, S>(sorted[rows / 2]);
    for slot in 0..count.min(rows - count) {
        let mut kept = value_of::<T, S>(sorted[slot]);
        let mut lowest = slot;
        while lowest + count < rows {
            let low = value_of::<T, S>(sorted[lowest]);
            let high = value_of::<T, S>(sorted[lowest + count]);
            let (above, below) = (high - upper_middle, lower_middle - low);
            let mut slides = above.simd_lt(below);
            let tied = above.simd_eq(below);
            if tied.any_true() {
                // Rounding can make a tie, but never reverse an order.
                let above_error = rounding_error::<T, S>(high, upper_middle);
                slides |= tied & above_error.simd_lt(rounding_error::<T, S>(lower_middle, low));
            }
            kept = slides.select(high, kept);
            lowest += count;
        }
        sorted[slot] = T::toggle::<S>(kept.to_bytes());
    }
    &sorted[..count]
}

/// What `a - b` lacks of the exact difference (Knuth's two-sum).
#[inline(always)]
fn rounding_error<T: Float, S: Simd>(a: Vector<T, S>, b: Vector<T, S>) -> Vector<T, S> {
    let difference = a - b;
    let b_part = a - difference;
    (a - (difference + b_part)) + (b_part - b)
}
