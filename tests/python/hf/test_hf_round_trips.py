"""Every family: load, save, load again, and update in place from each set of files, with the same values each time.

Each family takes one recipe in turn. With G8_EVERY_RECIPE=1, as `make test-integrations` sets, it takes them all.
"""

import copy
import os

import pytest
import torch
from hf_families import FOLDERS, tiny_model
from hf_models import safetensors

import grouped_fp8 as g8

RECIPES = ["rowwise", "blockwise", "mxfp4", "tensorwise", "mxfp8"]
pytestmark = pytest.mark.filterwarnings("ignore:grouped_fp8.hf.*(vLLM|SGLang)")


def state_of(model):
    return {
        key: each.view(torch.uint8) if each.element_size() == 1 else each for key, each in model.state_dict().items()
    }


def assert_same_state(model, expected):
    state, expected = state_of(model), state_of(expected)
    assert state.keys() == expected.keys()
    assert not [key for key, tensor in state.items() if not torch.equal(tensor, expected[key])]


def load(folder, recipe=None):
    model, report = g8.hf.from_pretrained(folder, recipe, output_loading_info=True)
    assert not any(report.values())
    return model


def assert_updates(model, folder, expected):
    for parameter in model.parameters():
        parameter.zero_()
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    report = model.load_state_dict(safetensors.load_file(folder / "model.safetensors"), strict=False)
    assert not report.unexpected_keys and set(report.missing_keys) <= set(model.all_tied_weights_keys)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert_same_state(model, expected)


def assert_transformers_alone_takes_all_or_raises(kind, folder):
    try:
        report = kind.from_pretrained(folder, output_loading_info=True)[1]
    except Exception:  # of whatever kind the release has for a format that it cannot read
        return
    assert not [key for keys in report.values() for key in keys if "experts" in str(key)]


def test_the_search_finds_them():
    assert len(FOLDERS) >= 55


@pytest.mark.parametrize("family", FOLDERS)
@torch.no_grad()
def test_round_trip(family, tmp_path):
    plain = tiny_model(family)
    plain.save_pretrained(tmp_path / "plain")
    for recipe in RECIPES if os.environ.get("G8_EVERY_RECIPE") else [RECIPES[FOLDERS.index(family) % len(RECIPES)]]:
        expected, loaded = copy.deepcopy(plain), load(tmp_path / "plain", recipe)
        g8.hf.enable(expected, recipe, freeze=True)
        assert_same_state(loaded, expected)
        loaded.save_pretrained(tmp_path / recipe)
        assert_transformers_alone_takes_all_or_raises(type(plain), tmp_path / recipe)
        again = load(tmp_path / recipe)
        assert_same_state(again, expected)
        assert_updates(loaded, tmp_path / recipe, expected)
        assert_updates(again, tmp_path / "plain", expected)
