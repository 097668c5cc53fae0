//! Recipes: small values that say how to make one vector from the stored rows.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::error::{Result, try_collect, try_with_capacity, try_zeroed};

/// How to make one vector. Cloning is cheap, and a pass computes clones only once.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "python", derive(serde::Serialize, serde::Deserialize))]
pub enum Recipe {
    /// A stored row as it is.
    Row(usize),
    /// A weighted mean of stored rows.
    Blend(Arc<Blend>),
    /// A statistic of each coordinate's sorted values.
    Order(Arc<Order>),
    /// The origin, and stored rows' offsets from it with any weights.
    Combination(Arc<Combination>),
}

/// `sum(weight * row) / divisor`, with positive weights. Terms of weight 1 come first.
#[derive(Debug)]
#[cfg_attr(feature = "python", derive(serde::Serialize, serde::Deserialize))]
pub struct Blend {
    pub(crate) terms: Vec<(usize, f64)>,
    /// How many have weight 1.
    pub(crate) full_terms: usize,
    pub(crate) divisor: f64,
    /// Whether the zero vector has no share, so that the weights add up to the divisor.
    pub(crate) whole: bool,
    /// Whether it must be worked out before it goes into another recipe. Huge rows can cancel in a
    /// group that a rule then trusts; folded into a longer sum, they would swamp the other terms.
    pub(crate) is_group: bool,
    /// If it is made of any groups: the groups and rows that passes add up in place of `terms`.
    pub(crate) parts: Vec<(Recipe, f64)>,
}

/// `origin_weight * origin + sum(weight * (row - origin))`. Unlike a blend, it can overflow.
#[derive(Debug)]
#[cfg_attr(feature = "python", derive(serde::Serialize, serde::Deserialize))]
pub struct Combination {
    /// `None` is the zero vector.
    pub(crate) origin: Option<usize>,
    /// One, unless the zero vector had a share in a row.
    pub(crate) origin_weight: f64,
    pub(crate) terms: Vec<(usize, f64)>,
    /// As in a blend. With these, the origin's weight is one.
    pub(crate) parts: Vec<(Recipe, f64)>,
}

/// A statistic over rows and blends.
#[derive(Debug)]
#[cfg_attr(feature = "python", derive(serde::Serialize, serde::Deserialize))]
pub struct Order {
    pub(crate) over: Vec<Recipe>,
    pub(crate) statistic: Statistic,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "python", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Statistic {
    /// The mean without this many values at each end.
    Trimmed(usize),
    /// The mean of this many values nearest the median; a tie keeps the lower value.
    NearestMedian(usize),
    /// The last value, held within the range of the others without this many at each end.
    Held(usize),
}

impl Blend {
    pub(crate) fn new(mut terms: Vec<(usize, f64)>, divisor: f64, whole: bool) -> Self {
        terms.sort_unstable_by_key(|&(row, weight)| (weight != 1.0, row, weight.to_bits()));
        let full_terms = terms.partition_point(|&(_, weight)| weight == 1.0);
        Self { terms, full_terms, divisor, whole, is_group: false, parts: Vec::new() }
    }
}

impl Recipe {
    pub(crate) fn zero() -> Self {
        Self::Blend(Arc::new(Blend::new(Vec::new(), 1.0, false)))
    }

    pub(crate) fn order(over: Vec<Recipe>, statistic: Statistic) -> Self {
        Self::Order(Arc::new(Order { over, statistic }))
    }

    pub(crate) fn median(over: Vec<Recipe>) -> Self {
        let trim = (over.len() - 1) / 2;
        Self::order(over, Statistic::Trimmed(trim))
    }

    /// The weighted mean of rows and blends, folded into one blend of stored rows.
    ///
    /// Weights are finite, not negative and not all zero. Parts without weight are left out, never multiplied.
    /// The order of the terms depends on the set alone, so equal sets give equal bits.
    pub(crate) fn weighted_mean<'a>(
        parts: impl Iterator<Item = (&'a Recipe, f64)> + Clone,
    ) -> Result<Self> {
        debug_assert!(parts.clone().all(|(_, weight)| weight >= 0.0), "signs need a combination");
        let parts = parts.filter(|&(_, weight)| weight > 0.0);
        let (mut count, mut largest, mut rows_end) = (0, 0.0, 0);
        for (part, weight) in parts.clone() {
            largest = weight.max(largest);
            part.for_each_term(|row, _| (count, rows_end) = (count + 1, rows_end.max(row + 1)));
        }
        if let (Some((only, _)), None) = (parts.clone().next(), parts.clone().nth(1)) {
            return Ok(only.clone());
        }
        let parts = parts.map(|(part, weight)| (part, weight / largest));
        let divisor = compensated_sum(parts.clone().map(|(_, weight)| weight));
        let whole = parts.clone().all(|(part, _)| part.is_whole());
        let grouped = Self::fold_onto_groups(parts.clone());
        let mut terms = try_with_capacity(count.min(rows_end))?;
        if count > rows_end {
            // Many blends of the same rows: a table of totals is smaller than a list of terms.
            let mut totals = try_zeroed::<f64>(rows_end)?;
            parts.for_each(|(part, outer)| part.for_each_term(|row, w| totals[row] += outer * w));
            terms.extend(totals.into_iter().enumerate());
        } else {
            parts.for_each(|(part, outer)| {
                part.for_each_term(|row, w| terms.push((row, outer * w)))
            });
        }
        terms.retain(|&(_, weight)| weight > 0.0);
        Ok(Self::Blend(Arc::new(Blend { parts: grouped, ..Blend::new(terms, divisor, whole) })))
    }

    /// The plain mean, as a [group](Blend::is_group).
    pub(crate) fn group<'a>(members: impl Iterator<Item = &'a Recipe> + Clone) -> Result<Self> {
        let mut mean = Self::weighted_mean(members.map(|member| (member, 1.0)))?;
        // A lone member is shared, and stays as it is.
        if let Self::Blend(blend) = &mut mean
            && let Some(blend) = Arc::get_mut(blend)
        {
            blend.is_group = true;
        }
        Ok(mean)
    }

    fn has_groups(&self) -> bool {
        matches!(self, Self::Blend(blend) if blend.is_group || !blend.parts.is_empty())
    }

    /// The weight of each group and stored row in a sum; nothing if there is no group.
    fn fold_onto_groups<'a>(
        parts: impl Iterator<Item = (&'a Recipe, f64)> + Clone,
    ) -> Vec<(Recipe, f64)> {
        let (mut folded, mut places) = (Vec::new(), HashMap::new());
        if !parts.clone().any(|(part, _)| part.has_groups()) {
            return folded;
        }
        let mut add = |part: &Self, weight: f64| {
            let row = if let Self::Row(row) = part { Some(*row) } else { None };
            let place = *places.entry((part.address(), row)).or_insert(folded.len());
            folded.extend((place == folded.len()).then(|| (part.clone(), 0.0)));
            folded[place].1 += weight;
        };
        for (part, outer) in parts {
            match part {
                Self::Blend(blend) if blend.is_group => add(part, outer),
                Self::Blend(blend) if part.has_groups() => {
                    blend.parts.iter().for_each(|(part, w)| add(part, outer * w / blend.divisor));
                }
                _ => part.for_each_term(|row, share| add(&Self::Row(row), outer * share)),
            }
        }
        folded
    }

    /// The recipes that a pass must make before this one.
    pub(crate) fn ingredients(&self) -> impl Iterator<Item = &Recipe> + Clone {
        let (over, parts): (&[_], &[_]) = match self {
            Self::Row(_) => (&[], &[]),
            Self::Order(order) => (&order.over, &[]),
            Self::Blend(blend) => (&[], &blend.parts),
            Self::Combination(combination) => (&[], &combination.parts),
        };
        over.iter().chain(parts.iter().map(|(part, _)| part))
    }

    /// The identity of a recipe that is not a row, which its clones share.
    pub(crate) fn address(&self) -> Option<usize> {
        match self {
            Self::Row(_) => None,
            Self::Blend(blend) => Some(Arc::as_ptr(blend).addr()),
            Self::Combination(combination) => Some(Arc::as_ptr(combination).addr()),
            Self::Order(order) => Some(Arc::as_ptr(order).addr()),
        }
    }

    /// `origin + sum(coefficient * (part - origin))` for rows and blends, folded onto stored rows.
    pub(crate) fn combination<'a>(
        origin: &Recipe,
        parts: impl Iterator<Item = (&'a Recipe, f64)> + Clone,
    ) -> Result<Self> {
        let parts = parts.filter(|&(_, coefficient)| coefficient != 0.0);
        let origin = if let Self::Row(row) = origin { Some(*row) } else { None };
        let (mut weights, mut origin_weight) = (BTreeMap::new(), 1.0);
        for (part, coefficient) in parts.clone() {
            let mut zeros_share = 1.0;
            part.for_each_term(|row, share| {
                *weights.entry(row).or_insert(0.0) += coefficient * share;
                zeros_share -= share;
            });
            origin_weight -= if part.is_whole() { 0.0 } else { coefficient * zeros_share };
        }
        weights.retain(|&row, weight| Some(row) != origin && *weight != 0.0);
        let terms = try_collect(weights.into_iter())?;
        let has_groups = parts.clone().any(|(part, _)| part.has_groups());
        let parts = parts.filter(|_| has_groups).map(|(part, c)| (part.clone(), c)).collect();
        Ok(Self::Combination(Arc::new(Combination { origin, origin_weight, terms, parts })))
    }

    /// Whether the zero vector has no share in it.
    pub(crate) fn is_whole(&self) -> bool {
        match self {
            Self::Blend(blend) => blend.whole,
            Self::Combination(signed) => signed.origin.is_some() && signed.origin_weight == 1.0,
            Self::Row(_) | Self::Order(_) => true,
        }
    }

    /// Visits the stored rows of a row, a blend or a combination, each with its share.
    pub(crate) fn for_each_term(&self, mut visit: impl FnMut(usize, f64)) {
        match self {
            Self::Row(row) => visit(*row, 1.0),
            Self::Blend(blend) => {
                blend.terms.iter().for_each(|&(row, weight)| visit(row, weight / blend.divisor));
            }
            Self::Combination(combination) => {
                let Combination { origin, origin_weight, terms, .. } = &**combination;
                terms.iter().for_each(|&(row, weight)| visit(row, weight));
                let total: f64 = terms.iter().map(|(_, weight)| weight).sum();
                origin.iter().for_each(|&row| visit(row, origin_weight - total));
            }
            Self::Order(_) => unreachable!("an order statistic has no fixed shares"),
        }
    }

    /// Visits every stored row that this recipe reads, perhaps more than once.
    pub(crate) fn for_each_row(&self, visit: &mut impl FnMut(usize)) {
        match self {
            Self::Order(order) => order.over.iter().for_each(|part| part.for_each_row(visit)),
            _ => self.for_each_term(|row, _| visit(row)),
        }
    }

    /// Each of the first `rows` stored rows' weight in the vector; `None` for an order statistic.
    pub fn shares(&self, rows: usize) -> Option<Vec<f64>> {
        let mut shares = (!matches!(self, Self::Order(_))).then(|| vec![0.0; rows])?;
        self.for_each_term(|row, share| {
            shares.get_mut(row).into_iter().for_each(|own| *own += share)
        });
        Some(shares)
    }

    pub(crate) fn rows(rows: impl ExactSizeIterator<Item = usize>) -> Result<Vec<Self>> {
        try_collect(rows.map(Self::Row))
    }
}

/// Kahan's sum: a million weights must still add up to the last place.
fn compensated_sum(values: impl Iterator<Item = f64>) -> f64 {
    let add = |(sum, excess): (f64, f64), value: f64| {
        let next = sum + (value - excess);
        (next, (next - sum) - (value - excess))
    };
    values.fold((0.0, 0.0), add).0
}

/// A pass that reads the data and gives numbers which add up across blocks of columns.
#[derive(Debug)]
#[cfg_attr(feature = "python", derive(serde::Serialize, serde::Deserialize))]
pub enum Measure {
    /// The squared distance between every two of these, as a square matrix.
    Pairwise(Vec<Recipe>),
    /// The `leading` rows of that matrix, and then as many of the inner products of `row - center`.
    Gram {
        /// How many of the rows to measure against all.
        leading: usize,
        /// The vectors to measure.
        rows: Vec<Recipe>,
        /// Where products are taken from; `None` for some point among most of the rows.
        center: Option<Recipe>,
    },
    /// The matrix of distances for rounded copies of these, which is quicker. After it come bounds
    /// on each one's squared distance to its copy, and then the copies' squared lengths about some
    /// centre. A cell is within [`Measure::SCREEN_SLACK`] times its two lengths' sum.
    Screen(Vec<Recipe>),
    /// For each of `rows`, `|row - origin|^2` and `(row - origin) . (point - origin)`.
    Alignments {
        /// The vectors to measure.
        rows: Vec<Recipe>,
        /// The vector to compare them with.
        point: Recipe,
        /// Where all are taken from.
        origin: Recipe,
    },
    /// The squared distance from each of `rows` to each of a few `points`, a point a column.
    /// With no points, the rows are only checked for unusable values.
    DistancesTo {
        /// The vectors to measure from.
        rows: Vec<Recipe>,
        /// The vectors to measure to.
        points: Vec<Recipe>,
    },
}

macro_rules! rows_of {
    ($measure:expr) => {
        match $measure {
            Measure::Pairwise(rows)
            | Measure::Screen(rows)
            | Measure::Gram { rows, .. }
            | Measure::Alignments { rows, .. }
            | Measure::DistancesTo { rows, .. } => rows,
        }
    };
}

impl Measure {
    /// The screen's exact sums of integers are added up as floats, which costs this much.
    pub const SCREEN_SLACK: f64 = 2e-6;

    /// The vectors that it measures, and not those that it measures them from.
    pub(crate) fn rows(&self) -> &[Recipe] {
        rows_of!(self)
    }

    #[cfg(feature = "python")]
    pub(crate) fn rows_mut(&mut self) -> &mut [Recipe] {
        rows_of!(self)
    }
}
