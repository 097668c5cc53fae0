"""The server's optimiser, for a model that Flower holds between rounds."""

from dataclasses import replace
from typing import Any

from robustcore._outcomes import Result
from robustcore._stepping import Track
from robustcore._updates import Batch, dtypes, values
from robustcore.optimizers import Optimizer

#: Each parameter's state, by its key and its shape.
Tracks = dict[tuple[Any, tuple[int, ...]], Track]


def stepped(
    result: Result, batch: Batch, model: Any, optimizer: Optimizer, tracks: Tracks
) -> tuple[Result, Tracks]:
    """The result with the parameters one step on from ``model``, and the state after that step."""
    value, tracks = result.value.copy(), dict(tracks)
    for entry in batch.floats("parameter"):
        (key,) = entry.path
        track = Track.start(dtypes.cast(model[key], entry.dtype).reshape(-1), optimizer)
        earlier = tracks.get((key, entry.shape))
        if earlier and earlier.sent.dtype == entry.dtype:
            # The server may have sent out another model than the last result.
            is_same = values.are_equal(entry.dtype, earlier.sent, track.sent)
            track = earlier if is_same else track._replace(moments=earlier.moments)
        aggregate = dtypes.cast(value[key], track.master.dtype).reshape(-1)
        track = tracks[key, entry.shape] = track.step(aggregate, "weights", optimizer)
        value[key] = entry.framework(track.sent.reshape(entry.shape).copy())
    return replace(result, value=value), tracks
