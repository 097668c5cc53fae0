"""The history and ``Result.to_dict`` in each of their forms, with ids that are only ever text."""

import csv
import io
import json

import numpy as np
import pytest
from optional import require

import robustcore as rc
from robustcore import rules
from robustcore._cli import main

IDS = ["=1+1", "\x1b[2J\n", "[bold]x[/]", r"$\nope{$", "007", 7, "bad"]


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def run(tmp_path):
    run = rc.Coordinator([0.0, 0.0], rule=rules.MultiKrum(1), folder=tmp_path / "run")
    for _ in range(2):
        for size, client in enumerate(IDS, 1):
            run.add(client, [np.nan if client == "bad" else 3.0 * size**2, 4.0 * size**2], 5)
        run.finish()
    return run


def test_rows_go_straight_into_pandas(run):
    rows = run.history.rows()
    measures = {"examples": 5, "norm": 5, "cosine": 1, "share": 0.2, "selected": True}
    wanted = {"round": 1, "client": "=1+1", **measures, "kind": None, "rejection": None}
    assert rows[0] == pytest.approx(wanted)
    assert (rows[6]["kind"], rows[6]["norm"]) == ("non_finite", None)
    frame = require("pandas").DataFrame(rows)
    assert frame.groupby("round")["share"].sum().tolist() == pytest.approx([1, 1])


def test_the_command_prints_a_table_json_and_csv(run, tmp_path, capsys):
    def printed(*options):
        assert main(["history", str(tmp_path / "run"), *options]) == 0
        return capsys.readouterr().out

    table = printed()
    assert table == f"{run.history}\n"
    assert len(table.splitlines()) == 15
    assert all(text in table for text in (r"\x1b[2J\n", "[bold]x[/]", "007", "holds NaN"))
    assert [row["client"] for row in strict(printed("--json"))[:7]] == list(map(str, IDS))
    clients = [row["client"] for row in csv.DictReader(io.StringIO(printed("--csv")))]
    assert clients[:2] == ["'=1+1", r"\x1b[2J\n"]
    assert main(["history", str(tmp_path)]) == 2


def test_the_plot_shows_clients_by_rounds(run, tmp_path):
    require("matplotlib")
    assert main(["history", str(tmp_path / "run"), "--plot", str(tmp_path / "run.png")]) == 0
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    axes = run.history.plot(measures=["share"]).axes[0]
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert axes.images[0].get_array()[labels.index("=1+1")].tolist() == pytest.approx([0.2, 0.2])
    assert axes.collections[0].get_offsets().tolist() == [[r, labels.index("bad")] for r in (1, 2)]


def test_a_result_is_strict_json_with_its_rule():
    updates = {1: [1.0], "1": [2.0], np.int64(5): [3.0], "far": [1e308], "e": [2.5], "bad": None}
    result = rc.aggregate(updates, rules.MultiKrum(np.int64(1)), pre=[rules.Bucketing(1)])
    summary = strict(json.dumps(result.to_dict()))
    assert summary == result.to_dict()
    assert summary["rule"] == {"name": "multi_krum", "parameters": {"f": 1, "m": None}}
    assert summary["pre"] == [{"name": "bucketing", "parameters": {"size": 1, "seed": 0}}]
    assert (len(summary["scores"]), summary["scores"]["'far'"]) == (5, None)
    assert set(summary["selected"]) < set(summary["scores"])
    assert summary["rejected"] == {"'bad'": {"kind": "missing", "reason": "sent nothing"}}
    with_a_point = rc.aggregate([[1.0]], rules.FLTrust([2.0]))
    assert with_a_point.to_dict()["rule"]["parameters"] == {"trim": 0}
