//! The best Krum scorers without every score.
//!
//! ```text
//! bound every score from both sides, in low precision
//! while a row that is in may be worse than one that is out:
//!     measure exactly the rows whose bounds lie across the cut
//! ```

use super::krum::{quick_sum_of_lowest, sum_of_lowest};
use super::{Cohort, lowest};
use crate::error::{Result, try_collect, try_zeroed};
use crate::recipe::Measure;

/// The error bounds of float64 scores this small have underflowed.
const UNDERFLOW_NEAR: f64 = 1e-280;

/// So many rows are measured against all by differences, and more by packed products.
const FEW_RIVALS: usize = 12;

/// A selection of several leaves a share of the rows in doubt, which only pays among many.
const MIN_ROWS_FOR_SEVERAL: usize = 256;

/// The `count` rows with the lowest scores, in no order; `None` if measuring all pairs is quicker.
pub(super) fn best(cohort: &Cohort, f: usize, count: usize) -> Result<Option<Vec<usize>>> {
    let (n, terms) = (cohort.len(), cohort.len() - f - 1);
    // After a step that measured, the geometry has every score for less.
    if count == n
        || cohort.expects_all_pairs()
        || !cohort.source.screen_pays(n)
        || (count > 1 && n < MIN_ROWS_FOR_SEVERAL)
    {
        return Ok(None);
    }
    let mut bounds = score_bounds(cohort, terms)?;
    let (mut is_exact, mut budget) = (vec![false; n], n / 2);
    loop {
        let middles: Vec<f64> =
            bounds.iter().map(|&(low, high)| f64::midpoint(low, high)).collect();
        let ranked = lowest(&middles, n);
        let (inside, outside) = ranked.split_at(count);
        let worst_in = inside.iter().map(|&row| bounds[row].1).fold(0.0, f64::max);
        let best_out = outside.iter().map(|&row| bounds[row].0).fold(f64::INFINITY, f64::min);
        if worst_in > 0.0 && worst_in < UNDERFLOW_NEAR {
            return Ok(None);
        }
        let rivals = inside.iter().filter(|&&row| bounds[row].1 >= best_out);
        let rivals = rivals.chain(outside.iter().filter(|&&row| bounds[row].0 <= worst_in));
        let mut open: Vec<usize> = rivals.copied().filter(|&row| !is_exact[row]).collect();
        if open.is_empty() {
            return Ok(Some(inside.to_vec()));
        }
        // True scores lie far nearer the middles than the bounds say, so these usually settle it.
        let cut = middles[inside[count - 1]]..=middles[outside[0]];
        let spans_cut =
            |row: &usize| bounds[*row].0 <= *cut.end() && bounds[*row].1 >= *cut.start();
        if open.iter().any(spans_cut) {
            open.retain(spans_cut);
        }
        // Colluders' copies are all settled by measuring one, so a long list starts small.
        if open.len() > n / 8 && !is_exact.contains(&true) {
            open.truncate(2);
        }
        if open.len() > budget {
            return Ok(None);
        }
        budget -= open.len();
        let exact = distances_from(cohort, &open)?;
        let scores =
            cohort.runtime.map(open.len(), &|at| Ok(sum_of_lowest(exact[at].clone(), terms)))?;
        for (distances, score) in exact.iter().zip(scores) {
            for copy in (0..n).filter(|&row| distances[row] == 0.0) {
                (bounds[copy], is_exact[copy]) = ((score, score), true);
            }
        }
    }
}

/// The exact squared distances from each of some rows to all, in one read.
fn distances_from(cohort: &Cohort, some: &[usize]) -> Result<Vec<Vec<f64>>> {
    let (n, leading) = (cohort.len(), some.len());
    if leading <= FEW_RIVALS {
        let values = cohort.read_distances_to(&cohort.some_rows(some)?)?;
        let column = |at: usize| try_collect(values[at..].iter().copied().step_by(leading));
        return (0..leading).map(column).collect();
    }
    let order: Vec<_> =
        some.iter().copied().chain((0..n).filter(|row| !some.contains(row))).collect();
    let rows = cohort.some_rows(&order)?;
    let values = cohort.source.measure(&Measure::Gram { leading, rows, center: None })?;
    let in_place = |measured: &[f64]| {
        let mut distances = try_zeroed(n)?;
        order.iter().zip(measured).for_each(|(&row, &squared)| distances[row] = squared);
        Ok(distances)
    };
    values.chunks(n).take(leading).map(in_place).collect()
}

/// A lower and an upper bound on each row's sum of its `terms` lowest distances.
fn score_bounds(cohort: &Cohort, terms: usize) -> Result<Vec<(f64, f64)>> {
    let (n, screen) = (cohort.len(), cohort.source.measure(&Measure::Screen(cohort.all_rows()?))?);
    let (squared_errors, squared_norms) = screen[n * n..].split_at(n);
    let errors: Vec<f64> = squared_errors.iter().map(|squared| squared.sqrt()).collect();
    cohort.runtime.map(n, &|row| {
        let (mut lower, mut upper) = (vec![0.0; n], vec![0.0; n]);
        for (other, &squared) in screen[row * n..][..n].iter().enumerate() {
            let slack = Measure::SCREEN_SLACK * (squared_norms[row] + squared_norms[other]);
            let error = errors[row] + errors[other];
            // (d +- e)^2, from one square root.
            let cross = 2.0 * error * (squared + slack).abs().sqrt();
            let (low, high) = (squared - slack - cross, squared + slack + cross + error * error);
            let is_finite = high.is_finite();
            lower[other] = if is_finite && low > 0.0 { low } else { 0.0 };
            upper[other] = if is_finite { high.abs() } else { f64::INFINITY };
        }
        (lower[row], upper[row]) = (0.0, 0.0);
        Ok((quick_sum_of_lowest(lower, terms), quick_sum_of_lowest(upper, terms)))
    })
}
