"""Writes a run's tables and plot again, beside its JSON record. Needs no GPU."""

from importlib import import_module
from pathlib import Path

from .harness import Parser, load

# The field that holds each benchmark's rows, and the module with its report.
_MODULES = {"gemm": "gemm.report", "serving": "serving.report", "steps": "training_layer.report"}
_MODULES |= {"training": "training", "races": "engine.report"}


def main() -> None:
    parser = Parser("bench.report", __doc__)
    parser.add_argument("record", type=Path, help="the run's JSON file")
    record = load(path := parser.parse_args().record)
    if not (field := next((field for field in _MODULES if field in record), None)):
        parser.error(f"a benchmark's record has one of {list(_MODULES)}, and {path} has {list(record)}")
    print(import_module(f"bench.{_MODULES[field]}").REPORT.write(record, path))


if __name__ == "__main__":
    main()
