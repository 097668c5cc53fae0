//! Krum and Multi-Krum (Blanchard et al. 2017).

use super::parameters::simple_stage;
use super::{
    BuiltIn, Cohort, Decision, Parameters, Profile, Rule, Square, Stage, krum_screen, lowest,
};
use crate::error::{Result, require};

/// `n >= 2f + 3`.
const CONDITION: Option<(usize, usize)> = Some((2, 3));

/// The update with the lowest sum of squared distances to its `n - f - 2` nearest others.
#[derive(Clone, Copy, Debug)]
pub struct Krum {
    /// Faulty clients to tolerate.
    pub f: usize,
}

simple_stage!(Krum { f }, Profile::new("krum", "Krum", CONDITION).with_pairs());

impl Rule for Krum {
    fn decide(&self, cohort: &Cohort, f: usize) -> Result<Decision> {
        MultiKrum { f, m: Some(1) }.decide(cohort, f)
    }
}

/// The mean of the `m` updates with the lowest Krum scores.
#[derive(Clone, Copy, Debug)]
pub struct MultiKrum {
    /// Faulty clients to tolerate.
    pub f: usize,
    /// Updates to average; `None` means `n - f`.
    pub m: Option<usize>,
}

impl BuiltIn for MultiKrum {
    const PROFILE: Profile<'static> =
        Profile::new("multi_krum", "Multi-Krum", CONDITION).with_pairs().with_weights();

    fn from_parameters(with: &dyn Parameters) -> Result<Self> {
        Ok(Self { f: with.count("f")?, m: with.has("m")?.then(|| with.count("m")).transpose()? })
    }
}

impl Stage for MultiKrum {
    fn profile(&self) -> Profile<'_> {
        Self::PROFILE
    }

    fn faults(&self, _: usize) -> Option<usize> {
        Some(self.f)
    }

    fn validate(&self) -> Result<()> {
        require!(self.m != Some(0), "m must be at least 1, got 0");
        Ok(())
    }

    fn validate_for(&self, n: usize, _: usize) -> Result<()> {
        let (f, most) = (self.f, n - self.f);
        let m = self.m.unwrap_or(most);
        require!(
            m <= most,
            "Multi-Krum needs 1 <= m <= n - f = {most} for n={n} and f={f}, got m={m}"
        );
        Ok(())
    }
}

impl Rule for MultiKrum {
    fn decide(&self, cohort: &Cohort, f: usize) -> Result<Decision> {
        let count = self.m.unwrap_or(usize::MAX).min(cohort.len() - f);
        let (selected, scores) = best(cohort, f, count)?;
        Ok(Decision { scores, ..Decision::mean_of(cohort, selected)? })
    }
}

/// The `count` rows with the lowest scores; and all scores, unless nobody wants them.
pub(super) fn best(
    cohort: &Cohort,
    f: usize,
    count: usize,
) -> Result<(Vec<usize>, Option<Vec<f64>>)> {
    if !cohort.wants_scores
        && let Some(selected) = krum_screen::best(cohort, f, count)?
    {
        return Ok((selected, None));
    }
    let scores = scores(cohort, &cohort.squared_distances()?, f)?;
    Ok((lowest(&scores, count), Some(scores)))
}

/// Each row's sum of squared distances to its `n - f - 2` nearest others.
fn scores(cohort: &Cohort, distances: &Square, f: usize) -> Result<Vec<f64>> {
    // One more than the neighbours: a row's zero distance to itself is among its lowest.
    let count = distances.n - f - 1;
    distances.map_rows(&cohort.runtime, &|_, row| sum_of_lowest(row.into(), count))
}

/// Adding in sorted order gives equal scores to rows with equal distances.
pub(super) fn sum_of_lowest(mut distances: Vec<f64>, count: usize) -> f64 {
    // Distances are not negative, so their bits sort as they do.
    bytemuck::cast_slice_mut::<f64, u64>(&mut distances).sort_unstable();
    distances[..count].iter().sum()
}

/// The same in any order, which is quicker, and may round equal sums apart.
pub(super) fn quick_sum_of_lowest(mut distances: Vec<f64>, count: usize) -> f64 {
    bytemuck::cast_slice_mut::<f64, u64>(&mut distances).select_nth_unstable(count - 1);
    distances[..count].iter().sum()
}
