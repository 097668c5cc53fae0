//! The passes over the data: measuring distances and writing a recipe, tile by tile, on threads.

mod alignments;
mod distances;
mod loader;
mod pairs;
mod program;
mod sharing;
mod staging;
mod sweep;
mod write;

use std::sync::Arc;

use self::pairs::Wanted;
use crate::element::Dtype;
use crate::error::{Result, require};
use crate::recipe::{Measure, Recipe};
use crate::rows::Layer;
use crate::runtime::Runtime;

/// With fewer rows, differences keep up with memory, and packing would only add work.
const MIN_PACKED_ROWS: usize = 16;

/// With fewer values in all pairs, finding a centre and packing cost more than they save.
const MIN_PACKED_WORK: usize = 100_000;

/// Below these sizes, rounding the rows and ranking two bounds cost more than the screen saves.
const MIN_SCREENED_ROWS: usize = 80;
const MIN_SCREENED_COLUMNS: usize = 4096;

/// Shorter rows are read again and again for less than the work on their matrix.
pub(crate) const MIN_GRAM_COLUMNS: usize = 1024;
/// The products of so many more rows take about as long as a pass to two points.
const GRAM_ROWS_A_PASS: usize = 32;

/// Where rules get their measurements: layers in memory, or blocks of columns held elsewhere.
pub trait Source: Sync {
    /// Runs a measuring pass.
    ///
    /// If the rows that it reads hold unusable values, it fails with [`crate::Error::Flawed`]
    /// and the first flaw of each such row.
    fn measure(&self, measure: &Measure) -> Result<Vec<f64>>;

    /// The relative rounding error of the coarsest arithmetic that the passes use.
    fn epsilon(&self) -> f64;

    /// The values in a row, or zero if that is not known.
    fn columns(&self) -> usize {
        0
    }

    /// What [`Measure::Gram`] of so many rows costs, in passes to a point or two; `None` if the
    /// rows are so short that reading them costs less than working on their matrix.
    fn gram_cost(&self, rows: usize) -> Option<usize> {
        (self.columns() >= MIN_GRAM_COLUMNS.max(rows)).then(|| 1 + rows / GRAM_ROWS_A_PASS)
    }

    /// Whether [`Measure::Screen`] of so many rows, and a few exact distances after it, are
    /// likely to be quicker than [`Measure::Pairwise`].
    fn screen_pays(&self, _rows: usize) -> bool {
        false
    }
}

/// The passes on layers in this process's memory, or in files.
pub struct Passes<'a> {
    layers: &'a [Layer<'a>],
    runtime: Runtime<'a>,
    digests: Arc<staging::Digests>,
}

impl<'a> Passes<'a> {
    /// Fails if a layer's result type is not a float.
    pub fn new(layers: &'a [Layer<'a>], runtime: Runtime<'a>) -> Result<Self> {
        require!(layers.iter().all(|layer| layer.dtype.is_float()), "layers must be floats");
        Ok(Self { layers, runtime, digests: Arc::default() })
    }

    /// The same passes with other threads or another way to be interrupted.
    pub fn with_runtime<'b>(&'b self, runtime: Runtime<'b>) -> Passes<'b> {
        Passes { layers: self.layers, runtime, digests: Arc::clone(&self.digests) }
    }

    fn packing_pays(&self, rows: usize) -> bool {
        let work = rows.saturating_mul(rows).saturating_mul(self.columns().max(16));
        rows >= MIN_PACKED_ROWS && work >= MIN_PACKED_WORK
    }

    /// Makes a recipe's vector. `out` has a slice for each layer, aligned for that layer's type.
    /// Unusable values fail it as they do [`Source::measure`].
    pub fn write(&self, recipe: &Recipe, out: &mut [&mut [u8]]) -> Result<()> {
        let sizes = self.layers.iter().map(|layer| layer.len * layer.dtype.size());
        require!(sizes.eq(out.iter().map(|bytes| bytes.len())), "outputs must match the layers");
        write::write(self, recipe, out)
    }
}

impl Source for Passes<'_> {
    fn measure(&self, measure: &Measure) -> Result<Vec<f64>> {
        match measure {
            Measure::Pairwise(rows) if !self.packing_pays(rows.len()) => {
                distances::pairwise(self, rows)
            }
            Measure::Pairwise(rows) => {
                pairs::measure(self, rows, rows.len(), None, Wanted::Distances)
            }
            Measure::Screen(rows) => pairs::measure(self, rows, rows.len(), None, Wanted::Screen),
            Measure::Gram { leading, rows, center } => {
                pairs::measure(self, rows, *leading, center.as_ref(), Wanted::Gram)
            }
            Measure::Alignments { rows, point, origin } => {
                alignments::measure(self, rows, point, origin)
            }
            Measure::DistancesTo { rows, points } => distances::between(self, rows, points),
        }
    }

    fn columns(&self) -> usize {
        self.layers.iter().map(|layer| layer.len).sum()
    }

    fn screen_pays(&self, rows: usize) -> bool {
        // Each layer is rounded apart, so many tiny ones do not count as a long row.
        rows >= MIN_SCREENED_ROWS
            && self.columns() >= MIN_SCREENED_COLUMNS.max(256 * self.layers.len())
    }

    fn epsilon(&self) -> f64 {
        Dtype::epsilon(self.layers.iter().map(|layer| layer.dtype))
    }
}
