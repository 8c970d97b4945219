"""The `bench` command's mechanics. No test here looks at how long anything took."""

import json

import pytest
import torch

from eager_iree.bench import cli, measure, results
from tests.support import ROOT
from tests.tools.support import run_command

QUICK = ["--rounds", "2"]


def test_a_run_gives_a_table_json_and_a_chart(tmp_path, capsys):
    saved, chart = tmp_path / "run.json", tmp_path / "run.png"
    assert cli.main([*QUICK, "--only", "sum 8", "--json", str(saved), "--chart", str(chart)]) == 0
    machine, (row, recorded) = results.load(saved)
    out = capsys.readouterr().out
    assert "First compile" in out and machine["processor"] in out
    assert recorded["name"] == "sum 8, with gradients"
    assert {"first_compile", "disk_hit", "torch", "iree", "error"} <= set(row)
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_a_scripts_own_ops_are_timed_and_fallbacks_are_not(tmp_path, capsys):
    script = tmp_path / "job.py"
    script.write_text(
        "import sys, torch\nx = torch.ones(3, int(sys.argv[1]))\nx + x\nx + x\nx[:, ::2] * 2\ntorch.linalg.svd(x)"
    )
    assert cli.main([*QUICK, "--warm-only", "--json", str(tmp_path / "run.json"), str(script), "5"]) == 0
    rows = {row["name"]: row for row in results.load(tmp_path / "run.json").rows}
    assert rows["add float32[3x5], float32[3x5]"]["calls"] == 2
    assert "iree" in rows["mul float32[3x3] strided"]
    assert "not timed: _linalg_svd" in capsys.readouterr().out


def test_two_runs_are_compared_by_speed_up(tmp_path, capsys):
    def timing(seconds):
        return {"median": seconds, "low": seconds, "high": seconds}

    for name, seconds in (("before", 2.0), ("after", 1.0)):
        row = {"name": "add", "group": "op", "torch": timing(1.0), "iree": timing(seconds)}
        (tmp_path / name).write_text(json.dumps({"format": 1, "machine": {}, "rows": [row]}))
    assert cli.main(["--compare", str(tmp_path / "before"), str(tmp_path / "after")]) == 0
    assert "+100%" in capsys.readouterr().out


@pytest.mark.parametrize("content", ["", "[]", '{"format": 9, "rows": []}'])
def test_a_file_that_is_no_result_is_refused(content, tmp_path, capsys):
    (tmp_path / "bad").write_text(content)
    assert cli.main(["--compare", str(tmp_path / "bad"), str(tmp_path / "bad")]) == 1
    assert str(tmp_path / "bad") in capsys.readouterr().err


def test_the_check_of_results_sees_wrong_values_and_lost_nans():
    expected = torch.tensor([4.0, float("nan"), float("inf")])
    assert measure.relative_error(expected, expected) == 0
    assert measure.relative_error(expected + 1, expected) == 0.25
    assert measure.relative_error(expected.nan_to_num(0, float("inf")), expected) == float("inf")


def test_lowerings_and_a_users_backend_side_by_side(tmp_path, capsys):
    script, saved, chart = tmp_path / "job.py", tmp_path / "run.json", tmp_path / "run.svg"
    script.write_text("import sys, torch\nassert sys.argv[1:] == ['--lowering', 'a', 'tuned']\ntorch.ones(3).relu()")
    (tmp_path / "mine.py").write_text(
        "import eager_iree\nclass Mine(eager_iree.RefBackend):\n    lowering = 'upstream'"
    )
    names = ["--lowering", "tuned", "upstream", f"{tmp_path / 'mine.py'}:Mine"]
    files = ["--json", str(saved), "--chart", str(chart)]
    assert cli.main([*QUICK, *files, *names, str(script), "--lowering", "a", "tuned"]) == 0
    (row,) = results.load(saved).rows
    assert list(row["lowerings"]) == ["tuned", "upstream", "Mine"] and row["iree"] == row["lowerings"]["tuned"]["iree"]
    assert all({"iree", "first_compile", "disk_hit", "error"} == set(own) for own in row["lowerings"].values())
    assert "First compile, upstream" in capsys.readouterr().out and "Mine" in chart.read_text()

    older = {key: value for key, value in row.items() if key != "lowerings"}
    (tmp_path / "older.json").write_text(json.dumps({"format": 1, "rows": [older]}))
    for before, line in ((tmp_path / "older.json", "relu float32[3] "), (saved, "relu float32[3] (upstream)")):
        assert cli.main(["--compare", str(before), str(saved)]) == 0
        assert line in capsys.readouterr().out


@pytest.mark.parametrize("words", [["--lowering", "stock"], ["--backend", "json:loads"], ["--iree-flag", "--no-such"]])
def test_a_bad_lowering_or_flag_is_refused(words, capsys):
    assert cli.main(words) == 1
    assert words[1].rpartition(":")[2] in capsys.readouterr().err


def test_the_benchmark_of_models_gives_json_and_a_chart(tmp_path):
    saved, chart = tmp_path / "models.json", tmp_path / "models.png"
    done = run_command("python", ROOT / "benchmarks" / "models.py", "policy", *QUICK, "--json", saved, "--chart", chart)
    assert done.returncode == 0, done.stderr
    (row,) = results.load(saved).rows
    assert {"torch", "iree", "fused"} <= set(row) and chart.read_bytes().startswith(b"\x89PNG")
