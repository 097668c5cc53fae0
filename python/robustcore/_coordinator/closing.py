"""Takes an open round's uploads down the path that ``aggregate`` takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import median_low
from typing import Any

from robustcore._aggregate import result_of
from robustcore._coordinator.layout import Absent, Layout, Packing, Vector
from robustcore._coordinator.model import Model
from robustcore._coordinator.reading import Upload, read_update
from robustcore._coordinator.waiting import OpenRound
from robustcore._outcomes import Rejection, Result, TooManyFaultsError
from robustcore._text import quote
from robustcore._updates import Batch, dtypes
from robustcore._updates.constants import why_no_constant
from robustcore._updates.votes import sent_by_most
from robustcore._weights import cap_weights
from robustcore.rules import Bucketing, Rule, Step
from robustcore.rules._chain import Chain


def close_round(
    waiting: OpenRound,
    rule: Rule | None,
    pre: Iterable[Step] | None,
    set_aside: Callable[[list[Vector]], list[Any]],
) -> tuple[Result, Model]:
    """The round's result and the next model. ``set_aside`` keeps vectors for the call's length."""
    model, uploads = waiting.model, waiting.uploads
    layout, settings = model.layout, model.settings
    chain = settings.chain(rule, pre).for_round(waiting.number)
    if isinstance(weights := chain.rule._own_weights, tuple):
        # Positions would follow the order of arrival, so a sequence goes by integer ids.
        chain = Chain(chain.rule._replace(weights=dict(enumerate(weights))), chain.steps)
    if not uploads:
        raise TooManyFaultsError("no update has been added to this round")
    ids = list(uploads)
    if any(isinstance(step, Bucketing) for step in chain.steps):
        # Its shuffle goes by position, which a client must not choose by when it uploads.
        ids.sort(key=lambda client: (type(client).__name__, _sortable(client)))
    packing = layout.packing(_left_out_by_most(uploads.values()))
    rows: list[list[Any] | None] = []
    rejected: dict[int, Rejection] = {}
    for position, client in enumerate(ids):
        upload = uploads[client]
        if upload.vectors and upload.absent != packing.absent:
            upload = _cut_to(packing, upload, layout)
            upload.vectors = upload.vectors and set_aside(upload.vectors)
        if upload.rejection:
            rejected[position] = upload.rejection
        rows.append(upload.vectors)
    batch = Batch.of_entries(ids, layout.layers(packing, rows), rejected)
    _check_no_payload(batch, layout)
    if rule is None and settings.rule is None:
        _check_majority_is_honest(batch, settings.f or 0)
    chain.check(ids)
    points = {
        name: _own_update(name, point, model, packing)
        for name, point in chain.rule._points().items()
    }
    result = result_of(
        batch,
        Chain(chain.rule._with_points(points), chain.steps),
        origin=model.origin(packing),
        weights=_capped_counts(batch, uploads, chain, settings.f),
        needs_weights=False,
        table=waiting.table_for(chain, packing.absent),
        aligns=True,
    )
    moved = model.after(result.value, packing)
    names: dict[str, Any] = {"statistics": layout.statistics, "constants": layout.constants}
    return replace(result, value=moved.copy_for_caller(), rule=chain.rule, **names), moved


def _sortable(client: Any) -> Any:
    return client if isinstance(client, int | str) else repr(client)


def _left_out_by_most(uploads: Iterable[Upload]) -> Absent:
    voters = [u.absent for u in uploads if not (u.rejection and u.rejection.kind == "missing")]
    return frozenset(sent_by_most((entry for absent in voters for entry in absent), len(voters)))


def _cut_to(packing: Packing, upload: Upload, layout: Layout) -> Upload:
    """An upload without the entries that most clients leave out; rejected if it lacks others."""
    if lacking := upload.absent - packing.absent:
        entry = layout.entries[min(lacking)]
        return Upload(rejection=Rejection("structure", "is absent", entry.path))
    fuller = layout.packing(upload.absent)
    vectors = enumerate(upload.vectors or ())
    return Upload([packing.take(index, v, fuller) for index, v in vectors], packing.absent)


def _own_update(name: str, point: Any, model: Model, packing: Packing) -> list[Any] | None:
    upload = read_update(model.layout, point, model.settings.sends_changes)
    if upload.vectors:
        upload = _cut_to(packing, upload, model.layout)
    if upload.rejection:
        raise ValueError(f"{name} does not fit the updates: {upload.rejection}")
    return upload.vectors


def _check_no_payload(batch: Batch, layout: Layout) -> None:
    changed = Counter(why.path for why in batch.rejected.values() if why.kind == "constant")
    for entry in layout.entries if changed else ():
        if 2 * changed[entry.path] >= len(batch.ids):
            reason = f"most clients' entry {quote(entry.name)} differs from the model's constant"
            if not dtypes.is_float(entry.dtype) and entry.dtype != dtypes.OBJECT:
                reason = why_no_constant(entry)
            raise TooManyFaultsError(reason, batch.rejected_by_id())


def _check_majority_is_honest(batch: Batch, f: int) -> None:
    """``2f < n``, in words for a caller who named no rule. Invalid updates lower ``f``."""
    n = len(batch.ids) - len(batch.rejected)
    invalid = sum(why.kind != "missing" for why in batch.rejected.values())
    if len(batch.ids) <= 2 * f or n <= 2 * (f - invalid if invalid <= f else f):
        raise TooManyFaultsError(
            f"f={f} needs at least {2 * f + 1} clients, and this round has {n} usable updates: "
            "add more, or drop the round",
            batch.rejected_by_id(),
        )


def _capped_counts(
    batch: Batch, uploads: dict[Any, Upload], chain: Chain, f: int | None
) -> dict[Any, float] | None:
    counts = {c: uploads[c].examples for c in map(batch.ids.__getitem__, batch.accepted())}
    claims = [count for count in counts.values() if count is not None]
    # A minority must not be able to set everyone's weights by being the only ones to claim any.
    if 2 * len(claims) <= len(counts) or not chain.takes_weights:
        return None
    usual = median_low(claims)
    filled = {client: usual if count is None else count for client, count in counts.items()}
    return cap_weights(filled, chain.inflated_counts(len(batch.ids), len(counts), f))
