//! A matrix with a number for every two rows.

use nalgebra::DVectorView;

use crate::error::{Result, try_zeroed};
use crate::runtime::Runtime;

/// Distances beyond this, infinite ones too, may count as this, so that sums of them stay finite.
pub(super) const DISTANCE_CAP: f64 = 1e300;

/// Cells that are worth handing to another thread.
const CELLS_A_JOB: usize = 1 << 15;

/// A number for every two rows.
#[derive(Clone, Debug)]
pub struct Square {
    /// The number of rows.
    pub n: usize,
    /// Row by row.
    pub values: Vec<f64>,
}

impl Square {
    /// One row's numbers.
    pub fn row(&self, row: usize) -> &[f64] {
        &self.values[row * self.n..][..self.n]
    }

    /// A matrix whose rows `fill` writes, on any threads.
    pub(super) fn filled(
        runtime: &Runtime,
        n: usize,
        fill: &(dyn Fn(usize, &mut [f64]) + Sync),
    ) -> Result<Self> {
        let mut matrix = Self { n, values: try_zeroed(n * n)? };
        matrix.change_rows(runtime, fill).map(|()| matrix)
    }

    /// `each` of the cells between some of the rows.
    pub(super) fn among(
        &self,
        runtime: &Runtime,
        rows: &[usize],
        each: impl Fn(f64) -> f64 + Sync,
    ) -> Result<Self> {
        Self::filled(runtime, rows.len(), &|at, cells| {
            let row = self.row(rows[at]);
            cells.iter_mut().zip(rows).for_each(|(cell, &other)| *cell = each(row[other]));
        })
    }

    /// Takes inner products about the mean with these `shares`, which add up to one. It returns
    /// what that mean's product with itself was.
    pub(super) fn center(&mut self, runtime: &Runtime, shares: &[f64]) -> Result<f64> {
        let means = self.times(runtime, shares)?;
        let overall = dot(&means, shares);
        self.change_rows(runtime, &|row, cells| {
            let pairs = cells.iter_mut().zip(&means);
            pairs.for_each(|(cell, other)| *cell -= means[row] + other - overall);
        })?;
        Ok(overall)
    }

    pub(super) fn change_rows(
        &mut self,
        runtime: &Runtime,
        change: &(dyn Fn(usize, &mut [f64]) + Sync),
    ) -> Result<()> {
        let (n, band) = (self.n, self.rows_a_job());
        runtime.for_each_chunk(&mut self.values, band * n, &|job, cells| {
            (job * band..).zip(cells.chunks_mut(n)).for_each(|(row, cells)| change(row, cells));
        })
    }

    /// `job` of each row and its position, on any threads.
    pub(super) fn map_rows(
        &self,
        runtime: &Runtime,
        job: &(dyn Fn(usize, &[f64]) -> f64 + Sync),
    ) -> Result<Vec<f64>> {
        let (mut results, band) = (try_zeroed(self.n)?, self.rows_a_job());
        runtime.for_each_chunk(&mut results, band, &|at, results| {
            (at * band..).zip(results).for_each(|(row, result)| *result = job(row, self.row(row)));
        })?;
        Ok(results)
    }

    pub(super) fn times(&self, runtime: &Runtime, vector: &[f64]) -> Result<Vec<f64>> {
        self.map_rows(runtime, &|_, cells| dot(cells, vector))
    }

    /// From squared distances, each row's to the mean with these `shares`, which add up to one.
    pub(super) fn squares_about(&self, runtime: &Runtime, shares: &[f64]) -> Result<Vec<f64>> {
        let mut squares = self.times(runtime, shares)?;
        let variance = dot(&squares, shares) / 2.0;
        squares.iter_mut().for_each(|squared| *squared = (*squared - variance).max(0.0));
        Ok(squares)
    }

    fn rows_a_job(&self) -> usize {
        CELLS_A_JOB.div_ceil(self.n)
    }
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    DVectorView::from_slice(a, a.len()).dot(&DVectorView::from_slice(b, a.len()))
}
