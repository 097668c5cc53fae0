"""Entries that every client must send alike: text, masks, indices."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from robustcore._outcomes import Rejection
from robustcore._text import quote
from robustcore._updates import dtypes, values
from robustcore._updates.frameworks import is_lazy
from robustcore._updates.schema import Entry
from robustcore._updates.stored import Stored
from robustcore._updates.votes import Majority, NoMajorityError, strict_majority


def vote_on(entry: Entry, accepted: list[int]) -> Majority | None:
    sent = {client: entry.rows[client] for client in accepted}
    if entry.dtype == dtypes.OBJECT:
        return strict_majority(sent)
    # A file could change after the vote, so the value that stands is the copy that was compared.
    return strict_majority(
        sent,
        partial(values.are_equal, entry.dtype),
        keep=lambda array: np.asarray(array) if isinstance(array, Stored) else array,
    )


def settle(
    entry: Entry, accepted: list[int], vote: Majority | None
) -> Iterator[tuple[int, Rejection]]:
    """Make the majority's value the entry's, and yield the clients that are rejected for theirs."""
    if vote is None:
        raise NoMajorityError(why_no_constant(entry))
    entry.role, entry.value = "constant", vote.value
    # Attackers can outvote honest floats with the one honest client that wrote whole numbers.
    floats_may_be_honest = entry.usual_dtype is not None and not dtypes.is_float(entry.usual_dtype)
    why = Rejection("constant", "differs from the value that most clients sent", entry.path)
    for client in set(accepted).difference(vote.holders):
        if not (floats_may_be_honest and entry.rows[client].dtype.kind in "fV"):
            yield client, why


def is_mask(array: Any) -> bool:
    """Whether a float array holds an infinity, and no NaN."""
    return values.any_is(np.isinf, array) and not values.any_is(np.isnan, array)


def copy_of(entry: Entry) -> Any:
    """The constant's value in new memory."""
    if entry.dtype == dtypes.OBJECT:
        return deepcopy(entry.value)
    if is_lazy(entry.value):
        return entry.value.astype(dtypes.numpy_dtype(entry.dtype))
    return dtypes.cast(np.asarray(entry.value), entry.dtype)


def why_no_constant(entry: Entry) -> str:
    name = quote(entry.name)
    if entry.dtype == dtypes.OBJECT:
        return (
            f"entry {name} is not real numbers, and no strict majority sent the same value: "
            "leave it out of the updates, or send it as real numbers"
        )
    return (
        f"entry {name} is an array of {entry.result_dtype.name} that differs between clients, as "
        "quantised values, indices and masks do, and no rule can combine those: dequantise or "
        f"densify the updates to floats first, or take its median with statistics=[{name}]"
    )
