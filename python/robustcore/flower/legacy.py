"""Strategies for Flower's legacy API, in place of those in ``flwr.server.strategy``."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from flwr.common import EvaluateRes, FitIns, FitRes, NDArrays, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server import strategy as flower

from robustcore import rules
from robustcore._text import quote
from robustcore._updates.frameworks import to_numpy
from robustcore.flower import _metrics, _payloads
from robustcore.flower._replies import Replies, Reply, accepted, by_node, warn, warn_rejected
from robustcore.flower._rounds import AnyRule, RobustRounds, flower_trimmed_mean

if TYPE_CHECKING:
    from flwr.server.client_proxy import ClientProxy

__all__ = ["Bulyan", "FedMedian", "FedTrimmedAvg", "Krum", "RobustStrategy"]

_Metrics: TypeAlias = dict[str, Scalar]

_FLOWERS_KRUM = inspect.signature(flower.Bulyan).parameters["first_aggregation_rule"].default


class _LegacyStrategy(RobustRounds, flower.FedAvg):
    _training_method = "aggregate_fit"

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """As in Flower. Given ``None``, the server takes its first model from a random client."""
        parameters = super().initialize_parameters(client_manager)
        self._model_is_from_client = parameters is None
        return parameters

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """As in Flower. ``parameters`` becomes the schema of this round's results."""
        self._see_model(server_round, _payloads.read_parameters(parameters))
        return super().configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, _Metrics]:
        """The new model and its metrics, or ``(None, {})`` if too few results are usable."""
        if failures and not self.accept_failures:
            return None, {}
        replies = _read(results)
        result = self._run_round(server_round, replies)
        if result is None:
            return None, {}
        usable, electorate = accepted(replies, result), self._electorate(len(replies))
        metrics = _metrics.combine(
            server_round, usable, electorate, self.fit_metrics_aggregation_fn
        )
        return _payloads.write_parameters(result.value), metrics

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, _Metrics]:
        """The median loss and the metrics, or ``(None, {})`` if too few losses are finite."""
        if not results or (failures and not self.accept_failures):
            return None, {}
        usable, losses = {}, []
        for (node, reply), (_, answer) in zip(_read(results).items(), results, strict=True):
            if _metrics.is_finite(answer.loss):
                usable[node] = reply
                losses.append(answer.loss)
            else:
                warn_rejected(server_round, {node: f"has the loss {quote(answer.loss)}"})
        electorate = self._electorate(len(results))
        loss = electorate.median(losses)
        if loss is None:
            counts = f"{len(losses)} of {len(results)} losses are finite"
            warn(
                server_round, f"skipping evaluation: only {counts}, and liars could set the median"
            )
            return None, {}
        function = self.evaluate_metrics_aggregation_fn
        return loss, _metrics.combine(server_round, usable, electorate, function)


class RobustStrategy(AnyRule, _LegacyStrategy):
    """Any rule, built in or your own, after any steps.

    Parameters
    ----------
    rule : Rule or callable
        A rule value, or a function that makes each round's, as FLTrust needs. It gets the round's
        number and a copy of the global model: a list of arrays, or ``None`` if there is none.
    **kwargs
        Those of Flower's ``FedAvg``, and those that every strategy here takes: ``pre``,
        ``statistics``, ``weighted``, ``max_inflated_counts``, ``optimizer`` and ``on_result``.
    """

    def __init__(
        self, rule: rules.Rule | Callable[[int, NDArrays], rules.Rule], **kwargs: Any
    ) -> None:
        super().__init__(rule, **kwargs)

    def __repr__(self) -> str:
        return f"RobustStrategy({self.rule}, pre={self.pre})"

    def _model_for_user(self, model: Any) -> NDArrays:
        return [to_numpy(layer.copy()) for layer in model]

    def _read_point(self, point: Any) -> Any:
        return _payloads.read_parameters(point) if isinstance(point, Parameters) else point


class FedMedian(_LegacyStrategy, flower.FedMedian):
    """Each coordinate's median. It takes the arguments of Flower's ``FedMedian``."""

    def _rule_for(self, n: int) -> rules.Rule:
        return rules.Median()


class FedTrimmedAvg(_LegacyStrategy, flower.FedTrimmedAvg):
    """Each coordinate's trimmed mean. It takes the arguments of Flower's ``FedTrimmedAvg``."""

    def _rule_for(self, n: int) -> rules.Rule:
        return flower_trimmed_mean(self.beta, n)


class Krum(_LegacyStrategy, flower.Krum):
    """Krum, or Multi-Krum if ``num_clients_to_keep > 0``, with the arguments of Flower's."""

    _faults_argument = "num_malicious_clients"

    def _rule_for(self, n: int) -> rules.Rule:
        return rules.MultiKrum(self.num_malicious_clients, self.num_clients_to_keep or 1)


class Bulyan(_LegacyStrategy, flower.Bulyan):
    """Bulyan over repeated Krum, with the arguments of Flower's. ``to_keep=0`` is optional."""

    _faults_argument = "num_malicious_clients"

    def _rule_for(self, n: int) -> rules.Rule:
        # Flower itself fails in the first round with anything else.
        if self.first_aggregation_rule is not _FLOWERS_KRUM:
            raise ValueError("first_aggregation_rule must be Flower's aggregate_krum")
        if self.aggregation_rule_kwargs not in ({}, {"to_keep": 0}, {"to_keep": 1}):
            raise TypeError(
                "Bulyan picks one update at a time, and takes no further argument but to_keep=0; "
                f"got {self.aggregation_rule_kwargs}"
            )
        return rules.Bulyan(self.num_malicious_clients, selection="by_position")


def _read(results: Sequence[tuple[ClientProxy, FitRes | EvaluateRes]]) -> Replies:
    updates = _payloads.read_bounded(
        [answer.parameters if isinstance(answer, FitRes) else None for _, answer in results],
        lambda parameters: 0 if parameters is None else len(parameters.tensors),
        lambda parameters: None if parameters is None else _payloads.read_parameters(parameters),
    )
    replies = []
    for position, ((client, answer), update) in enumerate(zip(results, updates, strict=True)):
        original = answer.num_examples, answer.metrics
        reply = Reply(update, answer.num_examples, answer.metrics, original)
        # Flower's strategies never look at the proxy, so callers outside a server pass None.
        replies.append((getattr(client, "cid", position), reply))
    return by_node(replies)
