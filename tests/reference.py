"""Every rule and step in plain float64, straight from its definition. Slow on purpose.

``x`` is always an ``(n, d)`` matrix of usable updates. The functions are named as in
``rules.RULES`` and ``rules.STEPS``, and take those classes' fields.
"""

import inspect
import math
from fractions import Fraction
from itertools import combinations
from typing import NamedTuple

import numpy as np


class Outcome(NamedTuple):
    value: np.ndarray
    selected: list[int] | None = None
    scores: np.ndarray | None = None


def aggregate(x, rule, pre=(), origin=None):
    """What ``robustcore.aggregate`` should give. After bucketing, positions are the groups'."""
    x = np.asarray(x).astype(np.float64)
    origin = np.zeros(x.shape[1]) if origin is None else np.asarray(origin, np.float64)
    return _apply(rule, after_steps(x, pre, origin), origin)


def after_steps(x, steps, origin):
    for step in steps:
        x = _apply(step, x, origin)
    return x


def _apply(stage, x, origin):
    function = globals()[stage.name]
    wanted = list(inspect.signature(function).parameters)[1:]
    wanted = [name for name in wanted if name == "origin" or hasattr(stage, name)]
    return function(x, *(origin if name == "origin" else getattr(stage, name) for name in wanted))


def _squared_distances_to(x, point):
    return ((x - point) ** 2).sum(axis=1)


def squared_distances(x):
    return np.array([_squared_distances_to(x, row) for row in x])


def _mean_of(x, selected, scores=None):
    return Outcome(x[list(selected)].mean(axis=0), [int(i) for i in selected], scores)


def _mean_of_best(x, scores, count):
    return _mean_of(x, np.argsort(scores, kind="stable")[:count], scores)


def _clip(vectors, radius):
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors * np.divide(radius, norms, out=np.ones_like(norms), where=norms > radius)


# Rules by coordinate


def mean(x, weights=None):
    return Outcome(np.average(x, axis=0, weights=weights))


def median(x):
    ordered = np.sort(x, axis=0)
    return Outcome((ordered[(len(x) - 1) // 2] + ordered[len(x) // 2]) / 2)


def trimmed_mean(x, f, beta=None):
    if f is None:
        f = math.floor(Fraction(beta).limit_denominator(10**6) * len(x))
    return Outcome(np.sort(x, axis=0)[f : len(x) - f].mean(axis=0))


def mean_around_median(x, f):
    ordered = np.sort(x, axis=0)  # so that a stable sort by nearness puts the lower value first
    nearest = np.argsort(abs(ordered - median(x).value), axis=0, kind="stable")[: len(x) - f]
    return Outcome(np.take_along_axis(ordered, nearest, axis=0).mean(axis=0))


# Krum and its kin


def krum_scores(distances, neighbours):
    return np.sort(distances, axis=1)[:, 1 : neighbours + 1].sum(axis=1)


def multi_krum(x, f, m=None):
    scores = krum_scores(squared_distances(x), len(x) - f - 2)
    return _mean_of_best(x, scores, len(x) - f if m is None else m)


def krum(x, f):
    return multi_krum(x, f, 1)


def bulyan(x, f, selection="iterative", final="nearest_median"):
    n, distances = len(x), squared_distances(x)
    first_scores = krum_scores(distances, n - f - 2)
    left, picked = list(range(n)), []
    while len(picked) < n - 2 * f:
        if selection == "one_shot":
            scores = first_scores[left]
        else:
            scores = krum_scores(distances[np.ix_(left, left)], max(1, len(left) - f - 2))
        *_, best = min(zip(scores, first_scores[left], left, strict=True))
        picked.append(best)
        left.remove(best)
    last = trimmed_mean(x[picked], f) if final == "trimmed_mean" else None
    return Outcome((last or mean_around_median(x[picked], 2 * f)).value, picked, first_scores)


# Rules that keep the nearest updates


def aksel(x, f):
    return _mean_of_best(x, _squared_distances_to(x, median(x).value), len(x) - f)


def cge(x, f, origin):
    return _mean_of_best(x, _squared_distances_to(x, origin), len(x) - f)


def _nearest(x, client, count):
    """The client itself, and then the others from the nearest on."""
    distances = _squared_distances_to(x, x[client])
    return sorted(range(len(x)), key=lambda other: (other != client, distances[other]))[:count]


def monna(x, f, trusted):
    scores = _squared_distances_to(x, x[trusted])
    return _mean_of(x, _nearest(x, trusted, len(x) - f), scores)


def medoid(x):
    return _mean_of_best(x, np.sqrt(squared_distances(x)).sum(axis=1), 1)


def mda(x, f):
    distances = squared_distances(x)
    subsets = combinations(range(len(x)), len(x) - f)
    return _mean_of(x, min(subsets, key=lambda subset: distances[np.ix_(subset, subset)].max()))


# Rules on the covariance


def top_eigenpair(x, weights):
    centred = x - np.average(x, axis=0, weights=weights)
    scaled = centred * np.sqrt(weights / weights.sum())[:, None]
    _, singular_values, vectors = np.linalg.svd(scaled, full_matrices=False)
    return singular_values[0] ** 2, vectors[0]


def smea(x, f):
    subsets, weights = combinations(range(len(x)), len(x) - f), np.ones(len(x) - f)
    return _mean_of(x, min(subsets, key=lambda subset: top_eigenpair(x[list(subset)], weights)[0]))


def caf(x, f):
    n, weights = len(x), np.ones(len(x))
    best, lowest = x.mean(axis=0), np.inf
    while weights.sum() > n - 2 * f:
        x, weights = x[weights > 0], weights[weights > 0]
        centre = np.average(x, axis=0, weights=weights)
        eigenvalue, vector = top_eigenpair(x, weights)
        if eigenvalue < lowest:
            best, lowest = centre, eigenvalue
        projections = ((x - centre) * vector).sum(axis=1) ** 2
        if projections.max() == 0:
            break
        weights = weights * (1 - projections / projections.max())
    return Outcome(best)


def tempered_mean(x, f, weights=1.0):
    n = len(x)
    if f == 0:
        return Outcome(np.average(x, 0, np.ones(n) * weights), None, np.zeros(n))
    sums = np.sort(squared_distances(x), axis=1)[:, : n - f].sum(axis=1)
    core = np.argsort(sums, kind="stable")[: n - f]
    centre = x[core].mean(axis=0)
    lengths = np.linalg.norm(x - centre, axis=1)
    radius = 1.15 * np.sort(lengths)[n - f - 1] or 1e-150
    presence = np.clip(2 - lengths / radius / 3, 0, 1)
    factors = (presence > 0) / np.maximum(1, lengths / radius)
    shortened = (x - centre) * factors[:, None]
    offsets = (shortened - np.average(shortened, 0, presence)) / radius
    products, count = offsets @ offsets.T, min(32, n - f)
    witnesses = core[np.arange(count) * (n - f) // count]

    def twins_of(i):
        apart = (products[i, witnesses] - products[:, witnesses]) ** 2
        gaps = (apart * (witnesses != i) * (witnesses != np.arange(n)[:, None])).sum(axis=1)
        limit = 0.035 * np.sort(gaps)[f]
        return max(1, sum(1 - gap / limit for gap in gaps if gap < limit))

    def crowding_of(i):
        others = np.delete(presence * products[i] ** 2, i).sum()
        return others / (products[i, i] + 1e-4) + 1e-8

    twins, crowding = (np.array([of(i) for i in range(n)]) for of in (twins_of, crowding_of))
    kept, usual = presence, 1.3 * np.sort(crowding[presence > 0])[(presence > 0).sum() // 2]
    for ratios in np.sort(twins)[n - f - 1] / twins, usual / crowding:
        losses = kept * (1 - np.minimum(1, ratios) ** 2)
        left = min(1.5 * f, n - 2 * f - 1) - (1 - kept).sum()
        kept = kept - losses * (1 if losses.sum() <= left else max(left, 0) / (losses.sum() or 1))
    return Outcome(centre + np.average(shortened, 0, kept * weights), None, 1 - kept * factors)


# Iterative rules


def geometric_median(x, weights=None):
    """An update, if the others' pull on it is no more than its copies' weight; else Weiszfeld."""
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, np.float64)

    def pulls(point):
        distances = np.linalg.norm(x - point, axis=1)
        return np.divide(weights, distances, out=np.zeros(len(x)), where=distances > 0)

    for row in x:
        if np.linalg.norm(pulls(row) @ (x - row)) <= weights[(x == row).all(axis=1)].sum():
            return Outcome(row)
    point = median(x).value
    for _ in range(5000):
        strengths = pulls(point)
        step = strengths @ (x - point) / strengths.sum()
        point = point + step
        if np.linalg.norm(step) * strengths.sum() < 1e-11 * weights.sum():
            break
    return Outcome(point)


def centered_clipping(x, radius, center, iterations, origin):
    point = origin if center is None else np.asarray(center, np.float64)
    for _ in range(iterations):
        point = point + _clip(x - point, radius).mean(axis=0)
    return Outcome(point)


# Steps


def nnm(x, f):
    return np.array([x[sorted(_nearest(x, i, len(x) - f))].mean(axis=0) for i in range(len(x))])


def bucketing(x, groups):
    """The definition leaves the shuffle open, so the groups are the step's own."""
    return np.array([x[group].mean(axis=0) for group in groups(len(x))])


def clipping(x, radius, origin):
    return origin + _clip(x - origin, radius)


def arc(x, f, origin):
    n, norms = len(x), np.sort(np.linalg.norm(x - origin, axis=1))
    return clipping(x, norms[n - 2 * f * (n - f) // n - 1], origin)
