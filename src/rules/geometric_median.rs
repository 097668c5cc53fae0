//! The geometric median: its parameters, and which search finds it.

use std::collections::HashMap;

use super::weiszfeld::Search;
use super::{BuiltIn, Cohort, Decision, Parameters, Profile, Rule, Stage, validate_weights};
use crate::error::{Result, require};

/// The point with the least summed, weighted Euclidean distance to the updates.
#[derive(Clone, Debug)]
pub struct GeometricMedian {
    /// One weight a client; `None` weighs all alike.
    pub weights: Option<Vec<f64>>,
    /// Stop when a step is below this share of the median distance to the updates.
    pub tol: f64,
    /// Stop after this many steps in any case.
    pub max_iter: usize,
}

impl Default for GeometricMedian {
    fn default() -> Self {
        Self { weights: None, tol: 1e-6, max_iter: 200 }
    }
}

impl BuiltIn for GeometricMedian {
    const PROFILE: Profile<'static> = Profile::majority("geometric_median", "The geometric median")
        .with_distances()
        .with_weights();

    fn from_parameters(with: &dyn Parameters) -> Result<Self> {
        Ok(Self {
            weights: with.weights("weights")?,
            tol: with.real("tol")?,
            max_iter: with.count("max_iter")?,
        })
    }
}

impl Stage for GeometricMedian {
    fn profile(&self) -> Profile<'_> {
        Self::PROFILE
    }

    fn validate(&self) -> Result<()> {
        let tol = self.tol;
        require!(tol.is_finite() && tol >= 0.0, "tol must be finite and non-negative, got {tol}");
        require!(self.max_iter > 0, "max_iter must be at least 1, got 0");
        validate_weights(self.weights.as_deref())
    }
}

impl Rule for GeometricMedian {
    fn decide(&self, cohort: &Cohort, _: usize) -> Result<Decision> {
        let weights = cohort.weights()?;
        if let Some(row) = dominant_mix(cohort, &weights) {
            let (converged, iterations) = (Some(true), Some(1));
            return Ok(Decision { converged, iterations, ..cohort.rows[row].clone().into() });
        }
        let mut search = match Search::in_geometry(cohort, &weights, self.tol)? {
            Some(search) => search,
            None => Search::by_reading(cohort, &weights, self.tol, true)?,
        };
        let decision = search.run(self.max_iter)?;
        if search.is_accurate()? {
            return Ok(decision);
        }
        Search::by_reading(cohort, &weights, self.tol, false)?.run(self.max_iter)
    }

    fn weights(&self) -> Option<&[f64]> {
        self.weights.as_deref()
    }
}

/// A row whose clones hold most of the weight, and which is therefore the median. NNM gives the
/// honest clients one mix whenever the attackers are far off.
fn dominant_mix(cohort: &Cohort, weights: &[f64]) -> Option<usize> {
    let (mut held, half) = (HashMap::new(), weights.iter().sum::<f64>() / 2.0);
    (0..cohort.len()).find(|&row| {
        cohort.rows[row].address().is_some_and(|mix| {
            let held = held.entry(mix).or_insert(0.0);
            *held += weights[row];
            *held > half
        })
    })
}
