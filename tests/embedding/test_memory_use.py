"""Memory: how much a call takes, that it is given back, and what happens when there is none."""

import ctypes
import gc
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from children import ChildDiedError, in_child, linux_only, normal, status_bytes

import robustcore as rc
from robustcore import rules

resource = pytest.importorskip("resource")
pytestmark = linux_only

MB = 1 << 20
ALLOWANCE = 32 * MB


def resident_bytes():
    """Without what the allocator holds for reuse, which would hide new demand."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return status_bytes("VmRSS")


def extra_bytes(shape, rule, pre, threads):
    """The peak of a call, less what it returns."""
    rc.set_num_threads(threads)
    updates = np.random.default_rng(0).random(shape, np.float32)
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    result = rc.aggregate(updates, rule, pre=pre)
    scores, selected = result.scores or {}, result.selected or []
    report = [scores, *scores, *scores.values(), selected, *selected]
    return status_bytes("VmHWM") - before - result.value.nbytes - sum(map(sys.getsizeof, report))


def test_a_round_holds_no_copy_of_the_updates(pipeline):
    # They take 88 MB.
    assert in_child(extra_bytes, (11, 2_000_000), *pipeline.stages(f=2), 2) < ALLOWANCE


@pytest.mark.parametrize(
    ("rule", "pre", "matrices"),
    [
        (rules.MultiKrum(600), [], 1),
        (rules.Bulyan(600), [], 1.25),
        (rules.Medoid(), [], 1),
        (rules.MDA(8), [], 1),
        (rules.CAF(1), [], 2),
        (rules.TemperedMean(1), [], 1),
        # Each mixed update lists its parts, with an index and a weight for each.
        (rules.Median(), [rules.NNM(600)], 2),
    ],
    ids=str,
)
def test_many_clients_cost_only_their_matrices(rule, pre, matrices):
    n = 2500
    assert in_child(extra_bytes, (n, 16), rule, pre, 2) < matrices * 8 * n * n + ALLOWANCE


def test_a_chain_that_measures_once_costs_only_its_matrices():
    n, chain = 1500, (rules.GeometricMedian(), [rules.ARC(300), rules.NNM(300)])
    assert in_child(extra_bytes, (n, 1500), *chain, 2) < 8 * 8 * n * n + ALLOWANCE


@pytest.mark.parametrize(
    ("shape", "rule", "threads", "matrices"),
    [((10**6, 4), rules.Median(), 2, 0), ((1000, 20_000), rules.Krum(3), 64, 1)],
    ids=["a million clients", "64 threads"],
)
def test_working_memory_grows_no_faster_than_documented(shape, rule, threads, matrices):
    # At these sizes the flat allowance does not hold; docs/embedding.md gives this bound.
    allowed = matrices * 8 * shape[0] ** 2 + ALLOWANCE + 2 * MB * threads + 600 * shape[0]
    assert in_child(extra_bytes, shape, rule, [], threads) < allowed


def under_cap(limit, room, threads, shape, rule, pre):
    rc.set_num_threads(threads)
    updates = normal(*shape)
    kind, field = {
        "address space": (resource.RLIMIT_AS, "VmSize"),
        "data": (resource.RLIMIT_DATA, "VmData"),
    }[limit]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    uncapped = resource.getrlimit(kind)
    resource.setrlimit(kind, (status_bytes(field) + room, uncapped[1]))
    try:
        rc.aggregate(updates, rule, pre=pre)
    except MemoryError:
        resource.setrlimit(kind, uncapped)
        assert (rc.median(np.ones((5, 100_000))) == 1).all()
        return "MemoryError"
    finally:
        resource.setrlimit(kind, uncapped)
    return "result"


CAPPED = {
    "long updates": ((5, 500_000), rules.Median(), []),
    "a matrix": ((700, 8), rules.Bulyan(100), []),
    "mixing": ((500, 8), rules.Median(), [rules.NNM(100)]),
    "many clients": ((300_000, 2), rules.Mean(), []),
    "many scores": ((100_000, 2), rules.Aksel(100), []),
    "many blends": ((50_000, 2), rules.Mean(), [rules.Clipping(0.1), rules.Bucketing(2)]),
}


@pytest.mark.parametrize(("limit", "threads"), [("address space", 1), ("data", 2)])
@pytest.mark.parametrize("name", CAPPED)
def test_a_memory_cap_gives_a_memory_error_or_a_result(name, limit, threads):
    outcomes = {}
    for room in [*np.geomspace(MB / 8, 256 * MB, 23).astype(int).tolist(), 1024 * MB]:
        try:
            outcomes[room] = in_child(under_cap, limit, room, threads, *CAPPED[name])
        except ChildDiedError as error:
            outcomes[room] = str(error)
    assert set(outcomes.values()) == {"MemoryError", "result"}, outcomes


def test_an_output_too_large_for_any_machine_is_a_memory_error():
    with pytest.raises(MemoryError):
        rc.median(np.broadcast_to(np.float32(1), (3, 2**55)))


def growth_over_calls(stages, calls):
    rc.set_num_threads(2)
    warnings.simplefilter("ignore")
    clean, pooled = normal(11, 40), normal(200, 30)
    flawed = clean.copy()
    flawed[3, 7] = np.nan
    models = [{"w": row, "steps": np.int64(3)} for row in flawed]
    failing = [
        lambda: rc.krum(clean, f=9),
        lambda: rc.krum(clean, f="2"),
        lambda: rc.median(np.full((3, 40), np.nan)),
        lambda: rc.aggregate(models, rules.Median(), invalid="raise"),
        lambda: rc.aggregate(clean, rules.CGE(1), origin=flawed[3]),
        lambda: rc.median(np.broadcast_to(np.float32(1), (3, 2**55))),
    ]
    working = [
        lambda: rc.median(clean),
        lambda: rc.median(flawed),
        lambda: rc.median([*models, None]),
        lambda: rc.squared_distances(flawed),
        lambda: rc.krum(pooled, f=2),
        *(lambda r=rule, p=pre: rc.aggregate(flawed, r, pre=p) for rule, pre in stages),
    ]

    def usage_after(count):
        for _ in range(-(-count // (len(working) + len(failing)))):
            for call in working:
                call()
            for call in failing:
                with suppress(ValueError, TypeError, MemoryError):
                    call()
                    pytest.fail("the call was meant to fail")
        # CPython's attribute cache keeps thousands of the names that reprlib makes up.
        sys._clear_type_cache()
        resident = resident_bytes()
        references = sum(map(sys.getrefcount, [clean, flawed, pooled, models[0]["w"]]))
        return np.array([resident, sys.getallocatedblocks(), references])

    warm = usage_after(1000)
    return usage_after(calls) - warm


def test_ten_thousand_calls_leave_nothing_behind(every_pipeline):
    stages = [pipeline.stages(f=2) for pipeline in every_pipeline]
    resident, python_objects, references = in_child(growth_over_calls, stages, 10_000)
    assert resident < MB / 2
    # Each kind of call runs about 300 times.
    assert python_objects < 150
    assert references == 0
