"""Server optimisers, as frozen and picklable values. The run that uses one keeps its state.

Each takes a round's ``change``: the aggregate less the model, the aggregate of deltas, or the
aggregate of gradients negated. They move parameters only, never statistics.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from robustcore._text import quote

__all__ = ["SGD", "Adagrad", "Adam", "Optimizer", "Yogi"]

_Array: TypeAlias = NDArray[Any]
_Moments: TypeAlias = tuple[_Array, ...]


@dataclass(frozen=True)
class Optimizer(ABC):
    """The base of the optimisers here, for type hints and ``isinstance``."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, got {quote(value)}")
            # A NumPy float64 would widen a float32 model's state.
            object.__setattr__(self, name, number := float(value))
            if name in ("lr", "tau"):
                if not 0 < number < math.inf:
                    raise ValueError(f"{name} must be positive and finite, got {value}")
            elif not 0 <= number < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, got {value}")

    @abstractmethod
    def _first_moments(self, parameters: _Array) -> _Moments:
        """The state before any step."""

    @abstractmethod
    def _step(self, change: _Array, moments: _Moments) -> tuple[_Array, _Moments]:
        """What to add to the parameters, and the next state. No argument is written to."""


@dataclass(frozen=True)
class SGD(Optimizer):
    """``m = momentum * m + change``, then ``x += lr * m``. With momentum, this is FedAvgM.

    Parameters
    ----------
    lr : float, optional
        The server's learning rate.
    momentum : float, optional
        From 0 up to 1. Steady changes grow by ``1 / (1 - momentum)``.

    References
    ----------
    Reddi et al., "Adaptive Federated Optimization", ICLR 2021.
    """

    lr: float = 1.0
    momentum: float = 0.0

    def _first_moments(self, parameters: _Array) -> _Moments:
        return (np.zeros_like(parameters),) if self.momentum else ()

    def _step(self, change: _Array, moments: _Moments) -> tuple[_Array, _Moments]:
        if not self.momentum:
            return self.lr * change, ()
        velocity = self.momentum * moments[0] + change
        return self.lr * velocity, (velocity,)


class _Adaptive(Optimizer):
    lr: float
    beta1: float
    tau: float

    @abstractmethod
    def _second_moment(self, earlier: _Array, squares: _Array) -> _Array: ...

    def _first_moments(self, parameters: _Array) -> _Moments:
        return np.zeros_like(parameters), np.full_like(parameters, self.tau**2)

    def _step(self, change: _Array, moments: _Moments) -> tuple[_Array, _Moments]:
        first = self.beta1 * moments[0] + (1 - self.beta1) * change
        second = self._second_moment(moments[1], change * change)
        return self.lr * first / (np.sqrt(second) + self.tau), (first, second)


@dataclass(frozen=True)
class Adam(_Adaptive):
    """FedAdam: ``x += lr * m / (sqrt(v) + tau)``, with no correction of bias.

    ``m = beta1 * m + (1 - beta1) * change`` starts at 0, and
    ``v = beta2 * v + (1 - beta2) * change**2`` at ``tau**2``.

    Parameters
    ----------
    lr : float, optional
        The server's learning rate: about how far a round moves each parameter.
    beta1, beta2 : float, optional
        How much of ``m`` and of ``v`` a round keeps.
    tau : float, optional
        The smaller it is, the more the step adapts to each parameter.

    References
    ----------
    Reddi et al., "Adaptive Federated Optimization", ICLR 2021.
    """

    lr: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 1e-3

    def _second_moment(self, earlier: _Array, squares: _Array) -> _Array:
        return self.beta2 * earlier + (1 - self.beta2) * squares


@dataclass(frozen=True)
class Yogi(_Adaptive):
    """FedYogi: :class:`Adam` with ``v -= (1 - beta2) * change**2 * sign(v - change**2)``.

    Parameters
    ----------
    lr, beta1, beta2, tau : float, optional
        As for :class:`Adam`.

    References
    ----------
    Reddi et al., "Adaptive Federated Optimization", ICLR 2021.
    """

    lr: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 1e-3

    def _second_moment(self, earlier: _Array, squares: _Array) -> _Array:
        second: _Array = earlier - (1 - self.beta2) * squares * np.sign(earlier - squares)
        return second


@dataclass(frozen=True)
class Adagrad(_Adaptive):
    """FedAdagrad: :class:`Adam` with ``v += change**2``.

    Parameters
    ----------
    lr, beta1, tau : float, optional
        As for :class:`Adam`, but by default there is no momentum.

    References
    ----------
    Reddi et al., "Adaptive Federated Optimization", ICLR 2021.
    """

    lr: float = 0.01
    beta1: float = 0.0
    tau: float = 1e-3

    def _second_moment(self, earlier: _Array, squares: _Array) -> _Array:
        second: _Array = earlier + squares
        return second
