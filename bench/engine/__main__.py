"""Tokens a second of whole models in vLLM and SGLang, with our backend and with their own."""

import argparse
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from grouped_fp8 import RecipeName
from grouped_fp8.vllm import BACKEND

from ..harness import Parser, Record, describe_run, is_installed, save, take_turns
from .loads import LOADS, Setup
from .models import model_for
from .process import Engine, EngineError
from .report import REPORT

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
    installed = [case for case, (engine, _) in _CASES.items() if is_installed(engine)]
    parser = Parser("bench.engine", __doc__, output="-engine.json")
    parser.add_names("--cases", _CASES, default=installed, help="default: the installed engines'")
    parser.add_names("--loads", LOADS)
    parser.add_count("--rounds", 5, "in which the engines take turns")
    parser.add_count("--layers", None, "fewer than the model's, for a GPU that cannot hold it twice")
    parser.add_flag("--compile", "as each engine does by default, on its own torch")
    parser.add_argument("--sglang-attention", default="fa3", help="default: fa3, as SGLang's is on Hopper")
    parser.add_flag("--warm", "skip the rehearsal, which fills the kernel caches")
    parser.add_argument("--patience", type=float, default=900, help="seconds that an engine may take to start")
    arguments = parser.parse_for_gpu()
    if not arguments.cases or not set(arguments.cases) <= set(installed):
        parser.error(f"a case needs its engine to be installed, and these have theirs: {installed}")
    arguments.cases = list(dict.fromkeys(arguments.cases))
    return arguments


class Races:
    """Two whole models fill the GPU, so the cases run in turn. All the engines import at once, beforehand."""

    def __init__(self, arguments: argparse.Namespace, stack: ExitStack) -> None:
        self._arguments, self._stack, self._start = arguments, stack, time.monotonic()
        self._root = Path(tempfile.mkdtemp(prefix="bench-engine-"))  # kept, for the engines' logs
        self._engines: list[Engine] = []

    def _say(self, text: str) -> None:
        print(f"{time.monotonic() - self._start:4.0f} s  {text}", file=sys.stderr, flush=True)

    def _launch(self, case: str, role: str, backend: str, layers: int | None) -> Engine:
        arguments, folder = self._arguments, self._root / f"{case}-{role}"
        name, recipe = _CASES[case]
        setup = Setup(name, backend, model_for(recipe, layers), folder, arguments.compile, arguments.sglang_attention)
        engine = Engine(setup, [LOADS[load] for load in arguments.loads])
        self._stack.callback(engine.stop)
        self._engines.append(engine)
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
        for engine in self._engines:  # so that no import takes the host's time from these two
            engine.wait_for_imports(deadline)
        self._say(f"{case} has started")
        timers = {role: partial(engine.tokens_per_second, patience=arguments.patience) for role, engine in pair.items()}
        turns = {(load, role): partial(timers[role], LOADS[load]) for load in arguments.loads for role in pair}
        rates = take_turns(turns, arguments.rounds)
        loads = {load: {role: [round(rate, 1) for rate in rates[load, role]] for role in pair} for load, _ in turns}
        self._say(f"{case} is measured")
        return {"default_experts": default.experts, "correlation": correlation, "loads": loads}


def _heading(arguments: argparse.Namespace) -> str:
    engines = dict.fromkeys(_CASES[case][0] for case in arguments.cases)
    text = f"{describe_run(*engines)}\n\nThe weights are random, and BF16 outside the experts. "
    if arguments.compile:
        text += "Compilation is at each engine's default."
    else:
        text += "Nothing is compiled. Decoding runs in CUDA graphs, and prefill runs eagerly."
    return text + (f" SGLang's attention backend is `{arguments.sglang_attention}`." if "sglang" in engines else "")


def main() -> None:
    arguments = _parse()
    cases = arguments.cases
    record: Record = {"heading": _heading(arguments), "races": []}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the engines are stopped too
    with ExitStack() as stack:
        races = Races(arguments, stack)
        pairs = {case: races.pair(case) for case in cases}
        failures = {} if arguments.warm else races.rehearse()
        for case, pair in pairs.items():
            try:
                outcome = {"failure": failures[case]} if case in failures else races.race(case, pair)
            except EngineError as error:
                outcome = {"failure": str(error)}
            model = model_for(_CASES[case][1], arguments.layers)
            described = {"engine": _CASES[case][0], "recipe": model.recipe, "model": model.name, "layers": model.layers}
            record["races"].append(described | outcome)
            save(record, arguments.output)
            text = REPORT.write(record, arguments.output)
            for engine in pair.values():
                engine.stop()
    print(text)
    sys.exit(any("failure" in race for race in record["races"]))


if __name__ == "__main__":
    main()
