//! The passes that multiply every two rows: for distances, a Gram matrix, or the screen.
//!
//! A few rows are shared out by columns, and each task has a small result of its own. Many rows
//! have one result: a few tiles are packed, and then each thread adds them to its own patches of
//! it. Either way the data is read once, and each sum is made in an order that the shape fixes.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fearless_simd::Simd;

use super::loader::{Flaws, Span};
use super::program::Slots;
use super::sweep::{Access, Visit, Visitor, sweep};
use super::{Passes, Source};
use crate::error::{Error, Result, require, try_zeroed};
use crate::kernels::distance::TileRows;
use crate::kernels::float::Float;
use crate::kernels::pack::{Packed, Rows};
use crate::kernels::pairs::{self, BAND, PairTile, Patch};
use crate::kernels::prefetch::Prefetcher;
use crate::recipe::Recipe;
use crate::runtime::Runtime;

/// Up to this many pairs, each task has its own result.
const FEW_CELLS: usize = 400 * 400;

/// Rows on the right of a patch.
const PATCH_COLUMNS: usize = 4 * BAND;

/// A centre is given up once it has failed a quarter of the pairs in one part in so many of the columns.
const POOR_PART: usize = 20;

/// Which numbers a pass gives, as [`crate::Measure`] lays them out.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wanted {
    Distances,
    Gram,
    Screen,
}

/// Without a `center`, it takes the median of a few rows. If attackers have made those, it starts
/// again with the median of all, which costs a sort.
pub(super) fn measure(
    passes: &Passes,
    rows: &[Recipe],
    leading: usize,
    center: Option<&Recipe>,
    wanted: Wanted,
) -> Result<Vec<f64>> {
    let n = rows.len();
    require!((1..=n).contains(&leading), "cannot measure {leading} rows of {n}");
    if center.is_none() {
        let count = match n {
            ..16 => n.min(3),
            16..200 => 5,
            _ => 11,
        };
        let spread = (0..count).map(|at| rows[(2 * at + 1) * n / (2 * count)].clone());
        let patience = passes.columns() / POOR_PART;
        if let Some(sums) =
            about(passes, rows, leading, &Recipe::median(spread.collect()), wanted, patience)?
        {
            return Ok(sums);
        }
    }
    let center = center.cloned().unwrap_or_else(|| Recipe::median(rows.into()));
    Ok(about(passes, rows, leading, &center, wanted, usize::MAX)?.expect("it has endless patience"))
}

/// `None` if the centre is poor in more than `patience` columns.
fn about(
    passes: &Passes,
    rows: &[Recipe],
    leading: usize,
    center: &Recipe,
    wanted: Wanted,
    patience: usize,
) -> Result<Option<Vec<f64>>> {
    let (n, flaws) = (rows.len(), Flaws::default());
    let slots = Slots::new(&passes.runtime, rows.iter().chain([center]))?;
    let shared = (leading * n > FEW_CELLS)
        .then(|| Sums::new(leading, n, wanted).map(Mutex::new))
        .transpose()?;
    let multiplier = Multiplier {
        slots: slots.of_all(rows)?,
        leading,
        center: slots.of(center),
        wanted,
        shared,
        idle: Mutex::default(),
        patience,
        poor_columns: AtomicUsize::new(0),
    };
    let swept = sweep(passes, &slots, &multiplier, &flaws);
    if multiplier.check_center().is_err() {
        return Ok(None);
    }
    let own = swept?.sums;
    flaws.into_result()?;
    let shared = multiplier.shared.map(|sums| sums.into_inner().expect("no holder panics"));
    own.or(shared).expect("the sums are in one place").finish(&passes.runtime, wanted).map(Some)
}

/// The upper triangles of the result's matrices, and what is known of each row.
struct Sums {
    /// The rows of each matrix, and its columns.
    leading: usize,
    n: usize,
    matrices: Vec<f64>,
    squared_norms: Vec<f64>,
    squared_errors: Vec<f64>,
}

impl Sums {
    fn new(leading: usize, n: usize, wanted: Wanted) -> Result<Self> {
        let len = match wanted {
            Wanted::Distances => leading * n,
            Wanted::Gram => 2 * leading * n,
            Wanted::Screen => leading * n + 2 * n,
        };
        let (squared_norms, squared_errors) = (Vec::new(), Vec::new());
        Ok(Self { leading, n, matrices: try_zeroed(len)?, squared_norms, squared_errors })
    }

    fn add_rows(&mut self, squared_norms: &[f64], squared_errors: &[f64]) {
        add_to(&mut self.squared_norms, squared_norms);
        add_to(&mut self.squared_errors, squared_errors);
    }

    /// The upper triangles, cut so that no two patches share a cell.
    fn patches(&mut self, wanted: Wanted, rows: usize, columns: usize) -> Vec<Patch<'_>> {
        let (leading, n) = (self.leading, self.n);
        let (distances, rest) = self.matrices.split_at_mut(leading * n);
        let mut product_bands = rest.chunks_mut(rows * n).filter(|_| wanted == Wanted::Gram);
        let mut patches = Vec::new();
        for (start, band) in (0..).step_by(rows).zip(distances.chunks_mut(rows * n)) {
            let (first, left) = (patches.len(), start..leading.min(start + rows));
            patches.extend((start..n).step_by(columns).map(|j| Patch {
                left: left.clone(),
                right: j..n.min(j + columns),
                distances: Vec::with_capacity(rows),
                products: Vec::new(),
                cancelled: 0,
            }));
            for row in band.chunks_mut(n) {
                let pieces = patches[first..].iter_mut().zip(row[start..].chunks_mut(columns));
                pieces.for_each(|(patch, piece)| patch.distances.push(piece));
            }
            for row in product_bands.next().unwrap_or_default().chunks_mut(n) {
                let pieces = patches[first..].iter_mut().zip(row[start..].chunks_mut(columns));
                pieces.for_each(|(patch, piece)| patch.products.push(piece));
            }
        }
        patches
    }

    fn finish(mut self, runtime: &Runtime, wanted: Wanted) -> Result<Vec<f64>> {
        let (leading, n) = (self.leading, self.n);
        let (distances, rest) = self.matrices.split_at_mut(leading * n);
        mirror(runtime, distances, n)?;
        let norms = self.squared_norms.iter().take(n);
        match wanted {
            Wanted::Distances => {}
            Wanted::Gram => {
                mirror(runtime, rest, n)?;
                rest.iter_mut().step_by(n + 1).zip(norms).for_each(|(cell, norm)| *cell = *norm);
            }
            Wanted::Screen => {
                let each = self.squared_errors.iter().take(n).chain(norms);
                rest.iter_mut().zip(each).for_each(|(cell, number)| *cell = *number);
            }
        }
        Ok(self.matrices)
    }
}

fn add_to(totals: &mut Vec<f64>, more: &[f64]) {
    totals.resize(totals.len().max(more.len()), 0.0);
    totals.iter_mut().zip(more).for_each(|(total, part)| *total += part);
}

/// Copies the upper triangle to the lower, in squares that stay in the cache.
fn mirror(runtime: &Runtime, matrix: &mut [f64], n: usize) -> Result<()> {
    const SIDE: usize = 16;
    let leading = matrix.len() / n;
    for top in (0..leading).step_by(SIDE) {
        runtime.poll_every(top + SIDE - 1)?;
        for left in (top..leading).step_by(SIDE) {
            for b in left..leading.min(left + SIDE) {
                (top..b.min(top + SIDE)).for_each(|a| matrix[b * n + a] = matrix[a * n + b]);
            }
        }
    }
    Ok(())
}

struct Multiplier {
    slots: Vec<usize>,
    leading: usize,
    center: usize,
    wanted: Wanted,
    /// The one result, if there are many rows.
    shared: Option<Mutex<Sums>>,
    idle: Mutex<Vec<PackedTile>>,
    patience: usize,
    poor_columns: AtomicUsize,
}

#[derive(Default)]
struct PackedTile {
    packed: Packed,
    /// The thread that packed it last, in whose cache it lies.
    owner: Option<usize>,
    /// A copy of the rows as they came, if the tile must outlive them.
    raw: Rows,
}

struct Partial {
    sums: Option<Sums>,
    /// Tiles that have yet to be added to the shared result.
    waiting: Vec<PackedTile>,
}

impl Multiplier {
    fn idle_tile(&self) -> PackedTile {
        let (mut idle, owner) =
            (self.idle.lock().expect("no holder panics"), rayon::current_thread_index());
        // Shared tiles are read by all threads anyway, and are too many to keep for each.
        let at = idle.iter().rposition(|tile| tile.owner == owner || self.shared.is_some());
        PackedTile { owner, ..at.map(|at| idle.swap_remove(at)).unwrap_or_default() }
    }

    /// Notes how many pairs cancelled in a tile of so many columns.
    fn note(&self, cancelled: usize, columns: usize) {
        if 8 * cancelled > self.leading * self.slots.len() {
            self.poor_columns.fetch_add(columns, Relaxed);
        }
    }

    /// Ends the sweep if the centre is poor. The count only grows, so timing does not decide that.
    fn check_center(&self) -> Result<()> {
        if self.poor_columns.load(Relaxed) > self.patience {
            Err(Error::Interrupted)
        } else {
            Ok(())
        }
    }

    fn add<T: Float, S: Simd>(
        &self,
        simd: S,
        tile: &PairTile,
        patch: &mut Patch,
        ahead: &mut Prefetcher,
    ) {
        match self.wanted {
            Wanted::Screen => pairs::add::<f32, S, true>(simd, tile, patch, ahead),
            _ => pairs::add::<T, S, false>(simd, tile, patch, ahead),
        }
    }
}

impl Visitor for Multiplier {
    type Partial = Partial;

    fn access(&self) -> Access {
        if self.wanted == Wanted::Screen { Access::Rounded } else { Access::Packed }
    }

    fn min_tiles(&self) -> usize {
        if self.shared.is_some() { 1 } else { 1 + self.leading / 16 }
    }

    fn drains(&self) -> bool {
        self.shared.is_some()
    }

    fn start(&self, _: &[Span]) -> Result<Partial> {
        let sums =
            self.shared.is_none().then(|| Sums::new(self.leading, self.slots.len(), self.wanted));
        Ok(Partial { sums: sums.transpose()?, waiting: Vec::new() })
    }

    fn visit<T: Float, S: Simd>(
        &self,
        simd: S,
        tile: &TileRows,
        ahead: &mut Prefetcher,
        _: &Span,
        partial: &mut Partial,
    ) -> Result<Visit> {
        self.check_center()?;
        let raw: Vec<&[u8]> = self.slots.iter().map(|&slot| tile.rows[slot]).collect();
        let (n, center) = (raw.len(), tile.rows[self.center]);
        let mut own = self.idle_tile();
        let is_finite = match self.wanted {
            Wanted::Screen => own.packed.fill::<T, S, true>(simd, &raw, center, ahead)?,
            _ => own.packed.fill::<T, S, false>(simd, &raw, center, ahead)?,
        };
        if !is_finite {
            return Ok(Visit::SawFlaw);
        }
        let Some(sums) = &mut partial.sums else {
            own.raw.resize(n, if self.wanted == Wanted::Screen { 0 } else { center.len() })?;
            for (index, row) in raw.iter().enumerate().filter(|_| self.wanted != Wanted::Screen) {
                own.raw.row_mut(index).copy_from_slice(row);
            }
            partial.waiting.push(own);
            return Ok(Visit::Done);
        };
        sums.add_rows(&own.packed.squared_norms, &own.packed.squared_errors);
        let norms_so_far = &sums.squared_norms.clone();
        let tile = PairTile { packed: &own.packed, raw: &raw, norms_so_far };
        for patch in &mut sums.patches(self.wanted, n, n) {
            self.add::<T, S>(simd, &tile, patch, ahead);
            self.note(patch.cancelled, own.packed.columns);
        }
        self.idle.lock().expect("no holder panics").push(own);
        Ok(Visit::Done)
    }

    fn merge(&self, mut first: Partial, second: Partial) -> Partial {
        if let (Some(sums), Some(more)) = (&mut first.sums, &second.sums) {
            add_to(&mut sums.matrices, &more.matrices);
            sums.add_rows(&more.squared_norms, &more.squared_errors);
        }
        first.waiting.extend(second.waiting);
        first
    }

    fn drain<T: Float, S: Simd>(
        &self,
        simd: S,
        runtime: &Runtime,
        partial: &mut Partial,
    ) -> Result<()> {
        let mut sums = self.shared.as_ref().expect("it drains").lock().expect("no holder panics");
        let mut parts = Vec::new();
        for PackedTile { packed, raw, .. } in &partial.waiting {
            sums.add_rows(&packed.squared_norms, &packed.squared_errors);
            let raw: Vec<_> = (0..sums.n).map(|row| raw.row(row)).collect();
            parts.push((packed, raw, sums.squared_norms.clone(), AtomicUsize::new(0)));
        }
        // Patches grow with the matrix, so that their lists of rows stay small beside it.
        let columns = PATCH_COLUMNS * sums.n.div_ceil(2048);
        let patches: Vec<_> =
            sums.patches(self.wanted, BAND, columns).into_iter().map(Mutex::new).collect();
        runtime.map(patches.len(), &|index| {
            let mut patch = patches[index].lock().expect("no holder panics");
            for (packed, raw, norms_so_far, cancelled) in &parts {
                let tile = PairTile { packed, raw, norms_so_far };
                self.add::<T, S>(simd, &tile, &mut patch, &mut Prefetcher::default());
                cancelled.fetch_add(std::mem::take(&mut patch.cancelled), Relaxed);
            }
            Ok(())
        })?;
        for (packed, _, _, cancelled) in parts {
            self.note(cancelled.into_inner(), packed.columns);
        }
        self.idle.lock().expect("no holder panics").append(&mut partial.waiting);
        Ok(())
    }
}
