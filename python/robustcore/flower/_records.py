"""The Message API's records: one of each kind from a reply, and its arrays as views."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from numpy.typing import NDArray

from robustcore._outcomes import Rejection
from robustcore._text import quote
from robustcore._updates.votes import sent_by_most
from robustcore.flower import _payloads

_NUMPY_STYPE = Array(np.empty(0)).stype


def read_record(record: ArrayRecord) -> dict[str, NDArray[Any]] | Rejection:
    """Views by key. As in Flower, the bytes decide, and not ``Array.shape`` or ``.dtype``."""
    views = {}
    for key, array in record.items():
        if array.stype != _NUMPY_STYPE:
            return Rejection("unreadable", f"has the unknown stype {quote(array.stype)}", (key,))
        try:
            views[key] = _payloads.view(array.data, may_be_bfloat16=array.dtype == "bfloat16")
        except ValueError as error:
            return Rejection("unreadable", str(error), (key,))
    return views


def write_record(model: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    record = ArrayRecord()
    for key, values in model.items():
        array = Array(_payloads.savable(values))
        array.dtype = "bfloat16" if _payloads.is_bfloat16(values) else array.dtype
        record[key] = array
    return record


def updates_of(contents: Sequence[RecordDict]) -> list[Any]:
    return _payloads.read_bounded(
        _sole_records(contents, ArrayRecord),
        lambda record: 0 if isinstance(record, Rejection) else len(record),
        lambda record: record if isinstance(record, Rejection) else read_record(record),
    )


def metrics_of(contents: Sequence[RecordDict]) -> list[Mapping[str, Any]]:
    records = _sole_records(contents, MetricRecord)
    return [{} if isinstance(record, Rejection) else record for record in records]


def _sole_records(contents: Sequence[RecordDict], kind: type) -> list[Any]:
    """Each reply's one record of a kind, under the name that most use, or why it has none."""
    names = [[name for name in own if isinstance(own[name], kind)] for own in contents]
    usual = sent_by_most((own[0] for own in names if len(own) == 1), len(contents))
    records: list[Any] = []
    for content, own in zip(contents, names, strict=True):
        if len(own) != 1:
            records.append(Rejection("structure", f"has {len(own)} {kind.__name__}s, not one"))
        elif usual and own != usual:
            reason = f"names its {kind.__name__} {quote(own[0])}, not {quote(usual[0])}"
            records.append(Rejection("structure", reason))
        else:
            records.append(content[own[0]])
    return records
