"""Tokens a second of whole models in vLLM and SGLang, with our backend and with their own: python -m bench.engine"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grouped_fp8 import RecipeName
from grouped_fp8.vllm import BACKEND

from ..problems import HERE, require_kernels
from . import report
from .loads import LOADS, Setup
from .models import model_for
from .process import Engine, EngineError

_BACKENDS = {"default": "auto", "ours": BACKEND}
# On Hopper, SGLang has no backend of its own for MXFP8.
_RECIPES: dict[str, tuple[RecipeName, ...]] = {
    "vllm": ("rowwise", "blockwise", "mxfp8", "mxfp4"),
    "sglang": ("rowwise", "blockwise", "mxfp4"),
}
_CASES = {f"{engine}-{recipe}": (engine, recipe) for engine, recipes in _RECIPES.items() for recipe in recipes}
_MIN_CORRELATION = 0.97  # of the two engines' log-probabilities
_REHEARSED_LAYERS = 2


def _parse() -> argparse.Namespace:
    installed = [case for case, (engine, _) in _CASES.items() if find_spec(engine)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=installed, help="default: the installed engines'")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, help="fewer than the model's, for a GPU that cannot hold it twice")
    parser.add_argument("--compile", action="store_true", help="as each engine does by default, on its own torch")
    parser.add_argument("--sglang-attention", default="triton", help="fa3, its default, needs its own torch")
    parser.add_argument("--warm", action="store_true", help="skip the rehearsal, which fills the kernel caches")
    parser.add_argument("--patience", type=float, default=900, help="seconds that an engine may take to start")
    parser.add_argument("--output", type=Path, default=HERE / "results" / "h100-engine.json")
    arguments = parser.parse_args()
    if not arguments.cases or not set(arguments.cases) <= set(installed):
        parser.error(f"a case needs its engine to be installed, and these have theirs: {installed}")
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    arguments.cases = list(dict.fromkeys(arguments.cases))
    return arguments


class Races:
    """Two whole models fill the GPU, so the cases run in turn. Each pair imports while the one before it runs."""

    def __init__(self, arguments: argparse.Namespace, stack: ExitStack) -> None:
        self._arguments, self._stack, self._start = arguments, stack, time.monotonic()
        self._root = Path(tempfile.mkdtemp(prefix="bench-engine-"))  # kept, for the engines' logs

    def _say(self, text: str) -> None:
        print(f"{time.monotonic() - self._start:4.0f} s  {text}", file=sys.stderr, flush=True)

    def _launch(self, case: str, role: str, backend: str, layers: int | None) -> Engine:
        arguments, folder = self._arguments, self._root / f"{case}-{role}"
        name, recipe = _CASES[case]
        setup = Setup(name, backend, model_for(recipe, layers), folder, arguments.compile, arguments.sglang_attention)
        engine = Engine(setup, [LOADS[load] for load in arguments.loads])
        self._stack.callback(engine.stop)
        return engine

    def pair(self, case: str) -> dict[str, Engine]:
        return {role: self._launch(case, role, name, self._arguments.layers) for role, name in _BACKENDS.items()}

    def rehearse(self) -> dict[str, str]:
        """Small models compile the engines' kernels, all at once. Returns the cases that failed, and why."""
        engines = {case: self._launch(case, "rehearsal", "auto", _REHEARSED_LAYERS) for case in self._arguments.cases}
        deadline, failures = time.monotonic() + self._arguments.patience, {}
        for engine in engines.values():
            engine.begin()
        for case, engine in engines.items():
            try:
                self._say(f"{case} has compiled {engine.greeting(deadline).experts}")
            except EngineError as error:
                failures[case] = str(error)
            engine.stop()
        return failures

    def race(self, case: str, pair: dict[str, Engine]) -> dict[str, Any]:
        arguments = self._arguments
        for engine in pair.values():
            engine.begin()
        deadline = time.monotonic() + arguments.patience
        default, ours = (engine.greeting(deadline) for engine in pair.values())
        correlation = statistics.correlation(default.log_probabilities, ours.log_probabilities)
        if not correlation > _MIN_CORRELATION or default.experts == ours.experts:
            raise EngineError(
                f"the log-probabilities of {ours.experts} and {default.experts} correlate {correlation:.4f}; two "
                f"different backends must reach {_MIN_CORRELATION}"
            )
        self._say(f"{case} has started")
        loads: dict[str, dict[str, list[float]]] = {load: {role: [] for role in pair} for load in arguments.loads}
        for _ in range(arguments.rounds):
            for load, rounds in loads.items():
                for role, engine in pair.items():
                    rounds[role].append(round(engine.tokens_per_second(LOADS[load], arguments.patience), 1))
        self._say(f"{case} is measured")
        return {"default_experts": default.experts, "correlation": correlation, "loads": loads}


def _describe(case: str, layers: int | None) -> dict[str, Any]:
    engine, recipe = _CASES[case]
    model = model_for(recipe, layers)
    return {"engine": engine, "recipe": recipe, "model": model.name, "layers": model.layers}


def main() -> None:
    arguments = _parse()
    require_kernels()
    cases, engines = arguments.cases, {_CASES[case][0] for case in arguments.cases}
    results: dict[str, Any] = {"heading": report.heading(engines, arguments.compile, arguments.sglang_attention)}
    results["races"] = []
    with ExitStack() as stack:
        races = Races(arguments, stack)
        pairs = [races.pair(cases[0])]
        failures = {} if arguments.warm else races.rehearse()
        for index, case in enumerate(cases):
            pairs += map(races.pair, cases[index + 1 : index + 2])
            try:
                outcome = {"failure": failures[case]} if case in failures else races.race(case, pairs[index])
            except EngineError as error:
                outcome = {"failure": str(error)}
            results["races"].append(_describe(case, arguments.layers) | outcome)
            text = report.write(results, arguments.output)
            for engine in pairs[index].values():
                engine.stop()
    print(text)
    sys.exit(any("failure" in race for race in results["races"]))


if __name__ == "__main__":
    main()
