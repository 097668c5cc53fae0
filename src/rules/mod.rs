//! The rules, and the steps that may come before them. No SIMD and no threads.
//!
//! A rule measures the updates through a [`Cohort`] and returns a [`Decision`], whose recipe says
//! how to make the result. So one implementation serves every form of input, and a rule of your
//! own gets all that the built-in ones do:
//!
//! ```
//! use robustcore::rules::{Cohort, Decision, Profile, Rule, Stage};
//!
//! /// The mean of the updates that are no more than twice as long as the median one.
//! struct NotTooLong;
//!
//! impl Stage for NotTooLong {
//!     fn profile(&self) -> Profile<'_> {
//!         Profile::majority("not_too_long", "Not too long").with_weights().with_origin()
//!     }
//! }
//!
//! impl Rule for NotTooLong {
//!     fn decide(&self, cohort: &Cohort, _f: usize) -> robustcore::Result<Decision> {
//!         let norms = cohort.squared_norms()?;
//!         let mut sorted = norms.clone();
//!         sorted.sort_by(f64::total_cmp);
//!         let kept = (0..cohort.len()).filter(|&row| norms[row] <= 4.0 * sorted[norms.len() / 2]);
//!         Decision::mean_of(cohort, kept.collect())
//!     }
//! }
//!
//! let (value, report) = robustcore::aggregate(&[[1.0_f32], [2.0], [90.0]], &NotTooLong, &[])?;
//! assert_eq!((value, report.selected), (vec![1.5], Some(vec![0, 1])));
//! # Ok::<(), robustcore::Error>(())
//! ```

mod bulyan;
mod centered_clipping;
mod cohort;
mod coordinate;
mod decision;
mod eigen;
mod fltrust;
mod geometric_median;
mod geometry;
mod krum;
mod krum_screen;
mod mda;
mod measuring;
mod nearest;
mod parameters;
mod profile;
mod spectral;
mod square;
mod steps;
mod tempered;
mod weiszfeld;

pub use bulyan::{BulyanFinal, BulyanSelection};
pub use cohort::Cohort;
pub use decision::{Caveat, Decision};
pub use measuring::Alignment;
pub use parameters::Parameters;
pub use profile::{MAX_CLIENTS, MAX_PAIRWISE_CLIENTS, Profile};
pub use square::Square;

pub use geometry::Table;

#[cfg(feature = "python")]
pub(crate) use measuring::MAX_GEOMETRY_ROWS;
pub(crate) use measuring::Memory;
pub(crate) use parameters::validate_weights;

use self::parameters::{BuiltIn, built_ins};
use crate::error::Result;

built_ins! {
    rules {
        coordinate::{Mean, Median, TrimmedMean, MeanAroundMedian}
        krum::{Krum, MultiKrum}
        bulyan::{Bulyan}
        geometric_median::{GeometricMedian}
        centered_clipping::{CenteredClipping}
        nearest::{Aksel, Cge, Monna, Medoid}
        mda::{Mda}
        spectral::{Smea, Caf}
        fltrust::{FlTrust}
        tempered::{TemperedMean}
    }
    steps {
        steps::{Nnm, Bucketing, Clipping, AdaptiveClipping}
    }
}

/// What rules and steps have in common: each answers for itself.
pub trait Stage: Sync {
    /// Its name, needs and count condition.
    fn profile(&self) -> Profile<'_>;

    /// The faults that it is asked to tolerate among `n` rows, if it takes such a number.
    fn faults(&self, _n: usize) -> Option<usize> {
        None
    }

    /// Checks the parameters that do not depend on the round.
    fn validate(&self) -> Result<()> {
        Ok(())
    }

    /// Checks the others, for `n` rows made from so many `clients`.
    fn validate_for(&self, _n: usize, _clients: usize) -> Result<()> {
        Ok(())
    }
}

/// A way to make one vector from the rows.
pub trait Rule: Stage {
    /// `f` is [`Stage::faults`] adjusted for rejections, and meets the count condition.
    ///
    /// Pass on the errors of the cohort's methods: after some, the round rejects a client and
    /// calls this again.
    fn decide(&self, cohort: &Cohort, f: usize) -> Result<Decision>;

    /// The clients' weights, if the rule carries them itself and not through the round.
    fn weights(&self) -> Option<&[f64]> {
        None
    }
}

/// A change to the rows before a rule.
pub trait Step: Stage {
    /// How many rows it makes of `n`.
    fn rows_after(&self, n: usize) -> usize {
        n
    }

    /// `f` is as for [`Rule::decide`].
    fn apply(&self, cohort: &mut Cohort, f: usize) -> Result<()>;
}

/// The positions of the `count` lowest scores, lowest first; ties go to the lower position.
fn lowest(scores: &[f64], count: usize) -> Vec<usize> {
    // Flipping these bits makes integers sort as the floats do, and integers sort faster.
    let key = |bits: i64| bits ^ ((bits >> 63) & i64::MAX);
    let keys = scores.iter().map(|score| key(score.to_bits() as i64));
    let mut keyed: Vec<i128> = keys.zip(0..).map(|(key, at)| i128::from(key) << 64 | at).collect();
    keyed.sort_unstable();
    keyed.iter().take(count).map(|&keyed| keyed as u64 as usize).collect()
}
