//! Bulyan (El Mhamdi et al. 2018), and the variants in use.

use super::{BuiltIn, Cohort, Decision, Parameters, Profile, Rule, Square, Stage, krum, lowest};
use crate::error::{Result, ensure_headroom, try_collect};

/// Picks `n - 2f` updates by Krum, then averages `n - 4f` of their values in each coordinate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bulyan {
    /// Faulty clients to tolerate.
    pub f: usize,
    /// How the updates are picked.
    pub selection: BulyanSelection,
    /// Which of their values are averaged.
    pub last: BulyanFinal,
}

/// How [`Bulyan`] picks updates.
#[derive(Clone, Copy, Debug, Default)]
pub enum BulyanSelection {
    /// Repeated Krum with removal, as in the paper.
    #[default]
    Iterative,
    /// The best Krum scores of a single round.
    OneShot,
    /// Repeated Krum in which a tie goes to the earlier update, and not to the better first score.
    ByPosition,
}

/// Which of the picked values [`Bulyan`] averages.
#[derive(Clone, Copy, Debug, Default)]
pub enum BulyanFinal {
    /// Those nearest the median, as in the paper. The result can leave the honest range.
    #[default]
    NearestMedian,
    /// All but `f` at each end.
    TrimmedMean,
}

impl BuiltIn for Bulyan {
    const PROFILE: Profile<'static> = Profile::new("bulyan", "Bulyan", Some((4, 3))).with_pairs();

    fn from_parameters(with: &dyn Parameters) -> Result<Self> {
        use {BulyanFinal::*, BulyanSelection::*};
        let selection = with.choice("selection", &["iterative", "one_shot", "by_position"])?;
        let last = with.choice("final", &["nearest_median", "trimmed_mean"])?;
        Ok(Self {
            f: with.count("f")?,
            selection: [Iterative, OneShot, ByPosition][selection],
            last: [NearestMedian, TrimmedMean][last],
        })
    }
}

impl Stage for Bulyan {
    fn profile(&self) -> Profile<'_> {
        Self::PROFILE
    }

    fn faults(&self, _: usize) -> Option<usize> {
        Some(self.f)
    }
}

impl Rule for Bulyan {
    fn decide(&self, cohort: &Cohort, f: usize) -> Result<Decision> {
        let n = cohort.len();
        let (selected, scores) = if let BulyanSelection::OneShot = self.selection {
            krum::best(cohort, f, n - 2 * f)?
        } else {
            let by_score = matches!(self.selection, BulyanSelection::Iterative);
            let (picked, scores) =
                pick_repeatedly(cohort, &cohort.squared_distances()?, by_score, f)?;
            (picked, Some(scores))
        };
        let recipe = match self.last {
            BulyanFinal::NearestMedian => cohort.mean_around_median(&selected, n - 4 * f)?,
            BulyanFinal::TrimmedMean => cohort.trimmed_mean(&selected, f)?,
        };
        Ok(Decision { selected: Some(selected), scores, ..recipe.into() })
    }
}

/// With this few neighbours every score is summed afresh, since exact ties are common then.
const FEW_NEIGHBOURS: usize = 32;

/// Fewer than this are rescored in less time than it takes to hand them to another thread.
const CANDIDATES_A_JOB: usize = 1024;

/// Repeated Krum with removal, in `O(n^2 log n)`: each pick takes one term off every other score.
/// It also returns the first scores, which break ties if `by_score`.
fn pick_repeatedly(
    cohort: &Cohort,
    distances: &Square,
    by_score: bool,
    f: usize,
) -> Result<(Vec<usize>, Vec<f64>)> {
    let n = distances.n;
    ensure_headroom(n * n * size_of::<u16>())?;
    let mut left = vec![true; n];
    let mut candidates = cohort.runtime.map(n, &|row| {
        let mut candidate = Candidate::new(row, distances.row(row))?;
        candidate.rescore(&left, n - f - 2);
        Ok(candidate)
    })?;
    let scores: Vec<f64> = candidates.iter().map(|candidate| candidate.score).collect();
    let tie_breaks = if by_score { &scores } else { &vec![0.0; n] };
    let best_of = |part: &[Candidate]| {
        let key =
            |each: &Candidate| (each.score.to_bits(), tie_breaks[each.row].to_bits(), each.row);
        part.iter().map(key).min().expect("more rows than picks")
    };
    let (mut picked, mut best) = (Vec::with_capacity(n - 2 * f), best_of(&candidates));
    let mut place_of: Vec<usize> = (0..n).collect();
    loop {
        cohort.runtime.poll()?;
        let (.., pick) = best;
        picked.push(pick);
        if picked.len() == n - 2 * f {
            return Ok((picked, scores));
        }
        place_of[candidates[candidates.len() - 1].row] = place_of[pick];
        candidates.swap_remove(place_of[pick]);
        left[pick] = false;
        let neighbours = candidates.len().saturating_sub(f + 2).max(1);
        let rescore = |part: &mut [Candidate]| {
            for candidate in &mut *part {
                if neighbours <= FEW_NEIGHBOURS {
                    candidate.rescore(&left, neighbours);
                } else {
                    candidate.remove(pick, distances.row(pick)[candidate.row], &left, neighbours);
                }
            }
            best_of(part)
        };
        best = cohort.runtime.fold_parts(&mut candidates, CANDIDATES_A_JOB, &rescore, Ord::min);
    }
}

/// A row that has not been picked, with its Krum score among the rows that are left.
struct Candidate<'a> {
    row: usize,
    distances: &'a [f64],
    /// The other rows, nearest first, ties by position. The limit on clients lets them fit.
    by_distance: Vec<u16>,
    /// The index in `by_distance` of the farthest neighbour in the score.
    edge: usize,
    /// That neighbour's distance and position, kept here to spare a cache miss.
    farthest: (f64, usize),
    score: f64,
    /// The score when it was last summed afresh.
    summed: f64,
}

impl<'a> Candidate<'a> {
    fn new(row: usize, distances: &'a [f64]) -> Result<Self> {
        const { assert!(super::MAX_PAIRWISE_CLIENTS <= u16::MAX as usize) };
        let mut others = lowest(distances, distances.len());
        others.retain(|&other| other != row);
        let by_distance = try_collect(others.into_iter().map(|other| other as u16))?;
        Ok(Self {
            row,
            distances,
            by_distance,
            edge: 0,
            farthest: (0.0, 0),
            score: 0.0,
            summed: 0.0,
        })
    }

    fn neighbour(&self, index: usize) -> (f64, usize) {
        let other = usize::from(self.by_distance[index]);
        (self.distances[other], other)
    }

    fn rescore(&mut self, left: &[bool], neighbours: usize) {
        self.by_distance.retain(|&other| left[usize::from(other)]);
        let count = neighbours.min(self.by_distance.len());
        self.score = (0..count).fold(0.0, |sum, index| sum + self.neighbour(index).0);
        (self.summed, self.edge) = (self.score, count.saturating_sub(1));
        if count > 0 {
            self.farthest = self.neighbour(self.edge);
        }
    }

    /// Drops one neighbour: the picked row if it was one, or else the farthest.
    fn remove(&mut self, pick: usize, distance: f64, left: &[bool], neighbours: usize) {
        let mut dropped = distance;
        if (distance, pick) >= self.farthest {
            let is_left = |other: &u16| left[usize::from(*other)];
            self.edge = self.by_distance[..self.edge].iter().rposition(is_left).expect("many are");
            (dropped, self.farthest) = (self.farthest.0, self.neighbour(self.edge));
        }
        if self.farthest.0 == f64::INFINITY {
            return;
        }
        self.score -= dropped;
        // Subtracting is only accurate while most of the sum remains.
        if !self.summed.is_finite() || self.score < self.summed / 2.0 {
            self.rescore(left, neighbours);
        }
    }
}
