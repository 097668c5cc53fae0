"""One step of some parameters, by an optimiser or by none."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustcore._text import quote
from robustcore._updates import dtypes, values
from robustcore.optimizers import Optimizer


class StepError(ValueError):
    """A step would leave the model, or the optimiser's state, not finite."""

    def __init__(self, dtype: dtypes.Dtype) -> None:
        super().__init__(
            f"this round's step is not finite in {dtypes.name(dtype)}, so it was not taken: "
            "lower the learning rate, or use a rule that withstands these updates"
        )


class Track(NamedTuple):
    """Some of a model's values over the rounds. Its arrays are never written to."""

    #: As clients get them.
    sent: NDArray[Any]
    #: The same array, or a float32 one that is ``sent`` when rounded.
    master: NDArray[Any]
    moments: tuple[NDArray[Any], ...] = ()

    @classmethod
    def start(cls, sent: NDArray[Any], optimizer: Optimizer | None) -> "Track":
        dtype = dtypes.working(sent.dtype)
        master = sent if dtype == sent.dtype else dtypes.cast(sent, dtype)
        return cls(sent, master, optimizer._first_moments(master) if optimizer else ())

    @classmethod
    def at(cls, master: NDArray[Any], dtype: dtypes.Dtype, *moments: NDArray[Any]) -> "Track":
        return cls(master if master.dtype == dtype else dtypes.cast(master, dtype), master, moments)

    def step(self, aggregate: NDArray[Any], sends: str, optimizer: Optimizer | None) -> "Track":
        """``aggregate`` has the master's dtype, and becomes the track's to keep."""
        moments = self.moments
        with np.errstate(over="ignore", invalid="ignore"):
            if sends == "weights" and optimizer is None and self.sent.dtype == self.master.dtype:
                master = aggregate
            else:
                change = -aggregate if sends == "gradients" else aggregate
                if sends == "weights":
                    change = aggregate - dtypes.widen_bfloat16(self.sent)
                if optimizer is not None:
                    change, moments = optimizer._step(change, moments)
                master = self.master + change
        moved = Track.at(master, self.sent.dtype, *moments)
        if not all(values.all_fit(array, array.dtype) for array in (moved.sent, *moments)):
            raise StepError(self.sent.dtype)
        return moved


def check_optimizer(optimizer: object) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must be a value such as robustcore.optimizers.SGD(momentum=0.7), "
            f"got {quote(optimizer)}"
        )
