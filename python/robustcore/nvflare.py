"""Robust aggregation for NVIDIA FLARE's ``FedAvg``. Needs the ``nvflare`` extra."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from statistics import median
from typing import Any, NoReturn

from robustcore import optimizers, rules
from robustcore._coordinator import Coordinator
from robustcore._extras import needs_extra
from robustcore._outcomes import Rejection
from robustcore._text import quote

with needs_extra("nvflare"):
    from nvflare.apis.dxo import from_shareable
    from nvflare.apis.fl_component import FLComponent
    from nvflare.apis.fl_constant import FLMetaKey
    from nvflare.apis.fl_context import FLContext
    from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
    from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
    from nvflare.app_common.app_constant import AppConstants
    from nvflare.app_common.app_event_type import AppEventType

__all__ = ["RobustAggregator"]

_BUILT_IN = {
    kind.__name__: kind
    for kind in (
        *rules.RULES.values(),
        *rules.STEPS.values(),
        *(getattr(optimizers, name) for name in optimizers.__all__),
    )
}


class RobustAggregator(ModelAggregator):  # type: ignore[misc]
    """Runs a :class:`~robustcore.Coordinator` as the ``aggregator`` of FLARE's ``FedAvg``.

    Parameters
    ----------
    f : int, optional
        How many sites may be hostile. Alone, it gives the recommended defence.
    rule : Rule or dict, optional
        The rule, in place of the recommended one. In a job's JSON, a built-in rule, step or
        optimiser is written as ``{"Krum": {"f": 1}}``.
    pre : iterable of Step or dict, optional
        Built-in steps before the rule.
    params_type : {"FULL", "DIFF"}, optional
        What sites send. A site that sends the other is rejected. The result is always ``FULL``.
    optimizer : Optimizer or dict, optional
        From :mod:`robustcore.optimizers`.
    statistics : list of str or bool, optional
        As for :func:`robustcore.aggregate`.
    folder : path, optional
        Keeps the history on disk, and the updates out of memory. It must not hold a run yet. A
        relative path starts at the job's run directory on the server.

    Attributes
    ----------
    coordinator : Coordinator or None
        The run, once the server has sent its first model.

    Raises
    ------
    TypeError
        An argument would not survive the job's JSON, as a rule that holds arrays would not.

    Notes
    -----
    Each metric is the median over the accepted sites, if most of them gave it as a finite number.

    Examples
    --------
    >>> RobustAggregator(rule=rules.TrimmedMean(f=1), params_type="DIFF").rule
    {'TrimmedMean': {'f': 1, 'beta': None}}
    """

    def __init__(
        self,
        f: int | None = None,
        *,
        rule: rules.Rule | Mapping[str, Any] | None = None,
        pre: Iterable[rules.Step | Mapping[str, Any]] | None = None,
        params_type: str = "FULL",
        optimizer: optimizers.Optimizer | Mapping[str, Any] | None = None,
        statistics: Iterable[str] | bool = True,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        FLComponent.__init__(self)  # ModelAggregator leaves this out.
        kind = ParamsType(params_type)
        rule, optimizer = _from_config(rule), _from_config(optimizer)
        steps = None if pre is None else [_from_config(step) for step in pre]
        self._settings: dict[str, Any] = {
            "f": f,
            "rule": rule,
            "pre": steps,
            "sends": "weights" if kind is ParamsType.FULL else "deltas",
            "optimizer": optimizer,
        }
        # A bad setting should fail where the job is written, not on the server.
        Coordinator({"probe": [0.0]}, **self._settings)

        # FLARE writes the attributes that are named as arguments to JSON, and the server builds
        # its own aggregator from that.
        self.f = None if f is None else int(f)
        self.rule = _to_config(rule)
        self.pre = steps and [_to_config(step) for step in steps]
        self.params_type: str = kind.value
        self.optimizer = _to_config(optimizer)
        self.statistics = statistics if isinstance(statistics, bool | str) else list(statistics)
        self.folder = None if folder is None else os.fspath(folder)

        self.coordinator: Coordinator | None = None
        self._awaits_model = False
        self._metrics: dict[str, dict[str, float]] = {}

    def reset_stats(self) -> None:
        """Start a round. The optimiser's state and the history stay."""
        if self.coordinator is not None:
            self.coordinator.drop_round()
        self._awaits_model, self._metrics = True, {}

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """Learn what ``FedAvg`` does not pass: the global model, and the replies that it skips."""
        super().handle_event(event_type, fl_ctx)
        if event_type == AppEventType.BEFORE_TRAIN_TASK and self._awaits_model:
            # The GLOBAL_MODEL property is unset in the first round of a job with no persistor.
            self._follow(from_shareable(fl_ctx.get_prop(AppConstants.TRAIN_SHAREABLE)).data, fl_ctx)
            self._awaits_model = False
        elif event_type == AppEventType.AFTER_CONTRIBUTION_ACCEPT:
            was_accepted = fl_ctx.get_prop(AppConstants.AGGREGATION_ACCEPTED)
            if self.coordinator and not was_accepted:
                self._count_skipped_reply(self.coordinator, fl_ctx)

    def accept_model(self, model: FLModel) -> None:
        """Check one site's reply and keep a copy. An unusable one is logged, and never raises."""
        # The controller overwrites this name with the sender's. A site chooses "site_name" itself.
        site = model.meta["client_name"]
        steps = model.meta.get(FLMetaKey.NUM_STEPS_CURRENT_ROUND)
        self._open_round().add(site, self._update_in(model), steps)
        self._metrics[site] = _finite_numbers(model.metrics)

    def aggregate_model(self) -> FLModel:
        """Close the round, and log what became of each site.

        Returns
        -------
        FLModel
            The whole next model, with the metrics' medians.

        Raises
        ------
        ValueError
            As from :meth:`Coordinator.finish`. FLARE then ends the job.
        """
        run = self._open_round()
        result = run.finish()
        for site, why in result.rejected.items():
            self.warning(f"Rejected {quote(site)}: {why}")
        for row in run.history._records[-1].rows():
            if row["client"] not in result.rejected:
                known = (key for key in ("examples", "norm", "share") if row[key] is not None)
                evidence = ", ".join(f"{key} {row[key]:.3g}" for key in known)
                self.info(f"Accepted {quote(row['client'])}: {evidence}")
        metrics = [own for site, own in self._metrics.items() if site not in result.rejected]
        # Never a diff: FLARE's own sum would round it, and drift from the run's model.
        return FLModel(ParamsType.FULL, result.value, metrics=_medians(metrics) or None)

    def accept(self, shareable: Any, fl_ctx: FLContext) -> NoReturn:
        """Refuse ``ScatterAndGather``, under which one site could pose as many."""
        reason = "RobustAggregator needs FedAvg: ScatterAndGather does not name a reply's sender"
        self.system_panic(reason, fl_ctx)
        raise TypeError(reason)

    def _follow(self, sent: Mapping[str, Any], fl_ctx: FLContext) -> None:
        if self.coordinator is None:
            folder = None if self.folder is None else Path(self.folder)
            if folder and not folder.is_absolute():
                workspace = fl_ctx.get_engine().get_workspace()
                folder = workspace.get_run_dir(fl_ctx.get_job_id()) / folder
            self.coordinator = Coordinator(
                sent, **self._settings, statistics=self.statistics, folder=folder
            )
        elif not _are_equal(self.coordinator.model, sent):
            raise ValueError(
                "the controller changed the model between rounds, so updates would be measured "
                "from the wrong one: use optimizer= for a server step"
            )

    def _open_round(self) -> Coordinator:
        # FLARE only logs what an event handler raises, so the job is stopped from here.
        if self.coordinator is None or self._awaits_model:
            raise RuntimeError(
                "RobustAggregator has no usable global model for this round: give FedAvg a first "
                "model, and see any error above"
            )
        return self.coordinator

    def _update_in(self, model: FLModel) -> Any:
        # Text must not get through: the Coordinator would open it as a path.
        if not isinstance(model.params, Mapping):
            return Rejection("structure", "has params that are not a dict")
        if model.params_type.value != self.params_type:
            sent = model.params_type.value
            return Rejection("structure", f"is {sent}, but params_type is {self.params_type}")
        # With enable_tensor_disk_offload, tensors come as references to files.
        return {
            key: value.materialize() if hasattr(value, "materialize") else value
            for key, value in model.params.items()
        }

    @staticmethod
    def _count_skipped_reply(run: Coordinator, fl_ctx: FLContext) -> None:
        """Or else an empty reply would leave too few sites for ``f``, and so end the job."""
        reported_error = fl_ctx.get_prop(AppConstants.TRAINING_RESULT) is None
        why = None if reported_error else Rejection("unreadable", "was skipped by FLARE")
        # The only name at hand is the site's own word, and could displace another's update.
        run.add(f"(reply {len(run.pending) + 1})", why)


def _to_config(value: Any) -> Any:
    """A rule, step or optimiser in a form that FLARE can write to a job and read back."""
    if value is None:
        return None
    kind = type(value)
    with suppress(TypeError, ValueError):
        own = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        written = json.loads(json.dumps(own, allow_nan=False))
        rebuilt = kind(**written)
        if vars(rebuilt) == vars(value):
            if _BUILT_IN.get(kind.__name__) is kind:
                return {kind.__name__: written}
            # FLARE ships a user's class with the job, but only one that is not inside a list.
            if isinstance(value, rules.Rule) and own.keys() <= vars(value).keys():
                return value
    raise TypeError(
        f"{kind.__name__} would not survive a FLARE job's JSON: use built-in steps and optimisers, "
        "and a rule that is a dataclass of plain numbers and text, without slots"
    )


def _from_config(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    if len(value) != 1 or not value.keys() <= _BUILT_IN.keys():
        raise ValueError(
            f'expected one built-in name, as in {{"Krum": {{"f": 1}}}}, got {quote(value)}'
        )
    ((name, arguments),) = value.items()
    return _BUILT_IN[name](**arguments)


def _are_equal(model: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    matches = (model[key] == other[key] for key in model)
    return model.keys() == other.keys() and all(
        match if isinstance(match, bool) else match.all() for match in matches
    )


def _finite_numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    numbers = {}
    for key, sent in (metrics or {}).items():
        with suppress(OverflowError):
            value = sent.item() if getattr(sent, "shape", None) == () else sent
            if isinstance(value, Real) and math.isfinite(value):
                numbers[key] = float(value)
    return numbers


def _medians(metrics: list[dict[str, float]]) -> dict[str, float]:
    by_key = defaultdict(list)
    for own in metrics:
        for key, value in own.items():
            by_key[key].append(value)
    return {key: median(sent) for key, sent in by_key.items() if 2 * len(sent) > len(metrics)}
