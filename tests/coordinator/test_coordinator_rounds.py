"""A Coordinator's round is that of ``aggregate``, and its model stays whole."""

import pickle

import numpy as np
import pytest
from optional import require

import robustcore as rc
from robustcore import optimizers, rules
from robustcore._running import Table


def model_of(generator, width=3):
    return {
        "w": generator.standard_normal((4, width), np.float32),
        "b": generator.standard_normal(2),
        "bn.running_var": generator.random(2, np.float32) * 50,
        "steps": np.array(generator.integers(99)),
        "mask": np.array([0, -np.inf], np.float32),
        "index": np.arange(3),
    }


def federation(n, width=3):
    generator = np.random.default_rng(n)
    return model_of(generator, width), {i: model_of(generator, width) for i in range(n)}


def assert_close(found, wanted):
    for key in wanted:
        np.testing.assert_allclose(found[key], wanted[key], rtol=2e-5, atol=2e-5, strict=True)


def round_of(run, updates, examples=None, **options):
    for client, update in updates.items() if isinstance(updates, dict) else enumerate(updates):
        run.add(client, update, examples and examples[client])
    return run.finish(**options)


@pytest.mark.parametrize("width", [3, 1500])
def test_every_rule_gives_aggregates_result_in_any_order(pipeline, width):
    model, updates = federation(19, width)
    updates[4]["w"][0, 0] = np.nan
    rule, pre = pipeline.stages(2)
    run = rc.Coordinator(model, rule=rule, pre=pre)
    run.add(7, updates[8])
    result = round_of(run, dict(reversed(updates.items())))
    wanted = rc.aggregate(updates, rule, pre=result.pre, like=model, origin=model)
    assert (result.rejected, result.n, result.f) == (wanted.rejected, wanted.n, wanted.f)
    assert (result.statistics, result.constants) == (wanted.statistics, wanted.constants)
    assert_close(result.value, wanted.value)

    def change(update):
        return np.concatenate([(update[key] - model[key]).ravel() for key in "wb"])

    row, own, step = run.history.rows()[0], change(updates[18]), change(result.value)
    assert row["norm"] == pytest.approx(np.linalg.norm(own), rel=1e-4)
    assert row["cosine"] == pytest.approx(own @ step / row["norm"] / np.linalg.norm(step), abs=1e-4)


def test_most_updates_are_measured_before_the_round_closes(monkeypatch):
    panels, measure = [], rc._core.measure_panel
    monkeypatch.setattr(rc._core, "measure_panel", lambda *a: panels.append(a[2]) or measure(*a))
    model, updates = federation(50, 1500)
    run = rc.Coordinator(model, rule=rules.Krum(3))
    for client, update in updates.items():
        run.add(client, update)
    assert not Table().is_due(50 - sum(panels), expected=0)
    run.finish()
    assert sum(panels) == 50


def test_a_round_as_large_as_the_last_leaves_one_update_to_measure(monkeypatch):
    model, updates = federation(60, 1500)
    run = rc.Coordinator(model, f=5)
    round_of(run, updates)
    panels, measure = [], rc._core.measure_panel
    monkeypatch.setattr(rc._core, "measure_panel", lambda *a: panels.append(a[2]) or measure(*a))
    result = round_of(run, updates)
    assert (sum(panels), panels[-1]) == (60, 1)
    assert_close(result.value, rc.aggregate(updates, result.rule).value)


def test_f_alone_caps_the_counts_and_needs_an_honest_majority():
    model, updates = federation(7)
    counts = dict(enumerate([10, 20, 30, 40, 50, 60, 10**12]))
    run = rc.Coordinator(model, f=2)
    with pytest.raises(rc.TooManyFaultsError, match="no update"):
        run.finish()
    with pytest.raises(rc.TooManyFaultsError, match="at least 5"):
        round_of(run, {c: updates[c] for c in range(4)} | {4: None})
    result = round_of(run, updates, counts)
    assert (*result.pre, result.rule) == (rules.TemperedMean(2),)
    weights = rc.cap_weights(counts, 2)
    wanted = rc.aggregate(updates, result.rule, pre=result.pre, origin=model, weights=weights)
    assert_close(result.value, wanted.value)
    assert round_of(run, [model] * 4 + [{}]).n == 4


@pytest.mark.parametrize(
    ("counts", "mean"), [([1, 3, None], 8 / 5), ([None, None, 100], 2), ([1, 1, np.array(2)], 2.5)]
)
def test_counts_weigh_only_if_most_clients_give_them(counts, mean):
    run = rc.Coordinator([0.0], f=0, rule=rules.Mean())
    assert round_of(run, [[1.0], [1.0], [4.0]], counts).value == pytest.approx(mean)


@pytest.mark.parametrize("count", [-1, 0, np.nan, np.inf, 10**5000, "7", True, [3], 1j], ids=type)
def test_a_bad_count_rejects_its_client(count):
    assert rc.Coordinator([0.0], f=0).add("a", [1.0], count).kind == "out_of_range"


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("structure", {"extra": 1.0}),
        ("shape", {"b": np.zeros(3)}),
        ("dtype", {"b": np.zeros(2, complex)}),
        ("unreadable", {"b": "text"}),
        ("non_finite", {"bn.running_var": [1.0, np.inf]}),
        ("out_of_range", {"w": np.full((4, 3), 1e300)}),
        ("out_of_range", {"steps": 0.5}),
        ("constant", {"mask": np.zeros(2)}),
        ("constant", {"index": np.arange(3) + 0.5}),
    ],
)
def test_a_bad_second_upload_replaces_the_first_and_counts_as_invalid(kind, change):
    model, updates = federation(5)
    run = rc.Coordinator(model, rule=rules.Krum(1))
    assert run.add(0, updates.pop(0)) is None
    why = run.add(0, model | change)
    assert (why.kind, why.key) == (kind, *change)
    result = round_of(run, updates)
    assert (result.rejected, result.n, result.f) == ({0: why}, 4, 0)


def test_checkpoints_are_read_by_path(tmp_path):
    model, updates = federation(3)
    run = rc.Coordinator(model, rule=rules.Median())
    for client, save in enumerate([np.savez, np.savez_compressed, np.savez]):
        save(tmp_path / "upload.npz", **updates[client])
        assert run.add(client, tmp_path / "upload.npz") is None
    (tmp_path / "upload.npz").write_bytes(b"junk")
    for path in (tmp_path / "upload.npz", str(tmp_path / "absent.npz"), "\0", ""):
        assert run.add("bad", path).kind == "unreadable"
    assert_close(run.finish().value, rc.median(updates))


def test_an_integer_array_that_most_change_is_a_payload():
    model, _ = federation(1)
    with pytest.raises(ValueError, match=r"'index'.*dequantise"):
        round_of(rc.Coordinator(model, f=1), [model | {"index": [i, 9, 9]} for i in range(5)])


def test_entries_that_most_leave_out_stay_and_ties_hold():
    torch = require("torch")
    net = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    net[1].weight = net[0].weight
    first = {key: value.clone() for key, value in net.state_dict().items()}
    run = rc.Coordinator(net.state_dict(), rule=rules.Mean(), optimizer=optimizers.SGD(1, 0.5))

    def update(*left_out):
        return {key: value + 1 for key, value in run.model.items() if key not in left_out}

    usual = update("0.weight", "2.bias")
    result = round_of(run, [usual, usual, usual, update(), update("0.weight", "2.bias", "0.bias")])
    assert str(result.rejected[4]) == "entry ['0.bias'] is absent"
    wanted = {key: value + (key != "2.bias") for key, value in first.items()}
    torch.testing.assert_close(dict(run.model), wanted)
    model = round_of(run, [update(), update() | {"1.weight": torch.zeros(2, 2)}]).value
    torch.testing.assert_close(model["1.weight"], first["1.weight"] + 2.5)
    assert torch.equal(model["0.weight"], model["1.weight"])
    net.load_state_dict(model, strict=True)


def test_an_observer_may_start_at_infinity():
    model = {"w": np.zeros(2), "used.min_val": np.inf, "idle.min_val": np.inf}
    result = round_of(rc.Coordinator(model, f=1), [model | {"used.min_val": -x} for x in (1, 2, 9)])
    assert (result.value["used.min_val"], result.value["idle.min_val"]) == (-2, np.inf)


def test_deltas_are_added_and_gradients_descended():
    model, _ = federation(1)
    with np.errstate(invalid="ignore"):
        zero = {key: value - value for key, value in model.items()}
    change = zero | {"b": np.ones(2), "bn.running_var": np.array([1.0, -99]), "steps": 5}
    moved = round_of(rc.Coordinator(model, f=0, sends="deltas"), [change]).value
    variance = np.array([model["bn.running_var"][0] + 1, 0], np.float32)
    assert_close(
        moved,
        model | {"b": model["b"] + 1, "bn.running_var": variance, "steps": model["steps"] + 5},
    )
    for gradient in ({"b": np.ones(2), "w": None}, zero | {"b": np.ones(2)}):
        moved = round_of(rc.Coordinator(model, f=0, sends="gradients"), [gradient]).value
        assert_close(moved, model | {"b": model["b"] - 1})


@pytest.mark.parametrize(
    ("optimizer", "second_moment"),
    [
        (optimizers.SGD(0.5, 0.7), None),
        (optimizers.Adam(0.1, 0.8, 0.9, 0.2), lambda v, s: 0.9 * v + 0.1 * s),
        (optimizers.Yogi(0.1, 0.8, 0.9, 0.2), lambda v, s: v - 0.1 * s * np.sign(v - s)),
        (optimizers.Adagrad(0.1, 0.8, 0.2), lambda v, s: v + s),
    ],
)
def test_optimisers_follow_the_paper_and_move_parameters_only(optimizer, second_moment):
    assert pickle.loads(pickle.dumps(optimizer)) == optimizer
    model, updates = federation(6)
    run = rc.Coordinator(model, f=0, optimizer=optimizer)
    x, m, v = model["b"], 0, 0.2**2
    for update in updates.values():
        change = update["b"] - x
        if second_moment:
            m, v = 0.8 * m + 0.2 * change, second_moment(v, change**2)
            x = x + 0.1 * m / (np.sqrt(v) + 0.2)
        else:
            x = x + 0.5 * (m := 0.7 * m + change)
        assert_close(
            round_of(run, [update]).value, {"b": x, "bn.running_var": update["bn.running_var"]}
        )


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
@pytest.mark.parametrize("optimizer", [None, optimizers.SGD()])
def test_small_steps_add_up_in_a_16_bit_model(name, optimizer):
    dtype = getattr(require("ml_dtypes"), name, np.float16)
    run = rc.Coordinator(np.ones(2, dtype), f=0, optimizer=optimizer)
    for _ in range(128):
        round_of(run, [run.model.astype(np.float32) + 2**-13])
    np.testing.assert_array_equal(run.model, np.full(2, 1 + 2**-6, dtype), strict=True)
    assert run.add(0, np.array([1, np.inf], dtype)).position == 1


def test_a_step_that_is_not_finite_changes_nothing():
    run = rc.Coordinator(np.zeros(1, np.float16), f=0, optimizer=optimizers.SGD(4, 0.5))
    with pytest.raises(ValueError, match="not finite in float16"):
        round_of(run, [[3e4]])
    assert (run.model, run.round, run.pending, run.history.rows()) == (0, 1, {0: None}, [])
    run.drop_round()
    assert round_of(run, {"other": [1.0]}).value == 4


def test_callers_keep_no_hold_on_the_runs_arrays():
    model, update = {"w": np.zeros(2), "index": np.arange(2)}, {"w": np.ones(2)}
    run = rc.Coordinator(model, f=0, sends="deltas")
    run.add(0, update)
    for array in (*model.values(), *update.values(), *run.model.values()):
        array += 7
    for array in run.finish().value.values():
        array += 7
    assert_close(run.model, {"w": np.ones(2), "index": np.arange(2)})


def test_a_rule_for_one_round_and_fresh_buckets():
    model, updates = federation(9, 1500)
    run = rc.Coordinator(model, f=1, pre=[rules.Bucketing(2)])
    rule = rules.FLTrust(updates.pop(8))
    with pytest.raises(ValueError, match="reference does not fit"):
        round_of(run, updates, rule=rules.FLTrust({"w": model["w"]}))
    result = run.finish(rule=rule, pre=[])
    assert_close(result.value, rc.aggregate(updates, rule, origin=model).value)
    assert [round_of(run, updates).pre[0].seed for _ in range(2)] == [2, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rc.Coordinator([0.0]), "pass f"),
        (lambda: rc.Coordinator([0.0], f=-1), "negative"),
        (lambda: rc.Coordinator([0.0], f=1, sends="diffs"), "sends must"),
        (lambda: rc.Coordinator([0.0], f=1, optimizer=optimizers.SGD), "optimizer must"),
        (lambda: rc.Coordinator({"w": [np.nan]}, f=1), "'w' holds NaN"),
        (lambda: rc.Coordinator(None, f=1), "model is unusable"),
        (lambda: rc.Coordinator(object(), f=1), "model is unusable"),
        (lambda: rc.Coordinator({"running_var": [1.0]}, f=1), "no parameters"),
        (lambda: optimizers.SGD(momentum=1), "below 1"),
        (lambda: optimizers.Adam(lr=np.nan), "positive"),
    ],
)
def test_the_callers_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_delta_of_zero_leaves_a_flag_set():
    run = rc.Coordinator({"w": np.ones(2), "flag": np.array(True)}, f=1, sends="deltas")
    for client in range(3):
        run.add(client, {"w": np.ones(2), "flag": np.array(0)})
    assert run.finish().value["flag"]


def test_a_rules_own_weights_do_not_follow_the_order_of_arrival():
    run = rc.Coordinator(0.0, f=0, rule=rules.Mean([1, 1, 0]))
    for client, update in {2: 100.0, 0: 1.0, 1: 2.0}.items():
        run.add(client, update)
    assert run.finish().value == 1.5
