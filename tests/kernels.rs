//! Every instruction set of this processor against plain `f64` code, through the Rust API.

use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use robustcore::rules::{self, Rule};
use robustcore::{
    Element, Error, InstructionSet, Layer, Measure, Passes, Recipe, Round, Runtime, Source,
    aggregate_with,
};

trait Number: Element {
    const EPSILON: f64;
    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $from:expr;)+) => {$(
        impl Number for $type {
            const EPSILON: f64 = 1.0 / (1_u64 << (<$type>::MANTISSA_DIGITS - 1)) as f64;
            fn from_f64(value: f64) -> Self {
                $from(value)
            }
            fn to_f64(self) -> f64 {
                self.into()
            }
        }
    )+};
}

numbers! {
    f16: f16::from_f64;
    bf16: bf16::from_f64;
    f32: |value| value as f32;
    f64: |value| value;
}

fn runtimes() -> impl Iterator<Item = Runtime<'static>> {
    let sets = InstructionSet::available().into_iter();
    sets.map(|instructions| Runtime { instructions, ..Runtime::default() })
}

/// Multiples of 2^-20, so that the references' `f64` sums are exact.
fn random_rows<T: Number>(n: usize, d: usize) -> Vec<Vec<T>> {
    let mut generator = fastrand::Rng::with_seed((n * 1000 + d) as u64);
    let mut value =
        || T::from_f64(f64::from(generator.i32(-1 << 20..1 << 20)) / f64::from(1 << 20));
    (0..n).map(|_| (0..d).map(|_| value()).collect()).collect()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn mean_around_median(sorted: &[f64], count: usize) -> f64 {
    let median = f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2]);
    let mut nearest = sorted.to_vec();
    nearest.sort_by(|a, b| (a - median).abs().total_cmp(&(b - median).abs()));
    mean(&nearest[..count])
}

fn check_coordinates<T: Number>(n: usize, d: usize) {
    let (rows, f, middle) = (random_rows::<T>(n, d), (n - 1) / 3, (n - 1) / 2);
    let sorted_column = |column: usize| {
        let mut values: Vec<f64> = rows.iter().map(|row| row[column].to_f64()).collect();
        values.sort_by(f64::total_cmp);
        values
    };
    let columns: Vec<_> = (0..d).map(sorted_column).collect();
    let check = |rule: &dyn Rule, reference: &dyn Fn(&[f64]) -> f64| {
        let expected: Vec<f64> = columns.iter().map(|column| reference(column)).collect();
        for runtime in runtimes() {
            let (value, _) = aggregate_with(runtime, &rows, rule, &[]).unwrap();
            let (name, set) = (rule.profile().name, runtime.instructions.name());
            for (found, expected) in value.iter().zip(&expected) {
                let error = (found.to_f64() - expected).abs();
                assert!(error <= T::EPSILON, "{name} on {set}, {n} x {d}: off by {error}");
            }
        }
    };
    check(&rules::Mean::default(), &mean);
    check(&rules::Median, &|sorted| mean(&sorted[middle..n - middle]));
    check(&rules::TrimmedMean::Count(f), &|sorted| mean(&sorted[f..n - f]));
    check(&rules::MeanAroundMedian { f }, &|sorted| mean_around_median(sorted, n - f));
}

fn check_distances<T: Number>(rows: &[Vec<T>]) {
    let distance = |a: &[T], b: &[T]| -> f64 {
        a.iter().zip(b).map(|(a, b)| (a.to_f64() - b.to_f64()).powi(2)).sum()
    };
    let expected: Vec<_> = rows.iter().flat_map(|a| rows.iter().map(|b| distance(a, b))).collect();
    let layers = [Layer::from_rows(rows).unwrap()];
    for runtime in runtimes() {
        let round = Round { clients: rows.len(), ..Round::default() };
        let passes = Passes::new(&layers, runtime).unwrap();
        let (found, _) = round.squared_distances(&passes, runtime).unwrap();
        assert_eq!(found.len(), expected.len());
        for (found, expected) in found.iter().zip(&expected) {
            let set = runtime.instructions.name();
            assert!((found - expected).abs() <= 1e-5 * expected, "{set}: {found} for {expected}");
        }
    }
}

#[test]
fn coordinate_rules_match_for_every_n() {
    for n in (1..=300).chain([511, 513, 1023, 1025, 2049, 4100]) {
        check_coordinates::<f32>(n, 1 + n % 37);
        check_coordinates::<f64>(n, 1 + n % 19);
    }
}

#[test]
fn every_type_matches_for_ragged_d() {
    fn check<T: Number>(d: usize) {
        check_coordinates::<T>(6, d);
        check_distances(&random_rows::<T>(6, d));
    }
    for d in (0..70).chain([1023, 1024, 1025, 30_001]) {
        check::<f16>(d);
        check::<bf16>(d);
        check::<f32>(d);
        check::<f64>(d);
    }
}

#[test]
fn distances_match_for_every_n() {
    for n in (1..=130).chain([255, 256, 257, 300, 530]) {
        check_distances(&random_rows::<f32>(n, 1 + n % 23));
        check_distances(&random_rows::<f64>(n, 1 + n % 11));
    }
}

#[test]
fn every_unusable_value_is_found_where_it_is() {
    let rules: [&dyn Rule; 4] =
        [&rules::Mean::default(), &rules::Median, &rules::Krum { f: 1 }, &rules::Cge { f: 1 }];
    for (position, bad) in (0..70).zip([f32::NAN, f32::INFINITY, -f32::NAN].iter().cycle()) {
        let (mut rows, row) = (random_rows::<f32>(21, 70), position % 21);
        rows[row][position] = *bad;
        let mut others = rows.clone();
        others.remove(row);
        for (runtime, rule) in runtimes().flat_map(|runtime| rules.map(|rule| (runtime, rule))) {
            let (value, report) = aggregate_with(runtime, &rows, rule, &[]).unwrap();
            let found: Vec<_> = report.flaws.iter().map(|flaw| (flaw.row, flaw.position)).collect();
            assert_eq!(found, [(row, position)]);
            assert_eq!(value, aggregate_with(runtime, &others, rule, &[]).unwrap().0);
        }
    }
}

#[test]
fn mistakes_and_interrupts_are_errors() {
    let rows = random_rows::<f32>(20, 5);
    let error = robustcore::aggregate(&rows, &rules::Bulyan { f: 6, ..Default::default() }, &[]);
    let message =
        "Bulyan needs n >= 4f + 3 = 27 clients for f=6, got 20; the largest f for 20 is 4";
    assert_eq!(error.unwrap_err().to_string(), message);
    let ragged = robustcore::squared_distances(&[vec![1.0_f32], vec![]]);
    assert!(matches!(ragged, Err(Error::Argument(_))));
    let runtime = Runtime { interrupted: &|| true, ..Runtime::default() };
    assert!(matches!(aggregate_with(runtime, &rows, &rules::Median, &[]), Err(Error::Interrupted)));
}

fn robust_rules(f: usize) -> Vec<Box<dyn Rule>> {
    vec![
        Box::new(rules::Median),
        Box::new(rules::TrimmedMean::Count(f)),
        Box::new(rules::Krum { f }),
        Box::new(rules::MultiKrum { f, m: None }),
        Box::new(rules::Bulyan { f, ..Default::default() }),
        Box::new(rules::GeometricMedian::default()),
        Box::new(rules::MeanAroundMedian { f }),
        Box::new(rules::Aksel { f }),
        Box::new(rules::Medoid),
        Box::new(rules::Mda { f }),
        Box::new(rules::Smea { f }),
        Box::new(rules::Caf { f }),
        Box::new(rules::TemperedMean { f }),
    ]
}

fn value_of(rows: &[Vec<f64>], rule: &dyn Rule) -> Vec<f64> {
    robustcore::aggregate(rows, rule, &[]).unwrap().0
}

fn are_close(a: &[f64], b: &[f64]) -> bool {
    a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-4)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn distances_hold_at_any_scale(
        rows in prop::collection::vec(prop::collection::vec(any::<f32>(), 19), 1..12),
        exponent in -149..0,
    ) {
        // Each row comes with a copy, and with a twin that differs in one tiny value.
        let twin = |row: &Vec<f32>| [&row[1..], &[2_f64.powi(exponent) as f32]].concat();
        let base = |row: &Vec<f32>| [&row[1..], &[0.0]].concat();
        let rows: Vec<_> = rows.iter().flat_map(|row| [base(row), base(row), twin(row)]).collect();
        check_distances(&rows);
    }

    #[test]
    fn the_order_of_clients_does_not_matter(n in 11_usize..16, d in 8_usize..40, seed: u64) {
        let rows = random_rows::<f64>(n, d);
        let mut shuffled = rows.clone();
        fastrand::Rng::with_seed(seed).shuffle(&mut shuffled);
        // MDA's ties go by position, and are common.
        for rule in robust_rules(2).iter().filter(|rule| rule.profile().name != "mda") {
            let (a, b) = (value_of(&rows, rule.as_ref()), value_of(&shuffled, rule.as_ref()));
            prop_assert!(are_close(&a, &b), "{}", rule.profile().name);
        }
    }

    #[test]
    fn results_follow_translation_and_scale(d in 8_usize..40, shift in -1000..1000, power in -60..60) {
        let (rows, scale) = (random_rows::<f64>(12, d), 2_f64.powi(power));
        let moved = |row: &Vec<f64>| row.iter().map(|x| (x + f64::from(shift)) * scale).collect();
        let moved: Vec<Vec<f64>> = rows.iter().map(moved).collect();
        for rule in robust_rules(2) {
            let back = value_of(&moved, rule.as_ref()).into_iter().map(|x| x / scale - f64::from(shift));
            let same = are_close(&back.collect::<Vec<_>>(), &value_of(&rows, rule.as_ref()));
            prop_assert!(same, "{}", rule.profile().name);
        }
    }

    #[test]
    fn hostile_rows_cannot_move_the_result_far(
        hostile in prop::collection::vec(prop::collection::vec(prop::num::f32::ANY, 5), 0..=3),
        place in 0_usize..12,
    ) {
        let mut rows = random_rows::<f32>(15 - hostile.len(), 5);
        rows.splice(place..place, hostile);
        for (runtime, rule) in runtimes().flat_map(|r| robust_rules(3).into_iter().map(move |rule| (r, rule))) {
            let (value, _) = aggregate_with(runtime, &rows, rule.as_ref(), &[]).unwrap();
            prop_assert!(value.iter().all(|x| x.abs() < 10.0), "{}: {value:?}", rule.profile().name);
        }
    }
}

/// Rows at a scale, with some made tiny, huge or equal, long enough for Krum's screen.
fn awkward_rows<T: Number>(case: usize, scale: f64) -> Vec<Vec<T>> {
    let (n, d) = (160 + 37 * case, 4096 + 301 * case);
    let mut rows = random_rows::<f64>(n, d);
    let first = rows[0].clone();
    for (row, values) in rows.iter_mut().enumerate() {
        for (column, (value, first)) in values.iter_mut().zip(&first).enumerate() {
            *value = match case {
                1 => 1000.0 * first + *value / 1000.0,
                2 if row % 5 == 0 => first / 8.0,
                3 if row % 4 == 0 => *value * 1e6,
                4 if column == row => 1e4,
                5 => *first,
                _ => *value,
            } * scale;
        }
    }
    rows.iter().map(|row| row.iter().map(|&value| T::from_f64(value)).collect()).collect()
}

fn check_screen<T: Number>(rows: &[Vec<T>]) {
    let (n, layers) = (rows.len(), [Layer::from_rows(rows).unwrap()]);
    let (exact, f) = (robustcore::squared_distances(rows).unwrap(), n / 4);
    let scores = robustcore::aggregate(rows, &rules::Krum { f }, &[]).unwrap().1.scores.unwrap();
    for runtime in runtimes() {
        let passes = Passes::new(&layers, runtime).unwrap();
        assert!(passes.screen_pays(n));
        let screen = passes.measure(&Measure::Screen((0..n).map(Recipe::Row).collect())).unwrap();
        for (a, b) in (0..n).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let (errors, norms) = screen[n * n..].split_at(n);
            let (squared, slack) =
                (screen[a * n + b], Measure::SCREEN_SLACK * (norms[a] + norms[b]));
            let (allowed, expected) =
                (errors[a].sqrt() + errors[b].sqrt(), exact[a * n + b].sqrt());
            let found = expected.clamp((squared - slack).max(0.0).sqrt(), (squared + slack).sqrt());
            assert!(
                (found - expected).abs() <= allowed + 1e-6 * expected,
                "{found} for {expected}"
            );
        }
        for m in [1, n / 2, n - f] {
            let round = Round { clients: n, skip_scores: true, ..Round::default() };
            let rule = rules::MultiKrum { f, m: Some(m) };
            let selected = round.run(&rule, &passes, runtime, None).unwrap().1.selected.unwrap();
            assert_eq!(selected.len(), m);
            for &(row, score) in scores.iter().filter(|(row, _)| !selected.contains(row)) {
                let beats = |&kept: &usize| {
                    score < scores[kept].1 * (1.0 - 1e-6)
                        || (row < kept && exact[row * n + kept] == 0.0)
                };
                assert!(!selected.iter().any(beats));
            }
        }
    }
}

#[test]
fn the_screen_bounds_every_distance_and_keeps_krums_picks() {
    for (case, scale) in [1.0, 1e-3, 1e-41, 1e30, 1e-20, 3e38].into_iter().enumerate() {
        check_screen(&awkward_rows::<f32>(case, scale));
    }
    check_screen(&awkward_rows::<f64>(1, 1e-100));
    check_screen(&awkward_rows::<f64>(3, 1e100));
    check_screen(&awkward_rows::<bf16>(0, 1.0));
}
