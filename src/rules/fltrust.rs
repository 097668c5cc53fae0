//! FLTrust (Cao et al. 2021).

use super::{Alignment, BuiltIn, Cohort, Decision, Parameters, Profile, Rule, Stage, lowest};
use crate::error::{Error, Result, require};
use crate::recipe::{Recipe, Statistic};

/// Rescales each update to the length of a trusted one, and weights it by `max(0, cosine)` with
/// that. The trusted update is the first of [`crate::Round::points`].
#[derive(Clone, Copy, Debug, Default)]
pub struct FlTrust {
    /// If positive, each coordinate of the result is held within the rows' values, less this many
    /// at each end. A backdoor's own weights are then out of a few attackers' reach.
    pub trim: usize,
}

impl BuiltIn for FlTrust {
    // Trust comes from the reference and not from numbers, so one honest client is enough.
    const PROFILE: Profile<'static> =
        Profile::new("fltrust", "FLTrust", Some((1, 1))).with_weights().with_origin();

    fn from_parameters(with: &dyn Parameters) -> Result<Self> {
        Ok(Self { trim: with.count("trim")? })
    }
}

impl Stage for FlTrust {
    fn profile(&self) -> Profile<'_> {
        Self::PROFILE
    }

    fn validate_for(&self, n: usize, _: usize) -> Result<()> {
        let trim = self.trim;
        require!(trim <= (n - 1) / 2, "FLTrust needs 2 * trim < n, got trim={trim} and n={n}");
        Ok(())
    }
}

/// Squares of float64 values lose bits to underflow below this, and a rescaled length with them.
const LEAST_SQUARED_NORM: f64 = 1e-280;

impl Rule for FlTrust {
    fn decide(&self, cohort: &Cohort, _: usize) -> Result<Decision> {
        let missing = || Error::Argument("FLTrust needs a reference".into());
        let (alignments, reference) = cohort.alignments(&cohort.point(0).ok_or_else(missing)?)?;
        require!(reference.is_finite(), "the reference is too large to square in float64");
        let cosine = |&Alignment { squared_norm, product }: &Alignment| {
            let has_length = |squared: f64| (LEAST_SQUARED_NORM..f64::INFINITY).contains(&squared);
            let cosine = product / squared_norm.sqrt() / reference.sqrt();
            if has_length(squared_norm) && has_length(reference) {
                cosine.clamp(-1.0, 1.0)
            } else {
                0.0
            }
        };
        let cosines: Vec<f64> = alignments.iter().map(cosine).collect();
        let mut trust = cohort.weights()?;
        trust.iter_mut().zip(&cosines).for_each(|(trust, cosine)| *trust *= cosine.max(0.0));
        let total: f64 = trust.iter().sum();
        let coefficient = |(&trust, row): (&f64, &Alignment)| {
            if trust > 0.0 {
                trust / total * reference.sqrt() / row.squared_norm.sqrt()
            } else {
                0.0
            }
        };
        let mut recipe =
            cohort.combine(&trust.iter().zip(&alignments).map(coefficient).collect::<Vec<_>>())?;
        if self.trim > 0 {
            // Rejections may have left fewer rows.
            let trim = self.trim.min((cohort.len() - 1) / 2);
            recipe =
                Recipe::order([cohort.all_rows()?, vec![recipe]].concat(), Statistic::Held(trim));
        }
        let scores: Vec<f64> = cosines.iter().map(|cosine| 1.0 - cosine).collect();
        let mut selected = lowest(&scores, scores.len());
        selected.retain(|&row| trust[row] > 0.0);
        Ok(Decision { selected: Some(selected), scores: Some(scores), ..recipe.into() })
    }
}
