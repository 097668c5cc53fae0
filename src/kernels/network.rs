//! A sorting network for any number of rows, run on every lane at once.
//!
//! ```text
//! sort each run of 16 rows
//! merge neighbouring runs, then neighbouring pairs of runs, and so on
//! skip every step that cannot move a key across a cut
//! ```
//!
//! Runs of 16 rows are sorted in registers by Batcher's odd-even network, and then merged as in a
//! bitonic sort. Up to four levels of a merge only connect 16 evenly spaced rows, so those are
//! loaded once, taken through all four levels and stored. A loop over single comparators would
//! spend its time on loads and stores. Every comparator sends the lower key to the lower row, so
//! padding with infinity stays at the end, and work on padding alone is left out of the plan.

use fearless_simd::prelude::*;

use super::convert::Peak;
use super::float::vector_at;
use super::keys::Keys;
use super::prefetch::Prefetcher;

/// Rows that are held in registers at once.
const RUN: usize = 16;

/// Up to this many rows, there is a network of its own for every fourth count.
const FEW: usize = 28;

/// Vector operations for each row of a run and of a merge, by which prefetching is paced.
const SORT_OPERATIONS: usize = 10;
const JOIN_OPERATIONS: usize = 8;

/// In place of a constant stride: the stage's own.
const ANY: usize = 0;

/// A few levels of a merge, on `blocks` neighbouring blocks of `radix * stride` rows.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Stage {
    start: usize,
    blocks: usize,
    radix: usize,
    stride: usize,
    /// For a merge's first stage, whose block is two sorted halves: how many of its `stride`
    /// groups hold more than padding in their upper half. `None` for a bitonic block.
    joining: Option<usize>,
}

pub(crate) struct Network {
    rows: usize,
    stages: Vec<Stage>,
    /// Whether only the middle is wanted, of rows so few that [`middle_of_few`] serves.
    is_small_median: bool,
}

impl Network {
    /// With `cuts`, it only ensures that the keys between the two are those that sort there.
    pub fn new(rows: usize, cuts: Option<[usize; 2]>) -> Self {
        let is_small_median = rows <= FEW && cuts == Some([(rows - 1) / 2, rows / 2 + 1]);
        let mut network = Self { rows, stages: Vec::new(), is_small_median };
        network.plan_sort(0, network.padded_rows(), cuts);
        network
    }

    /// The length of the buffer that [`Self::run`] needs, filled with [`Keys::last`] at first.
    pub fn padded_rows(&self) -> usize {
        self.rows.next_power_of_two().max(RUN)
    }

    fn plan_sort(&mut self, start: usize, size: usize, cuts: Option<[usize; 2]>) {
        if size <= RUN {
            return;
        }
        let middle = start + size / 2;
        self.plan_sort(start, size / 2, None);
        if middle < self.rows {
            self.plan_sort(middle, size / 2, None);
            self.plan_merge(start, size, Some(self.rows - middle), cuts);
        }
    }

    fn plan_merge(
        &mut self,
        start: usize,
        size: usize,
        upper_rows: Option<usize>,
        cuts: Option<[usize; 2]>,
    ) {
        let end = self.rows.min(start + size);
        let inside = |cut: &usize| start < *cut && *cut < end;
        if end <= start + 1 || cuts.is_some_and(|cuts| !cuts.iter().any(inside)) {
            return;
        }
        let size = (end - start).next_power_of_two();
        // Sixteen rows a multiple of 4 KiB apart would not fit in one set of the L1 cache.
        let radix = if size >= 64 * RUN { RUN / 2 } else { size.min(RUN) };
        let stride = size / radix;
        let joining = upper_rows.map(|rows| rows.min(stride));
        let stage = Stage { start, blocks: 1, radix, stride, joining };
        match self.stages.last_mut() {
            Some(last)
                if joining.is_none()
                    && last.start + last.blocks * size == start
                    && (last.radix, last.stride, last.joining) == (radix, stride, joining) =>
            {
                last.blocks += 1;
            }
            _ => self.stages.push(stage),
        }
        for part in 0..radix {
            self.plan_merge(start + part * stride, stride, None, cuts);
        }
    }

    /// Leaves in `keys` the sorted keys of the vectors at `column` of the `rows`.
    #[inline(always)]
    pub fn run<K: Keys, S: Simd>(
        &self,
        simd: S,
        rows: &[&[u8]],
        column: usize,
        keys: &mut [S::u8s],
        peak: &mut Peak<K, S>,
        ahead: &mut Prefetcher,
    ) {
        debug_assert!(rows.len() == self.rows && keys.len() == self.padded_rows());
        macro_rules! by_count {
            ($($N:literal)+) => {
                $(if rows.len() <= $N {
                    ahead.advance(SORT_OPERATIONS * $N);
                    return middle_of_few::<K, S, $N>(simd, rows, column, keys, peak);
                })+
            };
        }
        if self.is_small_median {
            by_count!(4 8 12 16 20 24 28);
        }
        if (RUN + 1..=FEW).contains(&rows.len()) {
            ahead.advance(SORT_OPERATIONS * rows.len());
            return match rows.len() {
                ..=20 => sort_run::<K, S, 20>(simd, rows, column, keys, peak),
                21..=24 => sort_run::<K, S, 24>(simd, rows, column, keys, peak),
                _ => sort_run::<K, S, FEW>(simd, rows, column, keys, peak),
            };
        }
        let (runs, rest) = rows.as_chunks::<RUN>();
        for (run, keys) in runs.iter().zip(keys.chunks_exact_mut(RUN)) {
            sort_run::<K, S, RUN>(simd, run, column, keys, peak);
            ahead.advance(SORT_OPERATIONS * RUN);
        }
        let last = &mut keys[runs.len() * RUN..];
        match rest.len() {
            0 => {}
            1..=4 => sort_run::<K, S, 4>(simd, rest, column, last, peak),
            5..=8 => sort_run::<K, S, 8>(simd, rest, column, last, peak),
            9..=12 => sort_run::<K, S, 12>(simd, rest, column, last, peak),
            _ => sort_run::<K, S, RUN>(simd, rest, column, last, peak),
        }
        ahead.advance(SORT_OPERATIONS * rest.len());
        for stage in &self.stages {
            // With a constant stride, addresses cost nothing and bounds are checked once.
            macro_rules! by_shape {
                ($stage:ident, $(($radix:pat, $stride:pat) => $N:literal $STRIDE:tt),+) => {
                    match (stage.radix, stage.stride) {
                        $(($radix, $stride) => $stage::<K, S, $N, $STRIDE>(stage, keys),)+
                    }
                };
            }
            if stage.joining.is_some() {
                by_shape!(join,
                    (_, 2) => 16 2, (_, 4) => 16 4, (_, 8) => 16 8, (_, 16) => 16 16,
                    (_, 32) => 16 32, (_, 128) => 8 128, (_, _) => 8 ANY);
                ahead.advance(JOIN_OPERATIONS * stage.radix * stage.stride);
            } else {
                by_shape!(clean,
                    (2, _) => 2 1, (4, _) => 4 1, (8, 1) => 8 1, (8, _) => 8 ANY,
                    (_, 1) => 16 1, (_, 2) => 16 2, (_, 4) => 16 4, (_, 8) => 16 8,
                    (_, 16) => 16 16, (_, _) => 16 32);
            }
        }
    }
}

/// Repeats `$body` for each row in registers. LLVM does not always unroll a loop of this size,
/// and one index that is not a constant moves the whole array to memory.
macro_rules! each_row {
    ($row:ident < $count:expr, $body:block) => {
        each_row!(@ $row, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27)
    };
    (@ $row:ident, $count:expr, $body:block, $($index:literal)+) => {
        $(if const { $index < $count } {
            let $row: usize = std::convert::identity($index);
            $body
        })+
    };
}

/// Compares row `i` with row `i + gap` wherever `connects(i)`.
#[inline(always)]
fn level<K: Keys, S: Simd, const N: usize>(
    rows: &mut [S::u8s; N],
    gap: usize,
    connects: impl Fn(usize) -> bool,
) {
    each_row!(i < N, {
        if i + gap < N && connects(i) {
            [rows[i], rows[i + gap]] = K::order::<S>(rows[i], rows[i + gap]);
        }
    });
}

/// Batcher's odd-even merge of each two neighbouring sorted runs of `run` rows.
#[inline(always)]
fn merge_runs<K: Keys, S: Simd, const N: usize>(rows: &mut [S::u8s; N], run: usize) {
    level::<K, S, N>(rows, run, |i| i & run == 0);
    let connects = |gap| move |i: usize| gap < run && i & gap != 0 && (i ^ (i + gap)) < 2 * run;
    level::<K, S, N>(rows, 8, connects(8));
    level::<K, S, N>(rows, 4, connects(4));
    level::<K, S, N>(rows, 2, connects(2));
    level::<K, S, N>(rows, 1, connects(1));
}

/// Merges runs until one holds all the rows.
#[inline(always)]
fn sort_rows<K: Keys, S: Simd, const N: usize>(rows: &mut [S::u8s; N]) {
    each_row!(power < N.next_power_of_two().ilog2() as usize, {
        merge_runs::<K, S, N>(rows, 1 << power);
    });
}

#[inline(always)]
fn sort_run<K: Keys, S: Simd, const N: usize>(
    simd: S,
    run: &[&[u8]],
    column: usize,
    keys: &mut [S::u8s],
    peak: &mut Peak<K, S>,
) {
    let mut rows = [K::last(simd); N];
    each_row!(i < N, {
        if let Some(row) = run.get(i) {
            let values = vector_at(simd, row, column);
            if !K::sorts_flaws::<S>() {
                peak.see(values);
            }
            rows[i] = K::toggle::<S>(values);
        }
    });
    sort_rows::<K, S, N>(&mut rows);
    let keys = &mut keys[..N];
    each_row!(i < N, { keys[i] = rows[i] });
    if K::sorts_flaws::<S>() {
        peak.see(K::toggle::<S>(keys[0]));
        peak.see(K::toggle::<S>(keys[run.len() - 1]));
    }
}

/// Leaves the middle one or two of up to `N` rows in their places among `keys`.
///
/// Padding at both ends keeps the middle where it is for `N` rows. So the compiler knows which two
/// results are used, and drops every comparator, or half of one, that does not lead to them.
#[inline(always)]
fn middle_of_few<K: Keys, S: Simd, const N: usize>(
    simd: S,
    few: &[&[u8]],
    column: usize,
    keys: &mut [S::u8s],
    peak: &mut Peak<K, S>,
) {
    let count = few.len();
    assert!(N - 4 < count && count <= N);
    let mut rows = [K::last(simd); N];
    each_row!(i < N, {
        if i < count {
            let values = vector_at(simd, few[i], column);
            peak.see(values);
            rows[i] = K::toggle::<S>(values);
        } else if i == N - 2 {
            rows[i] = K::first(simd);
        }
    });
    sort_rows::<K, S, N>(&mut rows);
    keys[count / 2] = rows[N / 2];
    keys[(count - 1) / 2] = rows[N / 2 - 1];
}

/// The first levels of a bitonic merge, which pairs the lower half with the upper one reversed.
/// Each group is then two sorted runs, and the odd-even merge joins those in fewer comparators.
#[inline(always)]
fn join<K: Keys, S: Simd, const N: usize, const STRIDE: usize>(stage: &Stage, keys: &mut [S::u8s]) {
    let stride = if STRIDE == ANY { stage.stride } else { STRIDE };
    let block = &mut keys[stage.start..][..N * stride];
    for group in 0..stage.joining.unwrap_or(0).min(stride) {
        let at = |i: usize| i * stride + if i < N / 2 { stride - 1 - group } else { group };
        let mut rows = [block[0]; N];
        each_row!(i < N, { rows[i] = block[at(i)] });
        merge_runs::<K, S, N>(&mut rows, N / 2);
        each_row!(i < N, { block[at(i)] = rows[i] });
    }
}

/// Later levels of a bitonic merge.
#[inline(always)]
fn clean<K: Keys, S: Simd, const N: usize, const STRIDE: usize>(
    stage: &Stage,
    keys: &mut [S::u8s],
) {
    let stride = if STRIDE == ANY { stage.stride } else { STRIDE };
    for block in keys[stage.start..][..stage.blocks * N * stride].chunks_exact_mut(N * stride) {
        for group in 0..stride {
            let mut rows = [block[0]; N];
            each_row!(i < N, { rows[i] = block[i * stride + group] });
            level::<K, S, N>(&mut rows, 8, |i| i & 8 == 0);
            level::<K, S, N>(&mut rows, 4, |i| i & 4 == 0);
            level::<K, S, N>(&mut rows, 2, |i| i & 2 == 0);
            level::<K, S, N>(&mut rows, 1, |i| i & 1 == 0);
            each_row!(i < N, { block[i * stride + group] = rows[i] });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::{InstructionSet, with_simd};

    /// Runs the network on columns of zeros and ones, where `bit(column, row)` gives each value,
    /// and checks the zeros between the cuts, or in every row without cuts.
    fn check_bits<S: Simd>(
        simd: S,
        rows: usize,
        cuts: Option<[usize; 2]>,
        columns: usize,
        bit: impl Fn(usize, usize) -> bool,
    ) {
        let (network, lanes) = (Network::new(rows, cuts), S::f32s::LEN);
        let columns = columns.next_multiple_of(lanes);
        let values = |row| (0..columns).map(|column| f32::from(bit(column, row))).collect();
        let values: Vec<Vec<f32>> = (0..rows).map(values).collect();
        let tile: Vec<&[u8]> = values.iter().map(|row| bytemuck::cast_slice(row)).collect();
        let mut keys = vec![f32::last(simd); network.padded_rows()];
        let each_row = || (0..rows).map(|row| [row, row + 1]).collect();
        let kept: Vec<[usize; 2]> = cuts.map_or_else(each_row, |cuts| vec![cuts]);
        for vector in 0..columns / lanes {
            let (peak, ahead) = (&mut Peak::<f32, S>::new(simd), &mut Prefetcher::default());
            simd.vectorize(
                #[inline(always)]
                || network.run::<f32, S>(simd, &tile, vector, &mut keys, peak, ahead),
            );
            for lane in 0..lanes {
                let zeros = values.iter().filter(|row| row[vector * lanes + lane] == 0.0).count();
                for [start, end] in kept.iter().copied() {
                    let is_zero = |key: &&S::u8s| key.bitcast::<S::f32s>()[lane] == 0.0;
                    let found = keys[start..end].iter().filter(is_zero).count();
                    assert_eq!(found, zeros.clamp(start, end) - start, "{rows} rows, from {start}");
                }
            }
        }
    }

    /// A network that sorts every input of zeros and ones sorts every input.
    #[test]
    fn sorts_all_zero_one_inputs() {
        for set in InstructionSet::available() {
            for rows in 1..=20 {
                let bit = |column: usize, row: usize| column >> row & 1 == 1;
                with_simd!(set, |simd| check_bits(simd, rows, None, 1 << rows, bit));
                let middle = Some([(rows - 1) / 2, rows / 2 + 1]);
                with_simd!(set, |simd| check_bits(simd, rows, middle, 1 << rows, bit));
            }
        }
    }

    /// Given sorted halves, a merge only has one zero-one input for each two counts of zeros.
    /// With the test above, this proves each larger network by induction, pruned ones included.
    #[test]
    fn merges_all_zero_one_halves() {
        let set = InstructionSet::available().pop().unwrap();
        for rows in (17..=130_usize).chain([255, 256, 257]) {
            let half = rows.next_power_of_two() / 2;
            let bit = |column: usize, row: usize| match row.checked_sub(half) {
                None => row >= column % (half + 1),
                Some(upper_row) => upper_row >= column / (half + 1),
            };
            for trim in [None, Some(1), Some(rows / 4), Some((rows - 1) / 2)] {
                let (cuts, columns) = (trim.map(|t| [t, rows - t]), (half + 1) * (rows - half + 1));
                with_simd!(set, |simd| check_bits(simd, rows, cuts, columns, bit));
            }
        }
    }
}
