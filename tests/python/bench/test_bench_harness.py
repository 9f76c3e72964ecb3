"""What the benchmarks share, as far as it needs no GPU."""

import argparse
import shutil
import sys

import pytest
import torch
from bench import report
from bench.harness import RESULTS, Contender, Layer, Parser, attempt_each, medians
from bench.harness.layers import parse_layer
from bench.harness.trainers import Run, check_run

SERVED, TRAINED = "G,TOP_K,H,I", "T,H,I,G,TOP_K"


def write_report(monkeypatch, path):
    monkeypatch.setattr(sys, "argv", ["", str(path)])
    report.main()


@pytest.mark.parametrize("name", sorted(path.name for path in RESULTS.glob("*.json")))
def test_a_saved_record_gives_its_saved_report(name, tmp_path, monkeypatch):
    shutil.copy(RESULTS / name, tmp_path)
    write_report(monkeypatch, tmp_path / name)
    assert (tmp_path / name).with_suffix(".md").read_text() == (RESULTS / name).with_suffix(".md").read_text()
    assert (tmp_path / name).with_suffix(".png").exists() >= (RESULTS / name).with_suffix(".png").exists()


@pytest.mark.parametrize(("text", "fault"), [("{", "cannot read"), ("[]", "not a benchmark's"), ("{}", "has one of")])
def test_a_file_that_is_no_record(text, fault, tmp_path, monkeypatch, capsys):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(SystemExit) as stop:
        write_report(monkeypatch, tmp_path / "run.json")
    assert fault in f"{stop.value} {capsys.readouterr().err}" and not (tmp_path / "run.md").exists()


def test_a_layers_sizes_follow_the_letters():
    assert parse_layer({}, SERVED, "a=8,2,128,64,gpt_oss", ("gpt_oss",)) == Layer("a", 8, 2, 128, 64, "gpt_oss")
    assert parse_layer({}, TRAINED, "a=96,128,64,8,2") == Layer("a", 8, 2, 128, 64, "swiglu", tokens=96)


@pytest.mark.parametrize(
    ("letters", "text"),
    [
        *((SERVED, text) for text in ("qwen", "a=8,2,128", "a=8,0,128,64", "a=2,8,128,64", "a=8,2,128,64,relu")),
        *((TRAINED, text) for text in ("a=64,128,64,8", "a=64,128,0,8,2", "a=64,128,64,2,8", "a=64,128,64,8,2,1")),
    ],
)
def test_bad_layers(letters, text):
    with pytest.raises(argparse.ArgumentTypeError, match=text):
        parse_layer({}, letters, text, ("gpt_oss",))


@pytest.mark.parametrize(("words", "fault"), [("--only-ours", "needs --output"), ("--steps 0", "must be a positive")])
def test_bad_arguments(words, fault, monkeypatch, capsys):
    parser = Parser("bench", None, output=".json")
    parser.add_only_ours()
    parser.add_count("--steps", 3, "")
    monkeypatch.setattr(sys, "argv", ["", *words.split()])
    with pytest.raises(SystemExit):
        parser.parse_for_gpu()
    assert fault in capsys.readouterr().err


def test_a_wrong_peer_is_left_out_and_ours_raises():
    def step(contender):
        return contender.check("result", contender.build(torch.ones(4)), torch.ones(4))

    right, wrong = (Contender("peer", lambda x, by=by: x * by, 0.05, variant=str(by)) for by in (1.04, 1.06))
    ours, left_out = Contender("ours", lambda x: x * torch.nan, 0.05, is_ours=True), {}
    assert attempt_each([wrong, right], step, left_out) == {right: 0.04}
    assert list(left_out) == ["peer (1.06)"] and "relative error is 0.06" in left_out["peer (1.06)"]
    with pytest.raises(RuntimeError, match="ours's result is wrong"):
        attempt_each([ours], step, left_out)
    assert attempt_each([ours], step, left_out, ours_raise=False) == {} and "ours" in left_out


def test_contenders_take_turns_and_warm_rounds_do_not_count():
    times = iter([100, 200, 100, 200, 1, 30, 9, 10, 2, 20])
    assert medians(lambda work: work(), dict.fromkeys("ab", times.__next__), rounds=3, warm=2) == {"a": 2, "b": 20}


@pytest.mark.parametrize(("run", "fault"), [(Run(1, 1, 2.03, 1), "loss"), (Run(1, 1, 2, 1.04), "gradient_norm")])
def test_a_trainer_must_follow_the_first(run, fault):
    runs = {"first": Run(1, 1, 2, 1), "near": Run(9, 9, 2.01, 1.02), "far": run}
    check_run(runs, "near")
    with pytest.raises(SystemExit, match=f"far's {fault} is"):
        check_run(runs, "far")
