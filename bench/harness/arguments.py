"""The command line."""

import argparse
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from .layers import Layer, parse_layer
from .machine import require_kernels
from .records import default_path


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


class Parser(argparse.ArgumentParser):
    """With `output`, the end of the default file's name, it has --output."""

    def __init__(self, command: str, description: str | None, output: str | None = None) -> None:
        super().__init__(prog=f"python -m {command}", description=description)
        self._output, self._guards_output = output, False
        if output:
            self.add_argument("--output", type=Path, help=f"default: bench/results/<GPU>{output}")

    def add_flag(self, flag: str, help: str) -> None:
        self.add_argument(flag, action="store_true", help=help)

    def add_count(self, flag: str, default: int | None, help: str) -> None:
        self.add_argument(flag, type=positive, default=default, help=f"{help}; default: {default}" if default else help)

    def add_names(self, flag: str, choices: Collection[str], **options: Any) -> None:
        """Some of `choices`, and by default all."""
        self.add_argument(flag, nargs="+", choices=choices, **{"default": list(choices), **options})

    def add_layers(self, known: Mapping[str, Layer], letters: str, *gates: str, **options: Any) -> None:
        help = f"{', '.join(known)}; or NAME={letters}" + "".join(f", then ,{gate} for that gate" for gate in gates)
        parse = partial(parse_layer, known, letters, gates=gates)
        self.add_argument("--layers", nargs="+", type=parse, metavar="LAYER", help=help, **options)

    def add_only_ours(self, needs_output: bool = True) -> None:
        self.add_flag("--only-ours", "no peers, as for comparing two builds")
        self._guards_output = needs_output

    def parse_for_gpu(self) -> argparse.Namespace:
        """Exits if there is no GPU with our kernels. It fills in --output, and makes that file's folder."""
        arguments = self.parse_args()
        if self._guards_output and arguments.only_ours and not arguments.output:
            self.error("--only-ours needs --output, so that it does not replace the saved race")
        require_kernels()
        if self._output:
            arguments.output = arguments.output or default_path(self._output)
        if output := getattr(arguments, "output", None):
            output.parent.mkdir(parents=True, exist_ok=True)
        return arguments
