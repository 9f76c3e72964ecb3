"""An engine in a process of its own, which runs a load when it is asked to."""

import multiprocessing
import os
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from .loads import Load, Server, Setup, random_prompts, tokens_per_second

_CHECKED_TOKENS = 256


class EngineError(Exception):
    """An engine stopped, was too slow to answer, or gave wrong results."""


class Greeting(NamedTuple):
    experts: str
    log_probabilities: list[float]  # of one prompt


def _start(setup: Setup) -> Server:
    if setup.engine == "vllm":
        from .vllm_server import VllmServer

        return VllmServer(setup)
    from .sglang_server import SglangServer

    return SglangServer(setup)


def _serve(pipe: Connection, setup: Setup, loads: list[Load]) -> None:
    server, vocabulary = _start(setup), setup.model.vocabulary
    try:
        for load in loads:  # compiles what is left to compile
            prompts = random_prompts(load.prompts, load.prompt_tokens, vocabulary)
            server.generate(prompts, 1 + min(load.steps, 4))
        (prompt,) = random_prompts(1, _CHECKED_TOKENS, vocabulary)
        pipe.send(Greeting(server.experts, server.log_probabilities(prompt)))
        while (load := pipe.recv()) is not None:
            pipe.send(tokens_per_second(server, load, vocabulary))
    finally:
        server.stop()


def _run(pipe: Connection, setup: Setup, loads: list[Load]) -> None:
    with (setup.folder / "log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    try:
        _serve(pipe, setup, loads)
    except Exception:
        traceback.print_exc()
    os._exit(0)  # an orderly exit takes seconds, or hangs after an error, while the next engines wait for the memory


class Engine:
    """It imports at once, and loads its model after `begin`."""

    def __init__(self, setup: Setup, loads: list[Load]) -> None:
        context = multiprocessing.get_context("spawn")
        setup.folder.mkdir(parents=True)
        setup.model.write(setup.folder)
        self._setup, self._is_ready = setup, False
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(theirs, setup, loads))
        self._process.start()
        theirs.close()

    def _send(self, load: Load | None) -> None:
        with suppress(ConnectionError):  # `_receive` reports an engine that has stopped
            self._pipe.send(load)

    def _receive(self, deadline: float) -> Any:
        with suppress(EOFError, ConnectionError):
            if self._pipe.poll(max(0, deadline - time.monotonic())):
                return self._pipe.recv()
        fault = "stopped" if time.monotonic() < deadline else "ran out of time"
        raise EngineError(f"the engine with the backend {self._setup.backend!r} {fault}; see {self._setup.folder}/log")

    def wait_for_imports(self, deadline: float) -> None:
        while self._process.is_alive() and not self._setup.imported.exists() and time.monotonic() < deadline:
            time.sleep(0.05)

    def begin(self) -> None:
        self._setup.turn.touch()

    def greeting(self, deadline: float) -> Greeting:
        greeting = self._receive(deadline)
        self._is_ready = True
        return greeting

    def tokens_per_second(self, load: Load, patience: float) -> float:
        self._send(load)
        return self._receive(time.monotonic() + patience)

    def stop(self) -> None:
        if self._is_ready:
            self._send(None)
            self._process.join(10)
        self._process.kill()  # SGLang's own processes end with their parent
        self._process.join()
