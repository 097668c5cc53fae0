"""A reply in the form that both of Flower's APIs share, and the log's lines about one."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from logging import WARNING
from typing import Any, TypeAlias

from flwr.common import log

from robustcore._outcomes import Result
from robustcore._text import quote
from robustcore._weights import read_count


@dataclass(frozen=True)
class Reply:
    """What one node answered. None of it is to be trusted."""

    #: Views of the arrays, a ``Rejection``, or ``None`` in evaluation.
    update: Any
    examples: Any
    metrics: Mapping[str, Any]
    #: What the user's callbacks get for this reply.
    original: Any

    @property
    def examples_fault(self) -> str | None:
        """Why the example count cannot be a weight, if it cannot."""
        if self.examples is None:
            return "has no example count"
        count = read_count(self.examples)
        return count if isinstance(count, str) else None

    @property
    def count(self) -> float | None:
        """The example count, if it can be a weight."""
        return None if self.examples_fault else float(self.examples)


Replies: TypeAlias = Mapping[Any, Reply]


def by_node(replies: Iterable[tuple[Hashable, Reply]]) -> Replies:
    """A node that was asked twice answers twice: its second reply has the id ``(node, 2)``."""
    seen: Counter[Hashable] = Counter()
    named = {}
    for node, reply in replies:
        seen[node] += 1
        named[node if seen[node] == 1 else (node, seen[node])] = reply
    return named


def accepted(replies: Replies, result: Result) -> Replies:
    return {node: reply for node, reply in replies.items() if node not in result.rejected}


def entries(model: Any) -> Iterable[tuple[Any, Any]]:
    """The arrays of either API's model, each with its key or its index."""
    return model.items() if isinstance(model, dict) else enumerate(model)


def warn(server_round: int, text: str) -> None:
    """Write to Flower's log. What a client chose must have gone through ``quote``."""
    log(WARNING, "Round %s: %s", server_round, text)


def warn_rejected(server_round: int, rejected: Mapping[Any, object]) -> None:
    for node, why in rejected.items():
        warn(server_round, f"rejected node {quote(node)}: {why}")
