//! The top eigenpair of the updates' covariance, from their distances alone.

use nalgebra::{DMatrix, DVector};

use super::square::{DISTANCE_CAP, Square};
use crate::error::Result;
use crate::runtime::Runtime;

/// Matrices up to this size are solved directly. Larger ones' Krylov spaces grow by this much
/// between two looks at the residual.
const KRYLOV_STEP: usize = 24;

/// Sizes at which to look before that, as a clear gap is found sooner.
const EARLY_LOOKS: [usize; 2] = [8, 14];

/// The size at which a Krylov space starts again from its best vector.
const MAX_KRYLOV_SIZE: usize = 8 * KRYLOV_STEP;

const MAX_RESTARTS: usize = 20;

/// The residual of a solved eigenpair, beside its value: far below the distances' own errors.
const TOLERANCE: f64 = 1e-9;

/// The direction in which weighted rows vary most.
pub(super) struct TopComponent {
    pub variance: f64,
    /// Each row's squared offset from the mean in that direction, up to one common factor.
    pub squared_projections: Vec<f64>,
}

/// Only `rows` are read, so an outlier that has been dropped costs the rest no precision.
pub(super) fn top_component(
    runtime: &Runtime,
    distances: &Square,
    rows: &[usize],
    weights: &[f64],
) -> Result<TopComponent> {
    let (count, total) = (rows.len(), weights.iter().sum::<f64>());
    let shares = DVector::from_iterator(count, weights.iter().map(|weight| weight / total));
    // Centring turns these into dot products about the weighted mean.
    let mut gram = distances.among(runtime, rows, |squared| squared.min(DISTANCE_CAP) / -2.0)?;
    let scale = (-2.0 * gram.center(runtime, shares.as_slice())?).max(f64::MIN_POSITIVE);
    let roots = shares.map(f64::sqrt);
    let project = |vector: &DVector<f64>| {
        let image = gram.times(runtime, vector.component_mul(&roots).as_slice())?;
        Ok(DVector::from_vec(image) / scale)
    };
    let apply = |vector: &DVector<f64>| {
        project(vector).map(|image: DVector<f64>| image.component_mul(&roots))
    };
    let (value, vector) = if count <= KRYLOV_STEP {
        top_eigenpair(DMatrix::from_fn(count, count, |i, j| {
            roots[i] * gram.row(i)[j] * roots[j] / scale
        }))
    } else {
        restarted_lanczos(runtime, count, apply)?
    };
    let projections = project(&vector)?;
    let largest = projections.amax().max(f64::MIN_POSITIVE);
    let squared_projections = projections.iter().map(|along| (along / largest).powi(2)).collect();
    Ok(TopComponent { variance: value * scale, squared_projections })
}

fn top_eigenpair(matrix: DMatrix<f64>) -> (f64, DVector<f64>) {
    let eigen = matrix.symmetric_eigen();
    let (index, value) = eigen.eigenvalues.argmax();
    (value, eigen.eigenvectors.column(index).into())
}

/// The top eigenpair of a symmetric operator with a norm of about 1 or less.
fn restarted_lanczos(
    runtime: &Runtime,
    size: usize,
    apply: impl Fn(&DVector<f64>) -> Result<DVector<f64>>,
) -> Result<(f64, DVector<f64>)> {
    let mut generator = fastrand::Rng::with_seed(0);
    let mut best = (0.0, DVector::from_fn(size, |_, _| generator.f64() - 0.5).normalize());
    for _ in 0..MAX_RESTARTS {
        let (mut basis, mut diagonal, mut beside) = (vec![best.1], Vec::new(), Vec::new());
        loop {
            runtime.poll()?;
            let (count, last) = (basis.len(), &basis[basis.len() - 1]);
            let mut next = apply(last)?;
            diagonal.push(next.dot(last));
            let length = next.norm();
            // The last two take nearly all of it; then a round over all removes what rounding left.
            for known in basis.iter().rev().take(2).chain(&basis) {
                next.axpy(-next.dot(known), known, 1.0);
            }
            let rest = next.norm();
            let is_exhausted = rest <= 1e-12 * length;
            if is_exhausted || count % KRYLOV_STEP == 0 || EARLY_LOOKS.contains(&count) {
                let cell = |i: usize, j: usize| match i.abs_diff(j) {
                    0 => diagonal[i],
                    1 => beside[i.min(j)],
                    _ => 0.0,
                };
                let (value, coordinates) = top_eigenpair(DMatrix::from_fn(count, count, cell));
                let is_solved =
                    is_exhausted || rest * coordinates[count - 1].abs() <= TOLERANCE * value.abs();
                if is_solved || count == MAX_KRYLOV_SIZE {
                    best = (value, DMatrix::from_columns(&basis) * coordinates);
                    if is_solved {
                        return Ok(best);
                    }
                    break;
                }
            }
            beside.push(rest);
            basis.push(next / rest);
        }
    }
    Ok(best)
}
