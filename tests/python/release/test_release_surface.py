"""Everything that a program written against a release can name is still there, and is called the same way."""

import functools
import importlib
import json
from pathlib import Path

import pytest
import release_surface
import torch
from release_checks import FIXTURES, RELEASES

import grouped_fp8 as g8

SURFACES = {release: json.loads((FIXTURES / release / "surface.json").read_text()) for release in RELEASES}
NEEDS = {"grouped_fp8.hf": "transformers", "grouped_fp8.torchtitan": "torchtitan"}
CHECKOUT = Path(__file__).parents[3]
BUILD_VARIABLES = ("G8_CUDA", "G8_ARCHITECTURES", "G8_BUILD_DIR", "CUTLASS_DIR")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def each_released(kind):
    cases = [(release, name) for release, surface in SURFACES.items() for name in surface[kind]]
    return pytest.mark.parametrize(("release", "name"), cases)


@each_released("names")
def test_names_and_signatures(release, name):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    module = importlib.import_module(name)
    assert set(SURFACES[release]["names"][name]) <= set(module.__all__)
    for path, old in SURFACES[release]["signatures"][name].items():
        new = release_surface.parameters(functools.reduce(getattr, path.split("."), module))
        places = {parameter: place for place, (parameter, _, _) in enumerate(new)}
        for place, (parameter, kind, default) in enumerate(old):
            assert parameter in places, f"{path} lost {parameter}"
            _, new_kind, new_default = new[places.pop(parameter)]
            assert new_kind in (kind, "POSITIONAL_OR_KEYWORD"), (path, parameter)
            assert kind not in POSITIONAL or new[place][0] == parameter, f"{path} moved {parameter}"
            assert default in (None, new_default), f"{path} changed the default of {parameter}"
        for parameter, kind, default in (new[place] for place in places.values()):
            assert default is not None or kind.startswith("VAR_"), f"{path} now requires {parameter}"


@each_released("schemas")
def test_operator_schemas(release, name):
    """An operator may gain arguments at the end, if they have defaults."""
    old = torch._C.parse_schema(SURFACES[release]["schemas"][name])
    new = getattr(torch.ops.grouped_fp8, name).default._schema
    assert new.is_backward_compatible_with(old)
    assert [each.name for each in new.arguments[: len(old.arguments)]] == [each.name for each in old.arguments]


@each_released("flags")
def test_command_flags(release, name):
    flags = release_surface.flags()[name]
    for flag, old in SURFACES[release]["flags"][name].items():
        assert (flags[flag]["nargs"], flags[flag]["default"]) == (old["nargs"], old["default"]), flag
        assert set(old["choices"]) <= set(flags[flag]["choices"]), flag


@each_released("configs")
def test_configuration_names(release, name):
    assert set(SURFACES[release]["configs"][name]) <= set(g8.configs(name))


def test_environment_variables_are_still_read():
    """Most act only on a GPU or in a build, so this looks for the code that reads them."""
    patterns = ("setup.py", "python/**/*.py", "csrc/**/*.cpp", "cmake/*.cmake", "third_party/*.cmake")
    text = "".join(path.read_text() for pattern in patterns for path in CHECKOUT.glob(pattern)).replace("'", '"')
    for name in ("GROUPED_FP8_PORTABLE", "GROUPED_FP8_SM100", "GROUPED_FP8_TUNING", *BUILD_VARIABLES):
        assert f'("{name}"' in text or f"ENV{{{name}}}" in text, name
