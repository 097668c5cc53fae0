//! A cohort's measurements: from its [`Geometry`] where that is cheaper and accurate, and
//! otherwise by reading the data.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use super::geometry::{Geometry, Located, Table};
use super::{Cohort, Profile, Square};
use crate::error::{Result, try_collect};
use crate::recipe::{Measure, Recipe};

/// A geometry takes up to eight `n x n` matrices, and `n^3` operations after mixing.
pub(crate) const MAX_GEOMETRY_ROWS: usize = 2048;

/// How a row lies to a point, both taken from the origin.
#[derive(Clone, Copy, Debug)]
pub struct Alignment {
    /// The row's squared length.
    pub squared_norm: f64,
    /// Its inner product with the point.
    pub product: f64,
}

/// What a cohort has measured so far, and is likely to be asked.
#[derive(Default)]
pub(crate) struct Memory {
    /// The stages that measure, whether one needs all pairs, and whether one needs the origin.
    measuring_stages: usize,
    needs_pairs: bool,
    needs_origin: bool,
    /// The passes that have been made, in reads of the data.
    reads: AtomicUsize,
    geometry: OnceLock<Option<Geometry>>,
    /// The current rows in that geometry.
    located: Mutex<Option<Arc<Located>>>,
}

impl Memory {
    pub fn for_stages<'a>(profiles: impl Iterator<Item = Profile<'a>>) -> Self {
        profiles.fold(Self::default(), |memory, profile| Self {
            measuring_stages: memory.measuring_stages + usize::from(profile.measures),
            needs_pairs: memory.needs_pairs || profile.pairwise,
            needs_origin: memory.needs_origin || profile.uses_origin,
            ..memory
        })
    }

    pub fn forget_rows(&mut self) {
        self.located = Mutex::default();
    }
}

/// Measurements. Each reads the data once, or not at all if an earlier one has the answer.
impl Cohort<'_> {
    /// The squared distance between every two rows.
    pub fn squared_distances(&self) -> Result<Square> {
        super::profile::check_pairwise(self.len())?;
        let (n, is_followed) = (self.len(), self.memory.measuring_stages > 1);
        let is_second = self.memory.reads.load(Relaxed) > 0;
        let reads_ahead = if is_followed || is_second { usize::MAX } else { 0 };
        let geometry = self.bare_geometry(reads_ahead)?;
        let stored = geometry.map(|geometry| geometry.between_stored(&self.runtime, &self.rows));
        if let Some(distances) = stored.transpose()?.flatten() {
            return Ok(distances);
        }
        let Some((geometry, rows)) = self.geometry(reads_ahead)? else {
            return self.read_squared_distances(self.all_rows()?);
        };
        let mut values = geometry.squared_distances(&self.runtime, &rows, &rows, true)?;
        let mut doubtful: Vec<usize> = (0..n).collect();
        doubtful.retain(|row| values[row * n..][..n].iter().any(|value| value.is_nan()));
        if !doubtful.is_empty() {
            let exact = self.read_squared_distances(self.some_rows(&doubtful)?)?.values;
            for (&a, exact) in doubtful.iter().zip(exact.chunks(doubtful.len())) {
                doubtful.iter().zip(exact).for_each(|(&b, &exact)| values[a * n + b] = exact);
            }
        }
        Ok(Square { n, values })
    }

    /// The inner products of `row - origin`, each within 1e-5 of the two lengths' product.
    pub fn gram(&self) -> Result<Square> {
        super::profile::check_pairwise(self.len())?;
        let (n, center) = (self.len(), Some(self.origin.clone()));
        let mut values = self.read(Measure::Gram { leading: n, rows: self.all_rows()?, center })?;
        values.drain(..n * n);
        values.shrink_to_fit();
        Ok(Square { n, values })
    }

    /// Each row's squared distances to `points`, a row after a row.
    pub fn squared_distances_to(&self, points: &[Recipe]) -> Result<Vec<f64>> {
        let later_stages = self.memory.measuring_stages.saturating_sub(1);
        let reads_ahead = if self.expects_all_pairs() { usize::MAX } else { later_stages };
        let is_affine = !points.iter().any(|point| matches!(point, Recipe::Order(_)));
        let known = is_affine.then(|| self.known_distances_to(points, reads_ahead, true));
        let Some(mut values) = known.transpose()?.flatten() else {
            return self.read_distances_to(points);
        };
        let mut doubtful: Vec<usize> = (0..self.len()).collect();
        doubtful.retain(|row| {
            values[row * points.len()..][..points.len()].iter().any(|value| value.is_nan())
        });
        if !doubtful.is_empty() {
            let exact = self.read(Measure::DistancesTo {
                rows: self.some_rows(&doubtful)?,
                points: points.into(),
            })?;
            for (row, exact) in doubtful.iter().zip(exact.chunks(points.len())) {
                values[row * points.len()..][..points.len()].copy_from_slice(exact);
            }
        }
        Ok(values)
    }

    /// Each row's squared distance to one point.
    pub fn squared_distances_from(&self, point: &Recipe) -> Result<Vec<f64>> {
        self.squared_distances_to(std::slice::from_ref(point))
    }

    /// Each row's squared distance to the origin.
    pub fn squared_norms(&self) -> Result<Vec<f64>> {
        self.squared_distances_from(&self.origin)
    }

    /// How each row lies to `point`, and the point's own squared length.
    pub fn alignments(&self, point: &Recipe) -> Result<(Vec<Alignment>, f64)> {
        self.read_alignments(self.all_rows()?, point)
    }

    /// The same for the accepted clients' own updates, whatever steps have made of them.
    pub(crate) fn client_alignments(&self, point: &Recipe) -> Result<Vec<(usize, Alignment)>> {
        let clients = self.accepted();
        let geometry = self.memory.geometry.get().and_then(Option::as_ref);
        let known =
            geometry.map(|known| known.alignments(&self.runtime, &clients, point, &self.origin));
        let (mut alignments, own) = match known.transpose()?.flatten() {
            Some(known) => known,
            None => self.read_alignments(Recipe::rows(clients.iter().copied())?, point)?,
        };
        // Against a point of unit length, which spares the caller its length.
        alignments.iter_mut().for_each(|each| each.product /= own.sqrt());
        try_collect(clients.into_iter().zip(alignments))
    }

    /// Takes the geometry from a table, if that serves.
    pub(crate) fn learn(&self, table: &Table) -> Result<()> {
        if let Some(geometry) =
            Geometry::from_table(&self.runtime, table, &self.accepted(), &self.origin)?
        {
            self.memory.geometry.get_or_init(|| Some(geometry));
        }
        Ok(())
    }

    fn accepted(&self) -> Vec<usize> {
        (0..self.rejected.len()).filter(|&client| !self.rejected[client]).collect()
    }

    fn read_alignments(
        &self,
        mut rows: Vec<Recipe>,
        point: &Recipe,
    ) -> Result<(Vec<Alignment>, f64)> {
        rows.push(point.clone());
        let (point, origin) = (point.clone(), self.origin.clone());
        let values = self.read(Measure::Alignments { rows, point, origin })?;
        let each = |&[squared_norm, product]: &[f64; 2]| Alignment { squared_norm, product };
        let mut alignments = try_collect(values.as_chunks().0.iter().map(each))?;
        let own = alignments.pop().expect("the point was measured last");
        Ok((alignments, own.squared_norm))
    }

    /// Whether one stage measures all pairs, and another measures too.
    pub(super) fn expects_all_pairs(&self) -> bool {
        self.memory.needs_pairs && self.memory.measuring_stages > 1
    }

    pub(super) fn read_squared_distances(&self, rows: Vec<Recipe>) -> Result<Square> {
        Ok(Square { n: rows.len(), values: self.read(Measure::Pairwise(rows))? })
    }

    pub(super) fn read_distances_to(&self, points: &[Recipe]) -> Result<Vec<f64>> {
        self.read(Measure::DistancesTo { rows: self.all_rows()?, points: points.into() })
    }

    /// Distances to `points` without a read, if there is a geometry or one is worth making.
    pub(super) fn known_distances_to(
        &self,
        points: &[Recipe],
        reads_ahead: usize,
        checked: bool,
    ) -> Result<Option<Vec<f64>>> {
        let Some((geometry, rows)) = self.geometry(reads_ahead)? else { return Ok(None) };
        let Some(points) = geometry.locate(&self.runtime, points)? else { return Ok(None) };
        geometry.squared_distances(&self.runtime, &rows, &points, checked).map(Some)
    }

    /// The geometry is made once the reads that are expected, with those that have been made, cost
    /// as much: then no rule pays over twice what hindsight would.
    fn bare_geometry(&self, reads_ahead: usize) -> Result<Option<&Geometry>> {
        if self.memory.geometry.get().is_none() {
            let reads = self.memory.reads.load(Relaxed).saturating_add(reads_ahead);
            let count = self.rejected.len();
            if count > MAX_GEOMETRY_ROWS
                || self.source.gram_cost(count).is_none_or(|cost| reads < cost)
            {
                return Ok(None);
            }
            let mut own = self.points.to_vec();
            let origin = self.memory.needs_origin.then_some(&self.origin);
            origin.inspect(|origin| origin.for_each_row(&mut |row| own.push(row)));
            let with_zero = !self.rows.iter().chain(origin).all(Recipe::is_whole);
            let measured = Geometry::measure(self.source, &self.accepted(), &own, with_zero)?;
            self.memory.geometry.get_or_init(|| measured);
        }
        Ok(self.memory.geometry.get().and_then(Option::as_ref))
    }

    /// The same, with the rows in it.
    pub(super) fn geometry(&self, reads_ahead: usize) -> Result<Option<(&Geometry, Arc<Located>)>> {
        let Some(geometry) = self.bare_geometry(reads_ahead)? else { return Ok(None) };
        let known = self.memory.located.lock().expect("no holder panics").clone();
        let located = match known {
            Some(located) => Some(located),
            None => geometry.locate(&self.runtime, &self.rows)?.map(Arc::new),
        };
        self.memory.located.lock().expect("no holder panics").clone_from(&located);
        Ok(located.filter(|rows| !geometry.cancels_in(rows)).map(|rows| (geometry, rows)))
    }

    fn read(&self, measure: Measure) -> Result<Vec<f64>> {
        self.memory.reads.fetch_add(1, Relaxed);
        self.source.measure(&measure)
    }
}
