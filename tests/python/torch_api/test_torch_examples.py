"""The examples learn, their readers refuse bad files, and the benchmarks run and can fail."""

import dataclasses
import gzip
import importlib.util
import json
import math
import sys

import performance_page
import pytest
import torch
import twins  # noqa: F401

import embtier

import common  # isort: skip  (twins puts the examples and benchmarks on the path)

CLICK = "\t".join(["1", "", "-2", *["3"] * 11, "", *["68fd1e64"] * 25])


@pytest.fixture
def run(monkeypatch, capsys):
    def run(main, *arguments):
        monkeypatch.setattr(sys, "argv", ["program", *map(str, arguments)])
        main()
        return capsys.readouterr().out

    return run


def test_two_towers_reach_the_auc_of_smoothed_means_and_resume(data, run, tmp_path):
    main = importlib.import_module("two_tower").main
    arguments = data / "movietweetings_100k_ratings.dat", "--checkpoints", tmp_path
    output = run(main, *arguments)
    assert output.startswith("100000 ratings") and float(output.split()[-1]) >= 0.761
    assert run(main, *arguments) == output


@pytest.mark.parametrize("name", ["dlrm", "deepfm"])
def test_click_models_learn(data, run, name):
    output = run(importlib.import_module(name).main, data / "criteo_8k_train.tsv")
    assert float(output.split()[-1]) > 0.65


def test_auc_counts_a_tie_as_half():
    labels, scores = torch.tensor([0, 1, 0, 1, 1]), torch.tensor([0.1, 0.5, 0.5, 0.9, 0.0])
    assert common.auc(labels, scores) == pytest.approx((1.5 + 2 + 0) / 6)


def test_readers_give_the_right_values_from_a_windows_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(f"\ufeff{CLICK}\r\n\r\n0{CLICK[1:-8]}".encode())
    ((labels, counts, keys),) = common.read_criteo(path, 8)
    assert labels.tolist() == [1, 0]
    assert counts[0].tolist() == pytest.approx([0, 0] + [math.log(4)] * 11)
    assert len(keys.unique()) == 27 and torch.equal(keys[0, :-1], keys[1, :-1])
    path.write_bytes(b"\xef\xbb\xbf1::0104257::7::20\r\n\r\n2::5::8::10\r\n3::5::0::10")
    assert [each.tolist() for each in common.read_ratings(path)] == [
        [2, 3, 1],
        [5, 5, 104257],
        [1, 0, 0],
    ]


@pytest.mark.parametrize(
    "name, content, words",
    [
        ("dlrm", None, "No such file"),
        ("dlrm", b"\n", "empty"),
        ("dlrm", gzip.compress(b"x", mtime=0), "unpack"),
        ("dlrm", f"{CLICK}\n{CLICK[:20]}".encode(), ":2: expected 40 columns"),
        ("deepfm", f"2{CLICK[1:]}".encode(), ":1: the label is 2"),
        ("deepfm", CLICK.replace("-2", "1,5").encode(), ":1: column 3 is '1,5'"),
        ("two_tower", b"1,2,3,4", ":1: expected user::movie"),
        ("two_tower", b"1::2::3::4\n1::2::11::4", ":2: the rating is 11"),
        ("two_tower", b"1::2::3::4", "too few"),
    ],
)
def test_a_bad_file_gets_a_clear_error(run, tmp_path, name, content, words):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(SystemExit, match=words):
        run(importlib.import_module(name).main, tmp_path / "file")


@pytest.mark.parametrize("name", ["torch_train", "fbgemm_train"])
def test_a_comparison_runs_and_notices_a_wrong_result(run, monkeypatch, name):
    # Not importorskip: the benchmark must be the first to import FBGEMM.
    if name == "fbgemm_train" and not importlib.util.find_spec("fbgemm_gpu"):
        pytest.skip("fbgemm-gpu-cpu is not installed")
    match = importlib.import_module("match")
    monkeypatch.setattr(match, "keep_freed_memory", lambda: None)
    case = dataclasses.replace(importlib.import_module(name).CASE, shapes=[match.Shape(8, 2, 3)])
    arguments = "--keys", 2600, "--rounds", 1, "--threads", 1, "--json"
    (result,) = json.loads(run(lambda: match.main(case, ""), *arguments))["cases"]
    (only,) = result["runs"]
    assert result["ratio"] == pytest.approx(only["peer_ms"] / only["embtier_ms"])
    wrong = dataclasses.replace(case, optimizer=embtier.SGD(lr=0.01))
    with pytest.raises(SystemExit, match="differ by"):
        run(lambda: match.main(wrong, ""), *arguments)


def test_the_small_calls_fill_their_table_and_notice_a_wrong_row(run, monkeypatch, tmp_path):
    bench = importlib.import_module("small_calls")
    monkeypatch.setattr(bench, "keep_freed_memory", lambda: None)
    monkeypatch.setattr("time.sleep", lambda _: None)
    flags = "--keys", 260, "--rounds", 1, "--calls", 2, "--threads", 1, "--dir", tmp_path, "--json"
    result = json.loads(run(bench.main, *flags))
    _, *rows = performance_page.small_calls({"small-calls": {"": result}})
    assert len(rows) == 11 and not list(tmp_path.iterdir())
    for *_, ours, theirs, ratio in rows:
        ours, theirs, ratio = (float(cell.replace(",", "")) for cell in (ours, theirs, ratio))
        assert ratio == pytest.approx(theirs / ours, rel=0.02)
    load = bench.table_of
    monkeypatch.setattr(bench, "table_of", lambda store, name, rows: load(store, name, rows + 1))
    with pytest.raises(SystemExit, match="differ by"):
        run(bench.main, *flags)


def test_the_big_table_benchmark_runs_and_leaves_no_file(run, tmp_path):
    arguments = "--size", "24MiB", "--dram", "12MiB", "--steps", 3, "--dir", tmp_path, "--json"
    result = json.loads(run(importlib.import_module("big_table").main, *arguments))
    assert result["table_bytes"] == 24 << 20 and result["ssd_rows_read"] > 0
    assert not any(tmp_path.iterdir())
