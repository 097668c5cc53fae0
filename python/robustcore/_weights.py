"""Clients' weights: the forms that they come in, and a cap on what clients may claim."""

from __future__ import annotations

import operator
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from robustcore._text import quote

K = TypeVar("K")
#: One weight a client in the clients' order, or a mapping from client id to weight.
Weights: TypeAlias = ArrayLike | Mapping[Any, float] | None
Frozen: TypeAlias = tuple[float, ...] | dict[Any, float] | None

# Past this a float64 no longer counts in ones.
_MAX_EXAMPLES = 2**53


def read_count(examples: Any) -> float | str:
    """A client's claim of examples as a weight, or why it cannot be one."""
    count = examples
    if getattr(count, "shape", None) == ():  # A sum in NumPy, PyTorch or JAX.
        with suppress(Exception):
            count = count.item()
    if isinstance(count, Real) and not isinstance(count, bool):
        number: Any = count
        if 0 < number <= _MAX_EXAMPLES and float(number):
            return float(number)
    return f"has the example count {quote(examples)}, which is not in (0, 2**53]"


def frozen_weights(weights: Any, name: str = "weights") -> Frozen:
    """A copy as floats. The core judges their values."""
    if weights is None:
        return None
    by_id = isinstance(weights, Mapping)
    values = np.asanyarray(list(weights.values()) if by_id else weights)
    if values.dtype.kind == "O" and all(type(value) in (int, float) for value in values.flat):
        # A client may claim more than any float holds.
        values = np.clip(values, -np.finfo(float).max, np.finfo(float).max).astype(np.float64)
    if hasattr(values, "mask") or values.ndim != 1 or values.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be one number a client, got {quote(weights)}")
    floats = values.astype(np.float64).tolist()
    return dict(zip(weights, floats, strict=True)) if by_id else tuple(floats)


def by_position(
    weights: Frozen, ids: Sequence[Any] | None, excused: Container[int] = ()
) -> Sequence[float] | None:
    """Weights in the order of ``ids``. A mapping may lack the clients at ``excused`` positions."""
    if not isinstance(weights, dict):
        return weights
    try:
        return [
            weights.get(client, 0.0) if position in excused else weights[client]
            for position, client in enumerate(weights if ids is None else ids)
        ]
    except KeyError as error:
        raise ValueError(f"weights has no value for client {quote(error.args[0])}") from None


@overload
def cap_weights(
    counts: Mapping[K, float], f: int, share: float | None = None
) -> dict[K, float]: ...
@overload
def cap_weights(counts: ArrayLike, f: int, share: float | None = None) -> NDArray[np.float64]: ...
def cap_weights(counts: Any, f: int, share: float | None = None) -> Any:
    """Lower the largest claims to one ceiling, so that no ``f`` clients can buy the result.

    Parameters
    ----------
    counts : sequence or mapping of numbers
        What each client claims, such as its number of examples. Finite, and not negative.
    f : int
        How many clients may lie. Needs ``2f < n``.
    share : float, optional
        The most of the total weight that any ``f`` clients may hold: from ``f / n`` to 1. By
        default, a fifth of the way from ``f / n`` to a half.

    Returns
    -------
    ndarray or dict
        The capped counts; a dict if ``counts`` is a mapping.

    Notes
    -----
    The ceiling is the highest that is no more than the ``f + 1``-th largest claim, and at which
    any ``f`` clients hold at most ``share``. If so many claim zero that none meets the default
    share, all the others get the same weight.

    Examples
    --------
    >>> cap_weights([10, 20, 30, 40, 10**9], f=1, share=0.3)
    array([10., 20., 30., 40., 40.])
    """
    frozen = frozen_weights(counts, "counts") or ()
    claims = np.array(by_position(frozen, None), np.float64)
    n, f, positive = len(claims), operator.index(f), np.sort(claims[claims > 0])
    if not (np.isfinite(claims).all() and (claims >= 0).all() and positive.size):
        raise ValueError(
            f"counts must be finite, not negative and not all zero, got {quote(counts)}"
        )
    if not 0 <= 2 * f < n:
        raise ValueError(f"f must be from 0 to {(n - 1) // 2} for {n} clients, got {f}")
    if share is not None and not f / positive.size <= share <= 1:
        raise ValueError(f"share must be from f / n = {f / positive.size:.4g} to 1, got {share}")
    share = f / n + (0.5 - f / n) / 5 if share is None else share
    # Under a ceiling c, the total is the least over j of (the j smallest claims + (n - j) * c).
    # So f * c <= share * total holds if it does for each j, and each gives a bound on c.
    below = np.cumsum(np.minimum(positive, top := positive[max(0, positive.size - f - 1)]) / top)
    excess = f - share * np.arange(positive.size - 1, -1, -1)
    bounds = share * below[excess > 0] / excess[excess > 0]
    capped = np.minimum(claims, max(positive[0], top * bounds.min(initial=1.0)))
    return dict(zip(frozen, capped.tolist(), strict=True)) if isinstance(frozen, dict) else capped
