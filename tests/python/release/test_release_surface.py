"""Everything that a program written against release 0.1.0 can name is still there, and is called the same way."""

import functools
import importlib
import json
from pathlib import Path

import pytest
import release_surface
import torch

import grouped_fp8 as g8

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "surface.json").read_text())
CHECKOUT = Path(__file__).parents[3]
BUILD_VARIABLES = ("G8_CUDA", "G8_ARCHITECTURES", "G8_BUILD_DIR", "CUTLASS_DIR")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.parametrize("name", RELEASED["names"])
def test_names_and_signatures(name):
    if name.endswith(".hf"):
        pytest.importorskip("transformers")
    module = importlib.import_module(name)
    assert set(RELEASED["names"][name]) <= set(module.__all__)
    for path, old in RELEASED["signatures"][name].items():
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


@pytest.mark.parametrize("name", RELEASED["schemas"])
def test_operator_schemas(name):
    """An operator may gain arguments at the end, if they have defaults."""
    old, new = torch._C.parse_schema(RELEASED["schemas"][name]), getattr(torch.ops.grouped_fp8, name).default._schema
    assert new.is_backward_compatible_with(old)
    assert [each.name for each in new.arguments[: len(old.arguments)]] == [each.name for each in old.arguments]


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_command_flags(command):
    flags = release_surface.flags()[command]
    for flag, old in RELEASED["flags"][command].items():
        assert (flags[flag]["nargs"], flags[flag]["default"]) == (old["nargs"], old["default"]), flag
        assert set(old["choices"]) <= set(flags[flag]["choices"]), flag


@pytest.mark.parametrize("gpu", RELEASED["configs"])
def test_configuration_names(gpu):
    assert set(RELEASED["configs"][gpu]) <= set(g8.configs(gpu))


def test_environment_variables_are_still_read():
    """Most act only on a GPU or in a build, so this looks for the code that reads them."""
    patterns = ("setup.py", "python/**/*.py", "csrc/**/*.cpp", "cmake/*.cmake", "third_party/*.cmake")
    text = "".join(path.read_text() for pattern in patterns for path in CHECKOUT.glob(pattern)).replace("'", '"')
    for name in ("GROUPED_FP8_PORTABLE", "GROUPED_FP8_SM100", "GROUPED_FP8_TUNING", *BUILD_VARIABLES):
        assert f'("{name}"' in text or f"ENV{{{name}}}" in text, name
