"""What `bench` does with bad files, paths and names. Nothing here is measured."""

import io
import json
import sys

import pytest

from eager_iree.bench import chart, cli, report, results

TIMING = {"median": 2e-6, "low": 1e-6, "high": 3e-6}
ROW = {"name": "add", "group": "tiny", "error": 0.0, "torch": TIMING, "iree": TIMING}
GOOD = {"format": 1, "machine": {"processor": "Zen", "threads": 2}, "rows": [ROW]}
ABSENT = object()


@pytest.fixture(autouse=True)
def _no_work(monkeypatch, tmp_path):
    monkeypatch.setattr(cli, "measure", lambda *args: pytest.fail("it began to measure"))
    monkeypatch.chdir(tmp_path)


def _compare(tmp_path, content):
    (tmp_path / "run.json").write_bytes(content)
    return cli.main(["--compare", "run.json", "run.json"])


@pytest.mark.parametrize(
    "path",
    [("format",), ("rows",), ("rows", 0), ("rows", 0, "name")]
    + [("rows", 0, side, *field) for side in ("torch", "iree") for field in ((), ("median",))],
    ids=str,
)
def test_a_bad_field_is_refused(path, tmp_path, capsys):
    wrong = [None, True, 0, -1, float("nan"), float("inf"), 10**400, 1e-320, [1], {}]
    for value in wrong + ([] if path[-1] == "name" else ["1"]) + ([] if path[-1] == 0 else [ABSENT]):
        holder = content = json.loads(json.dumps(GOOD))
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = value
        if value is ABSENT:
            del holder[path[-1]]
        assert _compare(tmp_path, json.dumps(content).encode()) == 1, value
        assert capsys.readouterr().err.startswith("error: run.json ")


@pytest.mark.parametrize(
    "content",
    [b"\xff\xfe\x00", b"\x89PNG", b"[" * 100_000]
    + [json.dumps(GOOD | change).encode() for change in ({"rows": [ROW, ROW]}, {"machine": {"threads": "2"}})],
    ids=["cut short", "binary", "deep", "a name twice", "machine"],
)
def test_other_bad_files_are_refused(content, tmp_path, capsys):
    assert _compare(tmp_path, content) == 1
    assert "not a benchmark results file" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_may_have_been_saved_again_by_an_editor(encoding, tmp_path, capsys):
    text = json.dumps(GOOD | {"rows": [ROW | {"name": "4×64"}]}, indent=1, ensure_ascii=False)
    assert _compare(tmp_path, text.replace("\n", "\r\n").encode(encoding)) == 0
    assert "| 4×64 " in capsys.readouterr().out


def test_tables_are_spelled_in_ascii_where_nothing_else_can_be_printed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert _compare(tmp_path, json.dumps(GOOD | {"rows": [ROW | {"name": "é"}]}).encode()) == 0
    print(report.table(GOOD["machine"], [ROW]))
    out = sys.stdout.buffer.getvalue().decode()
    assert "| \\xe9 " in out and "2 us +-50%" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--json", "."], "cannot write ."),
        (["--json", "absent/run.json"], "its directory does not exist"),
        (["--json", "x" * 300], "too long"),
        (["--json", "job.py", "job.py"], "also the script"),
        (["--json", "a.png", "--chart", "a.png"], "also the JSON file"),
        (["--chart", "."], "cannot write ."),
        (["--json", "run.json", "--chart", "c.xyz"], "'.xyz'"),
        (["--compare", "absent", "absent"], "cannot read absent"),
        (["--device", "tpu", "job.py"], "unknown device"),
        (["absent.py"], "there is no file"),
    ],
)
def test_a_bad_path_is_refused_before_any_work(arguments, message, tmp_path, capsys):
    (tmp_path / "job.py").write_text("open('ran', 'w')")
    assert cli.main(arguments) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["job.py"]


def test_a_chart_without_matplotlib_is_refused_before_any_work(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert cli.main(["--chart", "c.png"]) == 1
    assert "pip install matplotlib" in capsys.readouterr().err


def test_names_stay_text():
    rows = [ROW | {"name": name} for name in (r"$\nope{$ <b>", "a|b\n\x1b[2J\ud800")]
    run = results.Results({}, rows)
    assert r"| a\|b\n\x1b[2J\ud800 " in report.comparison(run, run)
    assert rb"$\nope{$ &lt;b&gt;" in chart.draw(rows, {"iree": "ours"}, "$^$", "svg")


def test_the_summary_covers_every_row():
    slow = ROW | {"iree": TIMING | {"median": 8e-6}}
    assert "all 2 rows: mean speed-up 0.50, lowest 0.25" in report.summary([slow, ROW | {"group": "op"}])
