"""The strategies for the Message API. Each named one inherits its arguments from Flower's."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from logging import INFO
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from robustcore import _core, rules
from robustcore._outcomes import Result
from robustcore._text import printable
from robustcore.flower import _metrics, _records
from robustcore.flower._replies import Replies, Reply, accepted, by_node
from robustcore.flower._rounds import AnyRule, RobustRounds, flower_trimmed_mean

MetricsFunction = Callable[[list[RecordDict], str], MetricRecord]

_FLOWERS_SELECTION = flower.Bulyan().selection_rule
_ERROR_CHARACTERS_LOGGED = 5000


def median_metrics(records: list[RecordDict], weighted_by_key: str) -> MetricRecord:
    """The default metrics function: each key's median, where enough replies have the key.

    Parameters
    ----------
    records : list of RecordDict
        The replies' contents.
    weighted_by_key : str
        The key of the example count, which is left out, as in Flower.

    Returns
    -------
    MetricRecord
        The medians, with lists taken by position.
    """
    found = [_without(own, weighted_by_key) for own in _records.metrics_of(records)]
    return MetricRecord(_metrics.medians(found, _metrics.Electorate(len(records))))


class _MessageStrategy(RobustRounds, flower.FedAvg):
    _training_method = "aggregate_train"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Flower has put its weighted mean in place of None, and a user may also ask for that.
        given = self._arguments_given(args, kwargs)
        self.train_metrics_aggr_fn = given.get("train_metrics_aggr_fn") or median_metrics
        self.evaluate_metrics_aggr_fn = given.get("evaluate_metrics_aggr_fn") or median_metrics

    def summary(self) -> None:
        """Log the settings."""
        log(INFO, "\t├──> robustcore settings:")
        if self._chooses_f:
            log(INFO, "\t│\t├── Malicious nodes: not given, so as many as each round can carry")
        log(INFO, "\t│\t├── Steps before the rule: %s", self.pre or "none")
        log(INFO, "\t│\t├── Optimiser: %s", self.optimizer or "none")
        log(INFO, "\t│\t└── Example counts weight the model: %s", self.weighted)
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """As in Flower. ``arrays`` becomes the schema of this round's replies."""
        self._see_model(server_round, _records.read_record(arrays))
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """The new model and its metrics, or two ``None`` if too few replies are usable."""
        read = self._read(replies, train=True)
        result = self._run_round(server_round, read)
        if result is None:
            return None, None
        metrics = self._combine(server_round, read, self.train_metrics_aggr_fn, result)
        return _records.write_record(result.value), metrics

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """The combined metrics, or ``None`` if no node answered."""
        read = self._read(replies, train=False)
        return self._combine(server_round, read, self.evaluate_metrics_aggr_fn) if read else None

    def _read(self, messages: Iterable[Message], train: bool) -> Replies:
        answers = _log_failures(messages, "aggregate_train" if train else "aggregate_evaluate")
        contents = [message.content for message in answers]
        updates = _records.updates_of(contents) if train else [None] * len(contents)
        key = self.weighted_by_key
        replies = (
            Reply(update, metrics.get(key), _without(metrics, key), content)
            for update, metrics, content in zip(
                updates, _records.metrics_of(contents), contents, strict=True
            )
        )
        nodes = (message.metadata.src_node_id for message in answers)
        return by_node(zip(nodes, replies, strict=True))

    def _combine(
        self,
        server_round: int,
        replies: Replies,
        function: MetricsFunction,
        result: Result | None = None,
    ) -> MetricRecord | None:
        def call(contents: list[RecordDict]) -> MetricRecord:
            return function(contents, self.weighted_by_key)

        own = None if function is median_metrics else call
        electorate, selected = self._electorate(len(replies)), None
        if result is not None:
            replies, selected = accepted(replies, result), result.selected
        metrics = _metrics.combine(server_round, replies, electorate, own, selected)
        return MetricRecord(metrics) if isinstance(metrics, dict) else metrics


class RobustStrategy(AnyRule, _MessageStrategy):
    """Any rule, built in or your own, after any steps.

    Parameters
    ----------
    rule : Rule or callable
        A rule value, or a function that makes each round's, as FLTrust needs. It gets the round's
        number and a copy of the global model: an ``ArrayRecord``, or ``None`` if there is none.
    **kwargs
        Those of Flower's ``FedAvg``, and those that every strategy here takes: ``pre``,
        ``statistics``, ``weighted``, ``max_inflated_counts``, ``optimizer`` and ``on_result``.
    """

    def __init__(
        self, rule: rules.Rule | Callable[[int, ArrayRecord], rules.Rule], *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(rule, *args, **kwargs)

    def _model_for_user(self, model: Any) -> ArrayRecord:
        return _records.write_record(model)

    def _read_point(self, point: Any) -> Any:
        return _records.read_record(point) if isinstance(point, ArrayRecord) else point

    def summary(self) -> None:
        """Log the settings."""
        log(INFO, "\t├──> Rule: %s", self.rule)
        super().summary()


class FedMedian(_MessageStrategy, flower.FedMedian):
    """Each coordinate's median. It takes the arguments of Flower's ``FedMedian``."""

    def _rule_for(self, n: int) -> rules.Rule:
        return rules.Median()


class FedTrimmedAvg(_MessageStrategy, flower.FedTrimmedAvg):
    """Each coordinate's trimmed mean. It takes the arguments of Flower's ``FedTrimmedAvg``."""

    def _rule_for(self, n: int) -> rules.Rule:
        return flower_trimmed_mean(self.beta, n)


class MultiKrum(_MessageStrategy, flower.MultiKrum):
    """The mean of the best Krum scorers. It takes the arguments of Flower's ``MultiKrum``."""

    _faults_argument = "num_malicious_nodes"

    def _rule_for(self, n: int) -> rules.Rule:
        return rules.MultiKrum(self.num_malicious_nodes, self.num_nodes_to_select)


class Krum(MultiKrum, flower.Krum):
    """The update nearest its neighbours. It takes the arguments of Flower's ``Krum``."""


class Bulyan(_MessageStrategy, flower.Bulyan):
    """Bulyan with one-shot selection. It takes the arguments of Flower's ``Bulyan``.

    A ``selection_rule`` of your own gets the usable replies as they were sent.
    """

    _faults_argument = "num_malicious_nodes"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.pre and self.selection_rule is not _FLOWERS_SELECTION:
            raise ValueError("a selection_rule sees the replies as sent, so it cannot go with pre=")

    def _rule_for(self, n: int) -> rules.Rule:
        return rules.Bulyan(self.num_malicious_nodes, selection="one_shot")

    def _rule_of_round(self, server_round: int, replies: Replies) -> rules.Rule:
        if self.selection_rule is _FLOWERS_SELECTION:
            return self._rule_for(len(replies))
        return _SelectedBulyan(self.num_malicious_nodes, self.selection_rule, replies)


@dataclass(frozen=True)
class _SelectedBulyan(rules.Rule):
    """Bulyan's last step, on the replies that a user's ``selection_rule`` picks."""

    name, condition = "bulyan", (4, 3)
    f: int
    select: Callable[[list[RecordDict], int, int], list[RecordDict]]
    replies: Replies = field(repr=False, compare=False)

    @property
    def _profile(self) -> _core.Profile:
        """Unlike most rules in Python, it is known to need no origin."""
        return rules.Bulyan(self.f)._profile

    def decide(self, cohort: rules.Cohort) -> rules.Recipe:
        cohort.norms()  # Finds the unusable replies before the user's function meets them.
        # Shallow copies, so that each has an identity of its own.
        contents = [self.replies[node].original.copy() for node in cohort.ids]
        row_of = {id(content): row for row, content in enumerate(contents)}
        count = cohort.n - 2 * cohort.f
        chosen = self.select(list(contents), cohort.f, count)
        rows = [row_of[id(content)] for content in chosen if id(content) in row_of]
        if len(rows) != count:
            raise ValueError(
                f"selection_rule must return {count} of the records that it is given, "
                f"got {len(rows)}"
            )
        return cohort.mean_around_median(count - 2 * cohort.f, rows)


def _log_failures(messages: Iterable[Message], method: str) -> list[Message]:
    """Log as Flower does, but with a node's error as plain text. Return the other messages."""
    listed = list(messages)
    failures = [message for message in listed if message.has_error()]
    answers = [message for message in listed if not message.has_error()]
    log(INFO, "%s: Received %s results and %s failures", method, len(answers), len(failures))
    for message in failures:
        node = message.metadata.src_node_id
        reason = printable(str(message.error.reason)[:_ERROR_CHARACTERS_LOGGED])
        log(INFO, "\t> Received error in reply from node %s: %s", node, reason)
    return answers


def _without(metrics: Mapping[str, Any], unwanted: str) -> dict[str, Any]:
    return {key: value for key, value in metrics.items() if key != unwanted}
