"""Lists what a program can name in the imported grouped_fp8: callables, operators, flags and configurations."""

import argparse
import contextlib
import importlib
import inspect
from unittest import mock

import torch

import grouped_fp8 as g8
import grouped_fp8.__main__


def parameters(function):
    """Each parameter's name, kind and default."""
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in found]


def signatures(module):
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) and value.__module__.startswith("torch."):
            continue  # torch's own, passed on
        if callable(value):
            found[name] = parameters(value)
        for member, method in vars(value).items() if inspect.isclass(value) else ():
            if inspect.isfunction(method) and not member.startswith("_"):
                found[f"{name}.{member}"] = parameters(method)
    return found


def schemas():
    names = [name.split("::") for name in torch._C._dispatch_get_all_op_names()]
    public = sorted(name for space, name in names if space == "grouped_fp8" and not name.startswith("_"))
    return {name: str(getattr(torch.ops.grouped_fp8, name).default._schema) for name in public}


def flags():
    """For each command and flag, how many values it takes, its default and its choices."""
    spy = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with spy as parse_args, contextlib.suppress(SystemExit):
        grouped_fp8.__main__.main([])
    (commands,) = parse_args.call_args.args[0]._subparsers._group_actions
    return {
        command: {
            flag: {"nargs": action.nargs, "default": str(action.default), "choices": list(action.choices or ())}
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for command, parser in commands.choices.items()
    }


def surface(module_names):
    modules = [importlib.import_module(name) for name in module_names]
    return {
        "names": {module.__name__: list(module.__all__) for module in modules},
        "signatures": {module.__name__: signatures(module) for module in modules},
        "schemas": schemas(),
        "flags": flags(),
        "configs": {gpu: g8.configs(gpu) for gpu in ("H100", "H200", "B200")},
    }
