"""A training round, as both of Flower's APIs run it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from logging import INFO
from operator import index
from typing import Any, ClassVar

from flwr.common import log

from robustcore import rules
from robustcore._aggregate import result_of
from robustcore._coordinator.history import History, Record
from robustcore._outcomes import Rejection, Result, TooManyFaultsError
from robustcore._stepping import StepError, check_optimizer
from robustcore._text import quote
from robustcore._updates import Batch, dtypes
from robustcore._updates.roles import Statistics, check_statistics
from robustcore._weights import cap_weights
from robustcore.flower._layers import returned_part
from robustcore.flower._metrics import Electorate
from robustcore.flower._mixing import check_bases
from robustcore.flower._optimizing import Tracks, stepped
from robustcore.flower._replies import Replies, entries, warn, warn_rejected
from robustcore.optimizers import Optimizer
from robustcore.rules._chain import Chain

_KEY_CHARACTERS_KEPT = 1000


class _NotGiven(int):
    """Flower's default of 0 malicious nodes, as told from a 0 that the user passed or assigned."""


class _SkippedRoundError(Exception):
    """The replies are too few for the rule, or cannot be set against the global model."""


class RobustRounds(ABC):
    """Goes before one of Flower's strategies among a class's bases, and passes it its arguments.

    Parameters
    ----------
    pre : iterable of Step, optional
        Steps before the rule. ``Bucketing`` has the round's number added to its seed.
    statistics : list of str or bool, optional
        As for :func:`robustcore.aggregate`.
    weighted : bool, optional
        Weight by the example counts, after :func:`robustcore.cap_weights`.
    max_inflated_counts : int, optional
        The cap's ``f``. By default that of the rule and steps, or else the largest minority.
    optimizer : Optimizer, optional
        From :mod:`robustcore.optimizers`. It steps the parameters towards the aggregate.
    on_result : callable, optional
        Called with the round's number and its :class:`robustcore.Result`.

    Attributes
    ----------
    results : dict of int to Result
        The result of each round that was not skipped, without the models in it.
    history : History
        What each node did in those rounds.
    """

    #: The method in which this API's strategies aggregate a training round.
    _training_method: ClassVar[str]
    #: Flower's name for ``f``, as an argument and as an attribute, if the strategy has one.
    _faults_argument: ClassVar[str | None] = None

    def __init__(
        self,
        *args: Any,
        pre: Iterable[rules.Step] = (),
        statistics: Statistics = True,
        weighted: bool = False,
        max_inflated_counts: int | None = None,
        optimizer: Optimizer | None = None,
        on_result: Callable[[int, Result], object] | None = None,
        **kwargs: Any,
    ) -> None:
        check_bases(type(self), self._training_method)
        super().__init__(*args, **kwargs)
        faults = self._faults_argument
        if faults and self._arguments_given(args, kwargs).get(faults) is None:
            setattr(self, faults, _NotGiven())
        chain = Chain.of(self._rule_for(0), pre)
        if weighted and not chain.takes_weights and _needs_weights(chain):
            raise ValueError(
                "weighted=True needs a rule that ends in a mean of updates and has no weights of "
                f"its own; {chain.rule.name} takes no weights here"
            )
        if max_inflated_counts is not None and not (weighted and index(max_inflated_counts) >= 0):
            raise ValueError("max_inflated_counts needs weighted=True, and must not be negative")
        check_optimizer(optimizer)
        self.pre = list(chain.steps)
        self.statistics = check_statistics(statistics)
        self.weighted = weighted
        self.max_inflated_counts = max_inflated_counts
        self.optimizer = optimizer
        self.on_result = on_result
        self.results: dict[int, Result] = {}
        self.history = History()
        self._tracks: Tracks = {}
        self._model: Any = None
        self._model_is_from_client = False

    @abstractmethod
    def _rule_for(self, n: int) -> rules.Rule:
        """The rule for a round of ``n`` replies, from the strategy's current settings."""

    def _rule_of_round(self, server_round: int, replies: Replies) -> rules.Rule:
        """For a strategy whose rule depends on more than the number of replies."""
        return self._rule_for(len(replies))

    def _arguments_given(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """What the caller passed to Flower's constructor, by name and without its defaults."""
        return {**inspect.signature(super().__init__).bind_partial(*args).arguments, **kwargs}

    @property
    def _chooses_f(self) -> bool:
        faults = self._faults_argument
        return faults is not None and isinstance(getattr(self, faults), _NotGiven)

    def _electorate(self, replies: int) -> Electorate:
        return Electorate(replies, self._rule_for(replies)._faults(replies) or 0)

    def _see_model(self, server_round: int, model: Any) -> None:
        """Note the views of the global model. An empty one leaves the schema to the majority."""
        if isinstance(model, Rejection):
            warn(server_round, f"going by the majority's schema, as the global model's {model}")
            model = None
        self._model = model or None

    def _run_round(self, server_round: int, replies: Replies) -> Result | None:
        """Aggregate the replies' updates, or log why the round is skipped and return ``None``."""
        updates = {node: reply.update for node, reply in replies.items()}
        if self.weighted:
            for node, reply in replies.items():
                if fault := reply.examples_fault:
                    updates[node] = Rejection("out_of_range", fault)
        try:
            result = self._make_result(server_round, replies, updates)
        except (_SkippedRoundError, StepError) as error:
            unreadable = {node: why for node, why in updates.items() if isinstance(why, Rejection)}
            _warn_skipped(server_round, len(updates), unreadable, error)
            return None
        except TooManyFaultsError as error:
            _warn_skipped(server_round, len(updates), error.rejected, error)
            return None
        _log_result(server_round, result, updates)
        if self._chooses_f:
            self._log_chosen_f(server_round, result)
        self._model_is_from_client = False
        self.results[server_round] = _without_models(result)
        examples = {node: reply.count for node, reply in replies.items()}
        self.history._records.append(Record.of(server_round, result, examples))
        if self.on_result is not None:
            self.on_result(server_round, result)
        return result

    def _make_result(
        self, server_round: int, replies: Replies, updates: Mapping[Any, Any]
    ) -> Result:
        """The one place where a round's result is made."""
        chain = self._fitted_chain(server_round, replies)
        try:
            return self._aggregate(server_round, chain, replies, updates)
        except TooManyFaultsError as error:
            if not (self._chooses_f and error.rejected):
                raise
            # More rejections than f disprove an f that the user gave. Ours claimed nothing.
            chain = _with_largest_f(chain, len(updates) - len(error.rejected))
            return self._aggregate(server_round, chain, replies, updates)

    def _fitted_chain(self, server_round: int, replies: Replies) -> Chain:
        """This round's steps and rule, with their seed, ``f`` and number to select."""
        nodes, rule = list(replies), self._rule_of_round(server_round, replies)
        chain = Chain.of(rule, self.pre).for_round(server_round)
        refusal = chain.refusal(nodes)
        if refusal and isinstance(rule, rules.MultiKrum):
            # If m alone is at fault, one silent node must not cost the round.
            chain = Chain(replace(rule, m=None), chain.steps)
            if not (refusal := chain.refusal(nodes)):
                warn(server_round, f"{len(nodes)} replies are too few for {rule}; selecting n - f")
        if refusal:
            raise _SkippedRoundError(refusal)
        return _with_largest_f(chain, len(nodes)) if self._chooses_f else chain

    def _aggregate(
        self, server_round: int, chain: Chain, replies: Replies, updates: Mapping[Any, Any]
    ) -> Result:
        like = origin = returned_part(self._model, updates.values())
        if self._model_is_from_client:
            # One client chose this model. It sets no schema, and is the origin only if it can be.
            like = None
            if not (chain.uses_origin and _is_usable_origin(origin, updates, self.statistics)):
                origin = None
        elif (chain.uses_origin or self.optimizer) and origin is None and self._model is not None:
            raise _SkippedRoundError(
                "the replies have only some of the global model's layers, and their shapes do not "
                "show which to measure from; return every layer, or send out only those returned"
            )
        for name, point in chain.rule._points().items():
            if (part := returned_part(point, updates.values())) is not None:
                chain = Chain(chain.rule._with_points({name: part}), chain.steps)
        try:
            aligns = origin is not None or self._model is None
            result, batch = self._apply(chain, replies, updates, like, origin, aligns)
        except ValueError as error:
            if isinstance(error, TooManyFaultsError) or chain.uses_origin:
                raise
            # Only the history needed the model's values, and a NaN in them must not end the run.
            result, batch = self._apply(chain, replies, updates, like, None, aligns=False)
        if self.optimizer and like is None:
            warn(server_round, "taking the aggregate as it is, with no trusted model to step from")
        elif self.optimizer:
            result, self._tracks = stepped(result, batch, like, self.optimizer, self._tracks)
        return result

    def _apply(
        self,
        chain: Chain,
        replies: Replies,
        updates: Mapping[Any, Any],
        like: Any,
        origin: Any,
        aligns: bool,
    ) -> tuple[Result, Batch]:
        batch = Batch(updates, like, statistics=self.statistics)
        is_weighted = self.weighted and batch.accepted()
        weights = self._capped_counts(chain, replies, batch) if is_weighted else None
        options = {"origin": origin, "weights": weights, "needs_weights": _needs_weights(chain)}
        return result_of(batch, chain, aligns=aligns, **options), batch

    def _capped_counts(self, chain: Chain, replies: Replies, batch: Batch) -> dict[Any, float]:
        nodes = [batch.ids[client] for client in batch.accepted()]
        f = chain.inflated_counts(len(replies), len(nodes), self.max_inflated_counts)
        return cap_weights({node: replies[node].count or 0.0 for node in nodes}, f)

    def _log_chosen_f(self, server_round: int, result: Result) -> None:
        text = (
            f"{self._faults_argument} is not given; using f={result.f}, "
            f"the most that {result.n} updates can carry with these settings"
        )
        if result.f:
            log(INFO, "Round %s: %s", server_round, text)
        elif result.f is None:
            warn(server_round, f"{result.n} updates are too few for Bulyan; taking their median")
        else:
            warn(server_round, f"{text}. No attacker is withstood")


class AnyRule(RobustRounds):
    """For a strategy that is given its rule, or a function that makes each round's."""

    def __init__(self, rule: Any, *args: Any, **kwargs: Any) -> None:
        self.rule = rule
        #: The function's last rule. Until there is one, the mean stands in: it suits any setting.
        self._made: rules.Rule = rules.Mean()
        super().__init__(*args, **kwargs)

    @abstractmethod
    def _model_for_user(self, model: Any) -> Any:
        """A copy of the global model, in the form that this API gives to ``evaluate_fn``."""

    @abstractmethod
    def _read_point(self, point: Any) -> Any:
        """Views of an update that is in this API's own container. Any other is left as it is."""

    @property
    def _makes_rules(self) -> bool:
        return callable(self.rule) and not isinstance(self.rule, type | rules.Rule)

    def _rule_for(self, n: int) -> rules.Rule:
        return self._made if self._makes_rules else self.rule

    def _rule_of_round(self, server_round: int, replies: Replies) -> rules.Rule:
        if self._makes_rules:
            model = self._model and self._model_for_user(self._model)
            self._made = Chain.of(self.rule(server_round, model)).rule
        rule = self._rule_for(len(replies))
        return rule._with_points({k: self._read_point(p) for k, p in rule._points().items()})


def flower_trimmed_mean(beta: float, n: int) -> rules.Rule:
    """Flower rounds ``beta * n`` down as computed, so that 0.29 of 100 is 28."""
    trimmed = int(beta * n)
    return rules.TrimmedMean(f=trimmed) if trimmed else rules.TrimmedMean(beta=beta)


def _with_largest_f(chain: Chain, n: int) -> Chain:
    f = chain.largest_f(n, steps_too=False) or 0
    if f == 0 and chain.rule.name == "bulyan":
        # That would be the plain mean, which nobody asked for.
        return Chain(rules.Median(), chain.steps)
    return chain.with_f(f, steps_too=False)


def _needs_weights(chain: Chain) -> bool:
    """Krum's one pick is its own weighted mean, as it is in Flower."""
    return not isinstance(chain.rule, rules.Krum)


def _is_usable_origin(model: Any, updates: Mapping[Any, Any], statistics: Statistics) -> bool:
    """Tried with a built-in rule, so that a mistake in a user's is not taken for the model's."""
    try:
        batch = Batch(updates, statistics=statistics)
        result_of(batch, Chain(rules.CGE(f=0)), origin=model, write=False)
    except ValueError:
        return False
    return True


def _without_models(result: Result) -> Result:
    """Results are kept for the whole run, and a client's key can be of any length."""
    rejected = {}
    for node, why in result.rejected.items():
        path = (key[:_KEY_CHARACTERS_KEPT] if isinstance(key, str) else key for key in why.path)
        rejected[node] = replace(why, path=tuple(path))
    is_light = result.rule is not None and result.rule._is_built_in and not result.rule._points()
    return replace(
        result,
        value=None,
        rejected=rejected,
        rule=result.rule if is_light else None,
        _alignments={},
    )


def _warn_skipped(
    server_round: int, replies: int, rejected: Mapping[Any, Rejection], error: Exception
) -> None:
    warn_rejected(server_round, rejected)
    counts = f"{replies} replies, {len(rejected)} rejected"
    warn(server_round, f"skipping aggregation and keeping the old model ({counts}): {error}")


def _log_result(server_round: int, result: Result, updates: Mapping[Any, Any]) -> None:
    warn_rejected(server_round, result.rejected)
    wanted = [(key, dtypes.canonical(values.dtype)) for key, values in entries(result.value)]
    for node, update in updates.items():
        if node not in result.rejected and (cast := _first_cast(update, wanted)):
            warn(server_round, f"node {quote(node)} {cast}")
    if result.caveat:
        warn(server_round, result.caveat)
    elif result.f == 0 and isinstance(result.rule, rules.TrimmedMean):
        # The core has no caveat for a zero that was asked for, but a server's log should say so.
        warn(server_round, "set to trim nothing, so this is the plain mean")


def _first_cast(update: Any, wanted: Iterable[tuple[Any, Any]]) -> str | None:
    for key, dtype in wanted:
        sent = dtypes.canonical(update[key].dtype)
        if sent is not None and sent != dtype:
            return f"sent {quote(key)} as {dtypes.name(sent)}; it is read as {dtypes.name(dtype)}"
    return None
