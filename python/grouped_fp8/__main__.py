"""The command line: python -m grouped_fp8 COMMAND."""

import argparse
import io
import sys

from ._tools import check, demo, info, roofline, tune

_COMMANDS = {"info": info, "demo": demo, "check": check, "tune": tune, "roofline": roofline}


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m grouped_fp8")
    commands = parser.add_subparsers(required=True, metavar="command", dest="command")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        if hasattr(module, "add_options"):
            module.add_options(command)
    arguments = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a shape's name may not fit the terminal's encoding
    try:
        _COMMANDS[arguments.command].run(arguments)
    except (ValueError, OSError) as error:
        sys.exit(f"{arguments.command}: {error}")


if __name__ == "__main__":
    main()
