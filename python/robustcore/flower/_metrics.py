"""Combines the clients' metrics so that no one reply breaks or skews them."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from logging import WARNING
from numbers import Real
from typing import Any

import numpy as np
from flwr.common import log
from numpy.typing import NDArray

from robustcore._calls import median
from robustcore._text import quote
from robustcore._updates.votes import sent_by_most
from robustcore.flower._replies import Replies, warn

_NUMBER = "a number"
_NUMBERS = "a list of length"
_NOT_FINITE = "not finite"
# How many widths of the honest range a doubtful median may lie from it. With fewer, one NaN among
# seven ordinary losses would often cost the round its loss.
_WIDTHS_OF_DOUBT = 10


@dataclass(frozen=True)
class Electorate:
    """All who replied, whatever they sent. Any minority of them may lie."""

    replies: int
    #: How many liars the user expects.
    f: int = 0

    def median(self, sent: Sequence[Any]) -> Any:
        """The median of finite numbers, or of lists by position; ``None`` if liars could set it.

        A node that sent no value may be honest, so a minority of all can be half of the senders.
        To refuse every such median would let one NaN silence a metric. It is kept where the
        values themselves show that it is close to the honest ones, whoever those are.
        """
        if 2 * len(sent) <= self.replies:
            return None
        values = np.sort(np.array(sent, np.float64), axis=0)
        middle = median(values)
        if len(sent) <= 2 * self.f:
            is_safe = _is_near_honest(values, middle, min(self.f, len(sent) - 1), widths=0)
        else:
            is_safe = _is_near_honest(values, middle, (self.replies - 1) // 2, _WIDTHS_OF_DOUBT)
        return middle.tolist() if is_safe else None


def _is_near_honest(ordered: NDArray[Any], middle: NDArray[Any], liars: int, widths: int) -> bool:
    """Whether ``middle`` must be within ``widths`` times the honest range's width of that range."""
    honest = len(ordered) - liars
    # Scaled so that no difference or product below overflows.
    ordered, middle = (values / (2 * widths + 2) for values in (ordered, middle))
    # Some honest value is at most ordered[liars], and some at least ordered[honest - 1].
    doubt = np.maximum(ordered[liars] - middle, middle - ordered[honest - 1])
    least_width = (ordered[honest - 1 :] - ordered[: liars + 1]).min(axis=0)
    return bool(np.all(doubt <= widths * least_width))


def is_finite(value: Any) -> bool:
    """Whether this is a number that a float64 holds."""
    try:
        return isinstance(value, Real) and math.isfinite(value)
    except OverflowError:
        return False


def medians(metrics: Collection[Mapping[str, Any]], electorate: Electorate) -> dict[str, Any]:
    """The median for each key under which enough replies have finite numbers of one shape."""
    forms = [_forms(own) for own in metrics]
    found = {}
    for key, form in _common(forms).items():
        if form.startswith((_NUMBER, _NUMBERS)):
            sent = [own[key] for own, of in zip(metrics, forms, strict=True) if of.get(key) == form]
            if (middle := electorate.median(sent)) is not None:
                found[key] = middle
            else:
                counts = f"{len(sent)} of {electorate.replies} replies"
                log(
                    WARNING,
                    "Leaving out %s: with values in %s, liars could set it",
                    quote(key),
                    counts,
                )
    return found


def combine(
    server_round: int,
    replies: Replies,
    electorate: Electorate,
    function: Callable[[list[Any]], Any] | None,
    selected: Iterable[Any] | None = None,
) -> Any:
    """What the user's ``function`` makes of the selected replies, or else the medians.

    The medians span all replies, since a rule selects by arrays and so vouches for no metric.
    """
    odd = _odd_replies(replies)
    for node, why in odd.items():
        effect = "" if function is None else ", so the metrics function does not get its reply"
        warn(server_round, f"odd metrics: node {quote(node)} {why}{effect}")
    if function is not None:
        nodes = replies if selected is None else selected
        if fitting := [replies[node].original for node in nodes if node not in odd]:
            try:
                return function(fitting)
            except Exception as error:  # A well-formed value can still overflow, or divide by zero.
                warn(server_round, f"the metrics function raised {quote(error)}")
        warn(server_round, "reporting medians in place of the metrics function's result")
    return medians([reply.metrics for reply in replies.values()], electorate)


def _form(value: Any) -> str:
    if isinstance(value, list):
        return f"{_NUMBERS} {len(value)}" if all(map(is_finite, value)) else _NOT_FINITE
    if isinstance(value, Real) and not isinstance(value, bool):
        return _NUMBER if is_finite(value) else _NOT_FINITE
    return f"of type {type(value).__name__}"


def _forms(metrics: Mapping[str, Any]) -> dict[str, str]:
    return {key: _form(value) for key, value in metrics.items()}


def _common(forms: Collection[dict[str, str]]) -> dict[str, str]:
    """The keys that a strict majority sent in one form, with that form."""
    return dict(sent_by_most((item for own in forms for item in own.items()), len(forms)))


def _odd_replies(replies: Replies) -> dict[Any, str]:
    """Why each reply differs from what a function written for the majority would expect."""
    forms = {node: _forms(reply.metrics) for node, reply in replies.items()}
    common = _common(forms.values())
    # Where keys vary by design, as with a score for each class held, a rare key is no fault.
    uniform = 2 * sum(own == common for own in forms.values()) > len(replies)
    counted = 2 * sum(not reply.examples_fault for reply in replies.values()) > len(replies)
    odd = {}
    for node, reply in replies.items():
        why = (counted and reply.examples_fault) or _difference(forms[node], common, uniform)
        if why:
            odd[node] = why
    return odd


def _difference(own: dict[str, str], common: dict[str, str], uniform: bool) -> str | None:
    for key, form in common.items():
        if key not in own:
            return f"lacks the metric {quote(key)}"
        if own[key] != form:
            return f"has a metric {quote(key)} that is {own[key]}, where most are {form}"
    for key, form in own.items():
        if key not in common and (uniform or form == _NOT_FINITE):
            return f"has a metric {quote(key)}, {form}, that most nodes do not share"
    return None
