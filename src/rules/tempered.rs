//! The tempered mean: a weighted mean in which no few clients can pull harder than the rest.
//!
//! ```text
//! centre = the mean of the n - f rows nearest the others; the radius about it holds n - f rows
//! shorten every offset to the radius, and fade out those far beyond it
//! discount a row with more twins than all but f have: rows that the others cannot tell from it
//! discount a row along whose offset the others vary more than they do for most rows
//! scale those discounts down to a budget
//! ```
//!
//! Filters that drop whole clients lose the rare data that those hold, and attackers who sit near
//! the centre outlast them. So this keeps honest rows nearly whole, and looks for what attackers
//! need in order to do harm: to pull together. The constants were chosen on the tournament's tasks.

use super::krum::quick_sum_of_lowest;
use super::parameters::simple_stage;
use super::square::{DISTANCE_CAP, Square, dot};
use super::{Cohort, Decision, Profile, Rule, lowest};
use crate::error::{Error, Result};
use crate::runtime::Runtime;

/// The radius is this many times the least that holds `n - f` rows.
const SLACK: f64 = 1.15;

/// A row starts to fade at this many radii from the centre, and has no weight at twice as many.
const FADE_RADII: f64 = 3.0;

/// Twins are nearer than this share of a row's squared gap to its `f`-th neighbour.
const TWIN_GAP: f32 = 0.035;

/// Rows by whose inner products the others are compared.
const WITNESSES: usize = 32;

/// Crowding up to this many times the median row's costs nothing.
const USUAL_CROWDING: f64 = 1.3;

/// Discounts stop once so many rows' worth of weight is gone, for each fault.
const LOSSES_A_FAULT: f64 = 1.5;

/// Products below this, in squared radii, are lost in the errors of the distances.
const RESOLUTION: f64 = 1e-4;

/// A weighted mean that shortens far updates, and discounts those that pull together.
#[derive(Clone, Copy, Debug)]
pub struct TemperedMean {
    /// Faulty clients to tolerate.
    pub f: usize,
}

simple_stage!(
    TemperedMean { f },
    Profile::majority("tempered_mean", "The tempered mean").with_pairs().with_weights()
);

impl Rule for TemperedMean {
    fn decide(&self, cohort: &Cohort, f: usize) -> Result<Decision> {
        let (n, runtime, weights) = (cohort.len(), &cohort.runtime, cohort.weights()?);
        if f == 0 {
            return Ok(Decision { scores: Some(vec![0.0; n]), ..cohort.mean_by(&weights)?.into() });
        }
        let mut distances = cohort.squared_distances()?;
        distances.change_rows(runtime, &|_, cells| {
            cells.iter_mut().for_each(|squared| *squared = squared.min(DISTANCE_CAP));
        })?;
        let sums = distances.map_rows(runtime, &|_, row| quick_sum_of_lowest(row.into(), n - f))?;
        let core = lowest(&sums, n - f);
        let offsets = Offsets::new(runtime, distances, &core)?;
        let kept = offsets.kept(runtime, &core, f)?;

        let mut shares: Vec<f64> = (0..n).map(|row| weights[row] * kept[row]).collect();
        if shares.iter().all(|&share| share == 0.0) {
            return Err(Error::too_many_faults(
                "none of the clients that were kept has any weight",
            ));
        }
        // What a shortened row gives up goes to the centre.
        let mut given_up = 0.0;
        for (share, factor) in shares.iter_mut().zip(&offsets.factors) {
            given_up += *share * (1.0 - factor);
            *share *= factor;
        }
        core.iter().for_each(|&row| shares[row] += given_up / core.len() as f64);
        let scores = (0..n).map(|row| 1.0 - kept[row] * offsets.factors[row]).collect();
        Ok(Decision { scores: Some(scores), ..cohort.mean_by(&shares)?.into() })
    }
}

/// The rows after shortening, as offsets from their own mean.
struct Offsets {
    /// What each row's offset from the centre was multiplied by.
    factors: Vec<f64>,
    /// From one within reach, to zero for a row that has faded out.
    presence: Vec<f64>,
    /// Inner products, in squared radii.
    products: Square,
}

impl Offsets {
    fn new(runtime: &Runtime, mut matrix: Square, core: &[usize]) -> Result<Self> {
        let n = matrix.n;
        let mut in_core = vec![0.0; n];
        core.iter().for_each(|&row| in_core[row] = 1.0 / core.len() as f64);
        let squares = matrix.squares_about(runtime, &in_core)?;
        let least = squares[lowest(&squares, n)[core.len() - 1]].max(f64::MIN_POSITIVE);
        let radius = SLACK * least.sqrt();

        let radii = squares.iter().map(|squared| squared.sqrt() / radius);
        let presence: Vec<f64> =
            radii.clone().map(|radii| (2.0 - radii / FADE_RADII).clamp(0.0, 1.0)).collect();
        let factor =
            |radii: f64| if radii < 2.0 * FADE_RADII { radii.max(1.0).recip() } else { 0.0 };
        let factors: Vec<f64> = radii.map(factor).collect();

        let scales: Vec<f64> = factors.iter().map(|factor| factor / radius).collect();
        let total: f64 = presence.iter().sum();
        matrix.change_rows(runtime, &|row, cells| {
            for ((cell, other), scale) in cells.iter_mut().zip(&squares).zip(&scales) {
                // The smaller scale goes first, as a far row's zero must meet no overflow.
                let (low, high) = (scale.min(scales[row]), scale.max(scales[row]));
                *cell = (squares[row] + other - *cell) * 0.5 * low * high;
            }
        })?;
        let shares: Vec<f64> = presence.iter().map(|presence| presence / total).collect();
        matrix.center(runtime, &shares)?;
        Ok(Self { factors, presence, products: matrix })
    }

    /// The share of its weight that each row keeps.
    fn kept(&self, runtime: &Runtime, core: &[usize], f: usize) -> Result<Vec<f64>> {
        let (n, mut kept) = (self.products.n, self.presence.clone());
        let (twins, crowding) = (self.twins(runtime, core, f)?, self.crowding(runtime)?);
        let usual_twins = twins[lowest(&twins, n)[n - f - 1]];
        let mut present = lowest(&crowding, n);
        present.retain(|&row| self.presence[row] > 0.0);
        let usual_crowding = USUAL_CROWDING * crowding[present[present.len() / 2]];
        // Attackers can make honest rows look suspect, and must not gain a majority by it.
        let budget = (LOSSES_A_FAULT * f as f64).min((n - 2 * f - 1) as f64);
        for (levels, usual) in [(twins, usual_twins), (crowding, usual_crowding)] {
            let loss = |(kept, level): (&f64, f64)| kept * (1.0 - (usual / level).min(1.0).powi(2));
            let losses: Vec<f64> = kept.iter().zip(levels).map(loss).collect();
            let left = budget - kept.iter().map(|kept| 1.0 - kept).sum::<f64>();
            let part = (left / losses.iter().sum::<f64>().max(f64::MIN_POSITIVE)).clamp(0.0, 1.0);
            kept.iter_mut().zip(losses).for_each(|(kept, loss)| *kept -= part * loss);
        }
        Ok(kept)
    }

    /// How many rows, itself included, each is hard to tell from. Two are compared by their
    /// products with third parties, so noise that no other row shares does not set them apart.
    fn twins(&self, runtime: &Runtime, core: &[usize], f: usize) -> Result<Vec<f64>> {
        let (n, count) = (self.products.n, core.len().min(WITNESSES));
        let witness = |at: usize| {
            let row = core[at * core.len() / count];
            (row, self.products.row(row).iter().map(|&product| product as f32).collect())
        };
        let witnesses: Vec<(usize, Vec<f32>)> = (0..count).map(witness).collect();
        self.products.map_rows(runtime, &|row, _| {
            let mut gaps = vec![0.0_f32; n];
            for (witness, products) in witnesses.iter().filter(|(witness, _)| *witness != row) {
                let (own, without) = (products[row], gaps[*witness]);
                gaps.iter_mut()
                    .zip(products)
                    .for_each(|(gap, other)| *gap += (own - other).powi(2));
                gaps[*witness] = without;
            }
            // Gaps are not negative, so their bits sort as they do.
            bytemuck::cast_slice_mut::<f32, u32>(&mut gaps).select_nth_unstable(f);
            let limit = TWIN_GAP * gaps[f];
            let likeness =
                gaps[..f].iter().filter(|&&gap| gap < limit).map(|gap| 1.0 - gap / limit);
            likeness.map(f64::from).sum::<f64>().max(1.0)
        })
    }

    /// The other rows' variance along each one's offset.
    fn crowding(&self, runtime: &Runtime) -> Result<Vec<f64>> {
        self.products.map_rows(runtime, &|row, products| {
            let mut squares: Vec<f64> = products.iter().map(|product| product * product).collect();
            squares[row] = 0.0;
            let along = dot(&squares, &self.presence) / (products[row] + RESOLUTION);
            along + RESOLUTION * RESOLUTION
        })
    }
}
