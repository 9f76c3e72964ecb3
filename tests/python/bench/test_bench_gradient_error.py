"""The measure of the layer's gradient errors, on generated tensors."""

import json
import sys

import pytest
import torch
from bench import gradient_error


def tensors():
    scores, ids = torch.randn(48, 4).softmax(-1).topk(2)
    plain = {"x": torch.randn(48, 128), "up": torch.randn(4, 128, 128) / 11, "down": torch.randn(4, 128, 64) / 8}
    plain["dy"] = torch.randn(48, 128).index_fill(0, torch.tensor(47), 0)
    return {"ids": ids, "scores": scores, **{name: value.bfloat16() for name, value in plain.items()}}


def test_a_lost_small_token_shows_only_in_the_worst_token():
    layer = tensors()
    layer["dy"][3] *= 2**-12
    exact = gradient_error.exact_gradients(layer)
    errors = gradient_error.relative_errors(
        (exact[0].index_fill(0, torch.tensor(3), 0), *exact[1:3], exact[3] * 1.01), exact
    )
    assert errors.pop("x") < 1e-3
    assert {name: error for name, error in errors.items() if error} == {"router": 0.01, "x, worst token": 1}


def test_lost_small_rows_show_only_in_the_worst_rows():
    exact = gradient_error.exact_gradients(tensors())
    exact[2][:, :3] *= 2**-12
    found = (*exact[:2], exact[2].index_fill(1, torch.arange(3), 0), exact[3])
    errors = gradient_error.relative_errors(found, exact)
    assert errors["w_down"] < 1e-3 and errors["w_down, rows"] == 1


def test_a_run_from_kept_tensors_against_another(tmp_path, monkeypatch, capsys):
    for layer in (0, 5):
        torch.save(tensors(), tmp_path / f"layer-{layer}.pt")

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["", "--tensors", str(tmp_path), "--recipes", "rowwise", *map(str, options)])
        gradient_error.main()

    run("--layers", 0, 5, "--output", tmp_path / "run.json")
    errors = json.loads((tmp_path / "run.json").read_bytes())["errors"]["rowwise"]
    assert all(0.03 < error < 0.09 for name in ("x", "w_up", "w_down", "router") for error in errors[name])
    run("--layers", 5, "--against", tmp_path / "run.json")
    assert capsys.readouterr().out.count("(1.00x, 1.00x)") == len(errors)
    with pytest.raises(SystemExit):
        run("--layers", 1, "--against", tmp_path / "run.json")
