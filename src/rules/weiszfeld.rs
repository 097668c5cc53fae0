//! The geometric median's search: a Weiszfeld iteration that does not stall near the updates.
//!
//! Weiszfeld's step bounds each distance by a parabola, whose curvature `weight / radius` is the
//! row's pull. Near a repeated point the pull is huge, and the steps are tiny. So the nearest rows
//! form a cluster, and the Cauchy-Schwarz inequality bounds their distances together by one cone,
//! `slope * sqrt(|z - c|^2 + spread^2)`, around their pull-weighted mean `c`. That bound is tighter
//! for any choice of cluster, so the objective still falls at every step. For exact copies it is
//! exact, and near copies, as colluding clients send, are no slower. The next point lies between
//! `c` and the pull-weighted mean of the other rows. A step costs one read of the data, or none
//! once the cohort has its geometry.

use super::measuring::MAX_GEOMETRY_ROWS;
use super::{Caveat, Cohort, Decision, lowest};
use crate::error::{Result, try_collect, try_zeroed};
use crate::recipe::Recipe;

/// After this many steps, every other cluster is just the nearest row and its copies.
const PATIENCE: usize = 8;

/// A search that reads the data looks for a clump to cross once in so many steps...
const STEPS_A_CROSSING: usize = 4;
/// ...and takes so many steps within it.
const STEPS_IN_A_CLUMP: usize = 100;

/// The reads that a search usually takes, its start included.
const USUAL_READS: usize = 4;

/// In a geometry, distances are differences of sums in `f64` about its centre. They resolve the
/// usual tolerance while that centre is within so many median radii of the point.
const FAR_CENTER: f64 = 1e3;

pub(super) struct Search<'a> {
    cohort: &'a Cohort<'a>,
    weights: &'a [f64],
    start: Recipe,
    /// Each row's length, which tells what rounding does to the points that a pass makes.
    norms: Vec<f64>,
    may_use_geometry: bool,
    /// Whether the radii came from the cohort's geometry.
    used_geometry: bool,
    /// The rows that have weight, nearest first.
    active: Vec<usize>,
    /// Each row's distance to the current point; never quite zero.
    radii: Vec<f64>,
    /// The current point as shares of the rows; `None` at the start.
    shares: Option<Vec<f64>>,
    /// The row that the point is on, which a mean of its copies could miss by rounding.
    on_row: Option<usize>,
    tol: f64,
    /// The tolerance as a length.
    negligible: f64,
    /// Rows this near the point count as equally near, or they would hold it among them.
    floor: f64,
}

/// The pull-weighted mean of some rows.
struct Pulled {
    /// They add up to 1, or to 0 if no row pulls.
    shares: Vec<f64>,
    /// The summed pull, times `unit`, which keeps it from overflowing.
    pull: f64,
    /// The nearest row's radius.
    unit: f64,
}

impl<'a> Search<'a> {
    fn new(cohort: &'a Cohort, weights: &'a [f64], tol: f64, start: Recipe) -> Self {
        Self {
            cohort,
            weights,
            start,
            norms: Vec::new(),
            may_use_geometry: true,
            used_geometry: false,
            tol: tol.max(4.0 * cohort.source.epsilon()),
            active: Vec::new(),
            radii: Vec::new(),
            negligible: 0.0,
            floor: 0.0,
            shares: None,
            on_row: None,
        }
    }

    /// Starts from the mean of the half of the rows that are nearest the geometry's centre.
    pub fn in_geometry(cohort: &'a Cohort, weights: &'a [f64], tol: f64) -> Result<Option<Self>> {
        let reads_ahead = if cohort.expects_all_pairs() { usize::MAX } else { USUAL_READS };
        let Some((_, rows)) = cohort.geometry(reads_ahead)? else { return Ok(None) };
        let mut central = lowest(&rows.squared_norms(), cohort.len());
        central.retain(|&row| weights[row] > 0.0);
        central.truncate(central.len().div_ceil(2));
        let start = Recipe::weighted_mean(central.iter().map(|&row| (&cohort.rows[row], 1.0)))?;
        let mut search = Self::new(cohort, weights, tol, start.clone());
        let radii = search.measure(&[start])?;
        search.move_to(radii.into_iter().map(f64::sqrt))?;
        Ok(Some(search))
    }

    /// Starts from the coordinate median.
    pub fn by_reading(
        cohort: &'a Cohort,
        weights: &'a [f64],
        tol: f64,
        may_use_geometry: bool,
    ) -> Result<Self> {
        let mut active = try_collect(0..cohort.len())?;
        active.retain(|&row| weights[row] > 0.0);
        let start = cohort.median(&active)?;
        let measured = cohort.read_distances_to(&[start.clone(), Recipe::zero()])?;
        let norms = try_collect(measured[1..].iter().step_by(2).map(|squared| squared.sqrt()))?;
        active.retain(|&row| norms[row].is_finite());
        let mut search = Self { norms, may_use_geometry, ..Self::new(cohort, weights, tol, start) };
        search.move_to(measured.iter().step_by(2).map(|squared| squared.sqrt()))?;
        if search.median_radius().is_infinite() && !active.is_empty() {
            // Many light clients have put the start so far off that float64 distances overflow.
            search.start = cohort.median(&active)?;
            let radii = cohort.read_distances_to(std::slice::from_ref(&search.start))?;
            search.move_to(radii.into_iter().map(f64::sqrt))?;
        }
        Ok(search)
    }

    pub fn run(&mut self, max_iter: usize) -> Result<Decision> {
        let (mut iterations, mut converged, mut last_length) = (0, false, f64::INFINITY);
        while !converged && iterations < max_iter && self.median_radius().is_finite() {
            if iterations % STEPS_A_CROSSING == 2 && !self.used_geometry {
                self.cross_clump()?;
            }
            let length = self.step(iterations)?;
            // Rounding could move a point this far, but need not: a large entry that all rows
            // share is exact. So it is only blamed once the steps have stopped shrinking.
            let norm = if self.used_geometry { 0.0 } else { self.norms[self.active[0]] };
            let rounding = 2.0 * self.cohort.source.epsilon() * norm.min(f64::MAX);
            converged = length <= self.negligible || (last_length..=rounding).contains(&length);
            (iterations, last_length) = (iterations + 1, length);
            if !converged && iterations < max_iter && self.try_last_step()? {
                (converged, iterations) = (true, iterations + 1);
            }
        }
        let caveat = (!converged).then_some(Caveat::NotConverged);
        let (converged, iterations) = (Some(converged), Some(iterations));
        Ok(Decision { converged, iterations, caveat, ..self.point()?.into() })
    }

    fn point(&self) -> Result<Recipe> {
        match (self.on_row, &self.shares) {
            (Some(row), _) => Ok(self.cohort.rows[row].clone()),
            (None, Some(shares)) => self.cohort.mean_by(shares),
            (None, None) => Ok(self.start.clone()),
        }
    }

    /// Each row's squared distances to `points`. A geometry's need no check of their own: an
    /// error in a tiny radius is tiny beside the median radius, by which the tolerance goes.
    fn measure(&mut self, points: &[Recipe]) -> Result<Vec<f64>> {
        let known = self.may_use_geometry.then(|| self.cohort.known_distances_to(points, 0, false));
        let known = known.transpose()?.flatten();
        self.used_geometry = known.is_some();
        known.map_or_else(|| self.cohort.read_distances_to(points), Ok)
    }

    /// Whether the search has ended where its distances could be trusted.
    pub fn is_accurate(&self) -> Result<bool> {
        let geometry = self.used_geometry.then(|| self.cohort.geometry(0)).transpose()?;
        let Some((_, rows)) = geometry.flatten() else {
            return Ok(true);
        };
        let nearest = &self.cohort.rows[self.on_row.unwrap_or(self.active[0])];
        let exact = self.cohort.known_distances_to(std::slice::from_ref(nearest), 0, true)?;
        let is_copy = |row: &&usize| exact.as_ref().is_some_and(|exact| exact[**row] == 0.0);
        let on_point: f64 = self.active.iter().filter(is_copy).map(|&row| self.weights[row]).sum();
        let holds_most = self.on_row.is_some() && 2.0 * on_point >= self.weights.iter().sum();
        let off_center = rows.squared_norms()[self.active[0]].abs().sqrt();
        Ok(holds_most || off_center <= FAR_CENTER * self.median_radius())
    }

    fn radius(&self, rank: usize) -> f64 {
        self.radii[self.active[rank]]
    }

    /// By weight, so that many light outliers cannot loosen the tolerance.
    fn median_radius(&self) -> f64 {
        let mut rest = self.weights.iter().sum::<f64>() / 2.0;
        let middle = self.active.iter().position(|&row| {
            rest -= self.weights[row];
            rest <= 0.0
        });
        self.radius(middle.expect("the weights add up to more than their half"))
    }

    fn move_to(&mut self, radii: impl ExactSizeIterator<Item = f64>) -> Result<()> {
        self.radii = try_collect(radii)?;
        self.active = lowest(&self.radii, self.radii.len());
        self.active.retain(|&row| self.weights[row] > 0.0);
        self.cohort.runtime.poll()?;
        let typical = self.median_radius().min(f64::MAX);
        self.negligible = (self.tol * typical).min(f64::MAX);
        self.floor = (2.0 * self.negligible).min(typical / 16.0).max(f64::MIN_POSITIVE);
        self.radii.iter_mut().for_each(|radius| *radius = radius.max(self.floor));
        Ok(())
    }

    /// The rows up to the first doubling of the radius, or else up to its largest jump.
    fn cluster_len(&self, iteration: usize) -> usize {
        let enough = if iteration > PATIENCE && iteration % 2 == 1 { 1.0 } else { 2.0 };
        let mut best = (1.0, self.active.len());
        for rank in 1..self.active.len() {
            let jump = self.radius(rank) / self.radius(rank - 1);
            if jump > enough {
                return rank;
            } else if jump > best.0 {
                best = (jump, rank);
            }
        }
        best.1
    }

    fn pulled(&self, rows: &[usize]) -> Result<Pulled> {
        let unit = rows.first().map_or(1.0, |&row| self.radii[row].min(f64::MAX));
        let mut shares = try_zeroed::<f64>(self.cohort.len())?;
        rows.iter().for_each(|&row| shares[row] = self.weights[row] * (unit / self.radii[row]));
        let pull: f64 = shares.iter().sum();
        shares.iter_mut().for_each(|share| *share /= pull.max(f64::MIN_POSITIVE));
        Ok(Pulled { shares, pull, unit })
    }

    /// Moves to the next point, and returns a bound on the step's length.
    fn step(&mut self, iteration: usize) -> Result<f64> {
        let active = self.active.clone();
        let (cluster, others) = active.split_at(self.cluster_len(iteration));
        let (near, far) = (self.pulled(cluster)?, self.pulled(others)?);
        let over_cluster =
            |term: &dyn Fn(usize) -> f64| cluster.iter().map(|&row| term(row)).sum::<f64>();
        let stretched = over_cluster(&|row| self.weights[row] * (self.radii[row] / near.unit));
        // The cone's slope: the cluster's weight if its radii are equal, and otherwise more.
        let mut slope = (near.pull * stretched).sqrt();

        // A cluster that outweighs the rest limits the step in advance. Measuring at that limit,
        // and not out among the outliers, keeps the distances in between precise.
        let outweighed = others.iter().map(|&row| self.weights[row]).sum::<f64>() / slope;
        let pulls = far.pull / near.pull * (near.unit / far.unit);
        let limit =
            if outweighed < 1.0 { pulls / (1.0 - outweighed * outweighed).sqrt() } else { 1.0 };
        let limit = if far.pull > 0.0 { limit.min(1.0) } else { 0.0 };
        let shares_at = |along: f64| {
            try_collect(
                near.shares.iter().zip(&far.shares).map(|(near, far)| near + along * (far - near)),
            )
        };
        let on_cluster = self.radius(cluster.len() - 1) == self.floor;
        let center = if on_cluster {
            self.cohort.rows[cluster[0]].clone()
        } else {
            self.cohort.mean_by(&near.shares)?
        };
        let target = self.cohort.mean_by(&shares_at(limit)?)?;
        let measured = self.measure(&[center, target])?;
        let measured: &[[f64; 2]] = measured.as_chunks().0;

        // `spread` is the cluster's about its centre, and `reach` the way from there to the target.
        let variance = over_cluster(&|row| near.shares[row] * measured[row][0]);
        let reach =
            (over_cluster(&|row| near.shares[row] * measured[row][1]) - variance).max(0.0).sqrt();
        let mut spread = variance.sqrt();
        if spread <= self.floor {
            // They are copies, within the tolerance.
            (spread, slope) = (0.0, over_cluster(&|row| self.weights[row]));
        }
        let along = best_along(slope / far.pull * far.unit, reach / limit, spread, limit);
        let along = if spread == 0.0 && outweighed < 1.0 { 0.0 } else { along };
        self.on_row = (spread == 0.0 && along == 0.0).then_some(cluster[0]);
        let (shares, part) = (shares_at(along)?, if along > 0.0 { along / limit } else { 0.0 });
        self.move_to(
            measured.iter().map(|&[to_a, to_b]| distance_between(to_a, to_b, reach, part)),
        )?;

        let bound = self.step_bound(&shares);
        let first = self.shares.replace(shares).is_none();
        Ok(if first && variance + reach > 0.0 { f64::INFINITY } else { bound })
    }

    /// Steps crawl through a clump of distinct rows, such as one along a line. So this measures the
    /// clump's own distances, and takes many plain steps on those, with the others' pull held fixed.
    fn cross_clump(&mut self) -> Result<()> {
        let (cohort, limit) = (self.cohort, self.median_radius() / 2.0);
        let count = self.active.partition_point(|&row| self.radii[row] < limit);
        if !(3..=MAX_GEOMETRY_ROWS).contains(&count) || cohort.source.gram_cost(count).is_none() {
            return Ok(());
        }
        let (clump, others) = self.active.split_at(count);
        let far = self.pulled(others)?;
        let mut rows = cohort.some_rows(clump)?;
        rows.push(cohort.mean_by(&far.shares)?);
        let distances = cohort.read_squared_distances(rows)?;
        let pulls_at = |radius: &dyn Fn(usize) -> f64| {
            let near = (0..count).map(|at| self.weights[clump[at]] * (far.unit / radius(at)));
            let pulls: Vec<f64> = near.chain([far.pull]).collect();
            let total: f64 = pulls.iter().sum();
            pulls.into_iter().map(|pull| pull / total).collect::<Vec<_>>()
        };
        let mut pulls = pulls_at(&|at| self.radii[clump[at]]);
        for _ in 0..STEPS_IN_A_CLUMP {
            let squares = distances.squares_about(&cohort.runtime, &pulls)?;
            pulls = pulls_at(&|at| squares[at].sqrt().max(self.floor));
        }
        if pulls.iter().any(|pull| !pull.is_finite()) {
            return Ok(());
        }
        let mut shares: Vec<f64> = far.shares.iter().map(|share| share * pulls[count]).collect();
        clump.iter().zip(pulls).for_each(|(&row, pull)| shares[row] = pull);
        let radii = self.measure(&[cohort.mean_by(&shares)?])?;
        (self.shares, self.on_row) = (Some(shares), None);
        self.move_to(radii.into_iter().map(f64::sqrt))
    }

    /// Away from any cluster, Weiszfeld's own step is as good, and needs no read of the data to
    /// be known. It is taken if it is short enough to be the last.
    fn try_last_step(&mut self) -> Result<bool> {
        if self.median_radius() > 2.0 * self.radius(0) {
            return Ok(false);
        }
        let shares = self.pulled(&self.active)?.shares;
        let is_last = self.step_bound(&shares) <= self.negligible;
        if is_last {
            self.shares = Some(shares);
        }
        Ok(is_last)
    }

    /// The step to `shares` is the sum of each row's change of share times its offset from either
    /// end. Its length would cancel if it were computed from distances; this bound does not.
    fn step_bound(&self, shares: &[f64]) -> f64 {
        let changes = self.shares.iter().flat_map(|old| old.iter().zip(shares).zip(&self.radii));
        let moved = changes.filter(|((old, new), radius)| old != new && radius.is_finite());
        moved.map(|((old, new), radius)| (old - new).abs() * radius).sum()
    }
}

/// The `t` in `[0, limit]` that minimises the bound on the objective,
/// `resistance * hypot(t * reach, spread) + ((1 - t) * reach)^2 / 2`.
fn best_along(resistance: f64, reach: f64, spread: f64, limit: f64) -> f64 {
    if !(resistance + reach + spread).is_finite() {
        return 0.0;
    }
    if spread == 0.0 {
        return (1.0 - resistance / reach).max(0.0).min(limit);
    }
    let (mut low, mut high) = (0.0, limit);
    for _ in 0..f64::MANTISSA_DIGITS {
        let t = f64::midpoint(low, high);
        *(if resistance * t > (1.0 - t) * (t * reach).hypot(spread) {
            &mut high
        } else {
            &mut low
        }) = t;
    }
    low
}

/// The distance to the point `along` the way from `a` to `b`, given the squared distances to
/// those two and their distance `apart` (Stewart's theorem).
fn distance_between(to_a: f64, to_b: f64, apart: f64, along: f64) -> f64 {
    if along == 0.0 {
        return to_a.sqrt();
    }
    if to_a.max(to_b) == f64::INFINITY {
        return f64::INFINITY;
    }
    let squared = (1.0 - along) * (to_a - along * apart * apart) + along * to_b;
    // Rounding can take it below what the triangle inequality allows.
    squared.max(0.0).sqrt().max((to_a.sqrt() - along * apart).abs())
}
