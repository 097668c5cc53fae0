//! Measure once: distances between any means of the stored rows, from one Gram matrix.
//!
//! Mixed and clipped rows, and an iteration's points, are all means of the stored rows. If two
//! differ by the shares `delta`, their squared distance is `delta' G delta`, whatever the centre of
//! the products `G`. That cancels when the two are much nearer each other than their parts are, so
//! each answer comes with a check, and those that fail it are left to the passes.

use std::collections::HashMap;

use nalgebra::DMatrix;

use super::{Alignment, Square, lowest};
use crate::error::{Result, ensure_headroom, try_collect, try_with_capacity, try_zeroed};
use crate::passes::Source;
use crate::recipe::{Measure, Recipe};
use crate::runtime::Runtime;

/// The centre is taken again if the most central row is further from it than this many times its
/// median distance to the others, in squares.
const FAR_CENTER: f64 = 256.0;

/// A product is typically off by 1e-7 of its lengths. So a squared distance keeps five digits while
/// it is this share of what its terms would give if they were orthogonal...
const LEAST_SHARE_OF_TERMS: f64 = 1e-2;
/// ...and this share of the sums in `f64` whose difference it is.
const LEAST_SHARE_OF_SUMS: f64 = 1e-10;

/// Beyond this, sums of products could overflow. Only float64 updates get there.
const LARGEST_PRODUCT: f64 = 1e290;

/// Means of more rows than this are multiplied as dense matrices.
const FEW_TERMS: usize = 16;

/// A matrix product does not pay for so few columns.
const FEW_POINTS: usize = 5;

/// Columns of a product that one job makes.
const BAND: usize = 64;

/// The distances and products of some stored rows, and perhaps of the zero vector after them.
pub(crate) struct Geometry {
    index_of_row: HashMap<usize, usize>,
    zero: Option<usize>,
    distances: Square,
    products: DMatrix<f64>,
}

/// What [`Measure::Gram`] gave for the clients before the round, with the origin as its centre.
#[derive(Clone, Debug)]
pub struct Table<'a> {
    /// Each client's squared distances to all. Those of rejected clients are never read.
    pub distances: Vec<&'a [f64]>,
    /// Likewise its products.
    pub products: Vec<&'a [f64]>,
}

/// Vectors as shares of a geometry's rows, one to a column.
pub(crate) struct Located {
    /// Each recipe's column. Clones share one.
    columns: Vec<usize>,
    /// What is not zero in each column of `shares`, if that is little.
    few_terms: Vec<Option<Vec<(usize, f64)>>>,
    shares: DMatrix<f64>,
    /// `products * shares`.
    images: DMatrix<f64>,
    /// Each vector's squared distance from the centre.
    squared_norms: Vec<f64>,
    /// The same if its terms were orthogonal, and if they were parallel.
    orthogonal: Vec<f64>,
    parallel: Vec<f64>,
}

impl Geometry {
    /// Measures `clients` and the caller's `own` rows. It is `None` if their squares overflow.
    pub fn measure(
        source: &dyn Source,
        clients: &[usize],
        own: &[usize],
        with_zero: bool,
    ) -> Result<Option<Self>> {
        let stored = clients.iter().chain(own).copied();
        let index_of_row: HashMap<_, _> = stored.clone().zip(0..).collect();
        let rows: Vec<_> = stored.map(Recipe::Row).chain(with_zero.then(Recipe::zero)).collect();
        let (n, count) = (rows.len(), clients.len());
        let measure = |center| -> Result<[Vec<f64>; 2]> {
            let mut distances =
                source.measure(&Measure::Gram { leading: n, rows: rows.clone(), center })?;
            let products = try_collect(distances.drain(n * n..))?;
            distances.shrink_to_fit();
            Ok([distances, products])
        };
        let mut matrices = measure(None)?;
        if let Some(central) = better_center(&matrices, n, count) {
            drop(matrices);
            matrices = measure(Some(rows[central].clone()))?;
        }
        Ok(Self::new(index_of_row, with_zero.then_some(n - 1), matrices))
    }

    /// From what was measured beforehand, with the origin for its centre; `None` if that is too far
    /// from the clients.
    pub fn from_table(
        runtime: &Runtime,
        table: &Table,
        clients: &[usize],
        origin: &Recipe,
    ) -> Result<Option<Self>> {
        let (count, n) = (clients.len(), clients.len() + 1);
        let copy = |rows: &[&[f64]]| {
            Square::filled(runtime, n, &|at, cells| {
                let Some(&row) = clients.get(at) else { return };
                cells.iter_mut().zip(clients).for_each(|(cell, &other)| *cell = rows[row][other]);
            })
        };
        let mut matrices = [copy(&table.distances)?.values, copy(&table.products)?.values];
        for (at, &client) in clients.iter().enumerate() {
            let norm = table.products[client][client];
            (matrices[0][at * n + count], matrices[0][count * n + at]) = (norm, norm);
        }
        if better_center(&matrices, n, count).is_some() {
            return Ok(None);
        }
        let mut index_of_row: HashMap<_, _> = clients.iter().copied().zip(0..).collect();
        origin.for_each_row(&mut |row| index_of_row.extend([(row, count)]));
        Ok(Self::new(index_of_row, (!origin.is_whole()).then_some(count), matrices))
    }

    fn new(
        index_of_row: HashMap<usize, usize>,
        zero: Option<usize>,
        [values, products]: [Vec<f64>; 2],
    ) -> Option<Self> {
        let n = values.len().isqrt();
        let products = DMatrix::from_vec(n, n, products);
        let is_in_range =
            products.diagonal().iter().all(|&squared_norm| squared_norm < LARGEST_PRODUCT);
        is_in_range.then_some(Self {
            index_of_row,
            zero,
            distances: Square { n, values },
            products,
        })
    }

    /// The squared distances between `rows`, if all are stored rows that were measured.
    pub fn between_stored(&self, runtime: &Runtime, rows: &[Recipe]) -> Result<Option<Square>> {
        let index = |row: &Recipe| match row {
            Recipe::Row(row) => self.index_of_row.get(row).copied(),
            _ => None,
        };
        let Some(indices) = rows.iter().map(index).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        self.distances.among(runtime, &indices, |squared| squared).map(Some)
    }

    /// How each of some stored rows lies to `point`, and the point's own squared length.
    pub fn alignments(
        &self,
        runtime: &Runtime,
        rows: &[usize],
        point: &Recipe,
        origin: &Recipe,
    ) -> Result<Option<(Vec<Alignment>, f64)>> {
        let located = self.locate(runtime, &[point.clone(), origin.clone()])?;
        let Some(located) = located.filter(|located| !self.cancels_in(located)) else {
            return Ok(None);
        };
        let ([to_point, to_origin], images) =
            ([0, 1].map(|at| located.columns[at]), &located.images);
        let origin = located.shares.column(to_origin).imax();
        let product = |row: usize| {
            (images[(row, to_point)] - images[(origin, to_point)])
                - (images[(row, to_origin)] - images[(origin, to_origin)])
        };
        let each = rows.iter().map(|row| self.index_of_row[row]);
        let each = each.map(|row| Alignment {
            squared_norm: self.distances.row(origin)[row],
            product: product(row),
        });
        let own: f64 = located
            .shares
            .column(to_point)
            .iter()
            .enumerate()
            .map(|(row, share)| share * product(row))
            .sum();
        Ok(Some((try_collect(each)?, own.max(0.0))))
    }

    /// `None` if a recipe is an order statistic, or reads a row that was not measured.
    pub fn locate(&self, runtime: &Runtime, recipes: &[Recipe]) -> Result<Option<Located>> {
        let (mut distinct, mut columns, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        for recipe in recipes {
            let fresh = distinct.len();
            let column = recipe.address().map_or(fresh, |key| *known.entry(key).or_insert(fresh));
            distinct.extend((column == fresh).then_some(recipe));
            columns.push(column);
        }
        let (size, count) = (self.distances.n, distinct.len());
        ensure_headroom(4 * size * count * size_of::<f64>())?;
        let (mut shares, mut few_terms) = (DMatrix::zeros(size, count), Vec::new());
        for (column, recipe) in distinct.into_iter().enumerate() {
            let Some(terms) = self.terms_of(recipe) else { return Ok(None) };
            terms.iter().for_each(|&(row, share)| shares[(row, column)] += share);
            few_terms.push((terms.len() <= FEW_TERMS).then_some(terms));
        }
        let images = transposed_times(runtime, &self.products, &shares, &few_terms)?;
        let lengths = self.products.diagonal().map(f64::sqrt);
        let scaled = || shares.column_iter().map(|column| column.component_mul(&lengths));
        let with_images = shares.column_iter().zip(images.column_iter());
        Ok(Some(Located {
            squared_norms: with_images.map(|(shares, image)| shares.dot(&image)).collect(),
            orthogonal: scaled().map(|terms| terms.norm_squared()).collect(),
            parallel: scaled().map(|terms| terms.abs().sum().powi(2)).collect(),
            columns,
            few_terms,
            shares,
            images,
        }))
    }

    /// Whether huge terms cancel in one of these vectors, as two attackers' can in a bucket.
    pub fn cancels_in(&self, located: &Located) -> bool {
        let mut lengths: Vec<f64> = self.products.diagonal().iter().copied().collect();
        let middle = lengths.len() / 2;
        let typical = *lengths.select_nth_unstable_by(middle, f64::total_cmp).1;
        let mut each = located.squared_norms.iter().zip(&located.orthogonal);
        each.any(|(&whole, &terms)| whole.max(typical) < LEAST_SHARE_OF_TERMS * terms)
    }

    fn terms_of(&self, recipe: &Recipe) -> Option<Vec<(usize, f64)>> {
        if matches!(recipe, Recipe::Order(_)) {
            return None;
        }
        let mut terms = Vec::new();
        recipe.for_each_term(|row, share| terms.push((row, share)));
        for (row, _) in &mut terms {
            *row = *self.index_of_row.get(row)?;
        }
        if !recipe.is_whole() {
            terms.push((self.zero?, 1.0 - terms.iter().map(|(_, share)| share).sum::<f64>()));
        }
        Some(terms)
    }

    /// The squared distance from each of `rows` to each of `points`, a row after a row. With
    /// `checked`, those that may have lost their accuracy are NaN.
    pub fn squared_distances(
        &self,
        runtime: &Runtime,
        rows: &Located,
        points: &Located,
        checked: bool,
    ) -> Result<Vec<f64>> {
        let is_square = std::ptr::eq(rows, points);
        let mut apart = transposed_times(runtime, &points.images, &rows.shares, &rows.few_terms)?;
        let squared_lengths = self.products.diagonal();
        for (row, mut cells) in apart.column_iter_mut().enumerate() {
            runtime.poll_every((row + 1) * BAND - 1)?;
            for (point, cell) in
                cells.iter_mut().enumerate().take(if is_square { row } else { usize::MAX })
            {
                if let (Some([(a, 1.0)]), Some([(b, 1.0)])) =
                    (rows.few_terms[row].as_deref(), points.few_terms[point].as_deref())
                {
                    *cell = self.distances.row(*a)[*b];
                    continue;
                }
                *cell =
                    (rows.squared_norms[row] + points.squared_norms[point] - 2.0 * *cell).max(0.0);
                let orthogonal = || -> f64 {
                    let deltas = rows.shares.column(row) - points.shares.column(point);
                    deltas.component_mul(&deltas).dot(&squared_lengths)
                };
                let at_most = 2.0 * (rows.orthogonal[row] + points.orthogonal[point]);
                if checked
                    && (*cell < LEAST_SHARE_OF_SUMS * (rows.parallel[row] + points.parallel[point])
                        || (*cell < LEAST_SHARE_OF_TERMS * at_most
                            && *cell < LEAST_SHARE_OF_TERMS * orthogonal()))
                {
                    *cell = f64::NAN;
                }
            }
        }
        if is_square {
            apart.fill_lower_triangle_with_upper_triangle();
            apart.fill_diagonal(0.0);
        }
        if apart.shape() == (points.columns.len(), rows.columns.len()) {
            return Ok(apart.data.into());
        }
        let mut distances = try_with_capacity(rows.columns.len() * points.columns.len())?;
        for &row in &rows.columns {
            distances.extend(points.columns.iter().map(|&point| apart[(point, row)]));
        }
        Ok(distances)
    }
}

/// The most central of the first `count` rows of `n`, if the matrices' centre is far from most.
fn better_center([distances, products]: &[Vec<f64>; 2], n: usize, count: usize) -> Option<usize> {
    let norms: Vec<f64> = products.iter().step_by(n + 1).take(count).copied().collect();
    let reach = |row: usize| {
        *distances[row * n..][..count].to_vec().select_nth_unstable_by(count / 2, f64::total_cmp).1
    };
    // A majority that is close together and far from the centre has the median length.
    let middling = lowest(&norms, count)[count / 2];
    let is_far = norms[middling] > FAR_CENTER * reach(middling);
    is_far.then(|| lowest(&(0..count).map(reach).collect::<Vec<_>>(), 1)[0])
}

impl Located {
    /// Each vector's squared distance from the geometry's centre, which lies among most rows.
    pub fn squared_norms(&self) -> Vec<f64> {
        self.columns.iter().map(|&column| self.squared_norms[column]).collect()
    }
}

/// `left' * shares`.
fn transposed_times(
    runtime: &Runtime,
    left: &DMatrix<f64>,
    shares: &DMatrix<f64>,
    few_terms: &[Option<Vec<(usize, f64)>>],
) -> Result<DMatrix<f64>> {
    let mut values = try_zeroed(left.ncols() * shares.ncols())?;
    runtime.for_each_chunk(&mut values, left.ncols().max(1) * BAND, &|band, cells| {
        let few_terms = few_terms.chunks(BAND).nth(band).unwrap_or_default();
        let shares = shares.columns(band * BAND, few_terms.len());
        if few_terms.iter().all(Option::is_some) {
            for (at, column) in left.column_iter().enumerate() {
                for (cell, terms) in cells[at..].iter_mut().step_by(left.ncols()).zip(few_terms) {
                    *cell = terms.iter().flatten().map(|&(row, share)| share * column[row]).sum();
                }
            }
        } else if shares.ncols().min(left.ncols()) <= FEW_POINTS {
            cells.copy_from_slice(left.tr_mul(&shares).as_slice());
        } else {
            cells.copy_from_slice((shares.transpose() * left).transpose().as_slice());
        }
    })?;
    Ok(DMatrix::from_vec(left.ncols(), shares.ncols(), values))
}
