"""FLTrust against its definition. It needs an update of its own in each form."""

import ml_dtypes
import numpy as np
import pytest
from forms import FORMS, MATRIX, flatten, leaves, structure
from numpy.testing import assert_allclose, assert_array_equal
from python_rules import fltrust

import robustcore as rc
from robustcore import rules

X = np.random.default_rng(5).standard_normal((9, 40)).astype(np.float32)
REFERENCE, ORIGIN = X[:3].mean(axis=0), X[-1] / 2


@pytest.mark.parametrize("form", FORMS)
def test_every_form(form):
    updates, template = FORMS[form]()
    result = rc.aggregate(updates, rules.FLTrust(template))
    wanted, cosines = fltrust(MATRIX, flatten(template))
    eps = max(ml_dtypes.finfo(str(x.dtype).removeprefix("torch.")).eps for x in leaves(template))
    assert result.rejected == {}
    assert structure(result.value) == structure(template)
    assert_allclose(flatten(result.value), wanted, atol=max(1e-5, 2 * float(eps)))
    assert_allclose(list(result.scores.values()), 1 - cosines, atol=1e-5)


def test_everything_is_measured_from_the_origin():
    result = rc.aggregate(X + 100, rules.FLTrust(REFERENCE + 100), origin=ORIGIN + 100)
    wanted, cosines = fltrust(X + 100, REFERENCE + 100, (ORIGIN + 100).astype(float))
    assert_allclose(result.value, wanted, atol=2e-5, rtol=0)
    assert result.selected == [client for client in np.argsort(-cosines) if cosines[client] > 0]


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        *[(np.float32, scale) for scale in (1e38, 1e30, 1e-30, 1e-42)],
        *[(np.float64, scale) for scale in (1e100, 1e-100)],
        *[(np.float16, scale) for scale in (1e4, 1e-6)],
    ],
)
def test_a_clients_scale_buys_nothing(dtype, scale):
    x, reference = X.astype(dtype), REFERENCE.astype(dtype)
    x[0] = X[0].astype(float) * scale
    found = rc.aggregate(x, rules.FLTrust(reference)).value
    assert_allclose(found, fltrust(x, reference)[0], atol=max(1e-5, np.finfo(dtype).eps))


@pytest.mark.parametrize("scale", [1e307, 1e160, 1e-160, 1e-320, 0])
def test_a_length_that_cannot_be_squared_gets_no_trust(scale):
    x = X.astype(float)
    x[0] *= scale
    result = rc.aggregate(x, rules.FLTrust(REFERENCE))
    assert_allclose(result.value, fltrust(x[1:], REFERENCE)[0], atol=1e-12)
    assert (result.scores[0], result.rejected) == (1, {})


@pytest.mark.parametrize(
    ("updates", "reference"),
    [([ORIGIN - 1, ORIGIN - 2, ORIGIN], ORIGIN + 1), ([ORIGIN] * 3, ORIGIN + 1), (X, ORIGIN)],
    ids=["all opposed", "none moved", "the reference did not move"],
)
def test_without_trust_the_result_is_the_origin(updates, reference):
    result = rc.aggregate(updates, rules.FLTrust(reference), origin=ORIGIN)
    assert_array_equal(result.value, ORIGIN)
    assert result.selected == []


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_frozen_layers_keep_every_bit(dtype):
    frozen = (np.random.default_rng(0).standard_normal(50) * 1e3).astype(dtype)

    def model(head):
        return {"frozen": frozen, "head": head.astype(dtype)}

    rule = rules.FLTrust(model(REFERENCE))
    value = rc.aggregate([model(row / 1000) for row in X], rule, origin=model(0 * ORIGIN)).value
    assert value["frozen"].tobytes() == frozen.tobytes()


def test_an_unusable_reference_is_the_callers_mistake():
    with pytest.raises(ValueError, match="reference is unusable"):
        rc.aggregate(X, rules.FLTrust(REFERENCE * np.nan))
    with pytest.raises(ValueError, match="reference does not fit"):
        rc.aggregate(X, rules.FLTrust(REFERENCE[1:]))
    with pytest.raises(TypeError, match="reference"):
        rules.FLTrust(None)


def test_the_reference_and_the_origin_may_be_files(tmp_path):
    rows = [REFERENCE, ORIGIN, X[0] * np.nan, *X]
    reference, origin, *paths = files = [tmp_path / f"{i}.npz" for i in range(len(rows))]
    for path, row in zip(files, rows, strict=True):
        np.savez(path, w=row)
    result = rc.aggregate_files(paths, rules.FLTrust(reference), origin=origin)
    assert list(result.rejected) == [str(paths[0])]
    assert_allclose(result.value["w"], fltrust(X, REFERENCE, ORIGIN)[0], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("n", "trim"), [(3, 1), (10, 2), (20, 4), (20, 9), (70, 11)])
def test_trim_holds_each_coordinate_within_the_clients(n, trim, dtype):
    x = np.random.default_rng(n).normal(1, 1, (n + 1, 130)).astype(dtype)
    x, trusted, ordered = x[:n], 3 * x[n], np.sort(x[:n], axis=0)
    free = rc.aggregate(x, rules.FLTrust(trusted)).value
    held = rc.aggregate(x, rules.FLTrust(trusted, trim)).value
    assert np.array_equal(held, np.clip(free, ordered[trim], ordered[n - 1 - trim]))
    assert not np.array_equal(held, free)


def test_trim_needs_a_majority_and_outlasts_rejections():
    x = np.arange(1.0, 6)[:, None]
    with pytest.raises(ValueError, match="trim=3 and n=5"):
        rc.aggregate(x, rules.FLTrust([9.0], trim=3))
    x[:2] = np.nan
    assert rc.aggregate(x, rules.FLTrust([9.0], trim=2)).value == [4]
