"""What an engine is asked to do, and how that is timed."""

import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from ..harness import wall_seconds
from .models import Model

BATCHES = (1, 32, 256)
LONG_PROMPT = 8192
LONGEST_TEXT = LONG_PROMPT + 64
CACHED_TOKENS = 3 * LONGEST_TEXT  # every load fits, and so do two engines on an H100


class Load(NamedTuple):
    prompts: int
    prompt_tokens: int
    steps: int  # of decoding, after the prompts


LOADS = {f"decode-{batch}": Load(batch, 8, 48) for batch in BATCHES} | {"prefill": Load(3, LONG_PROMPT, 0)}


@dataclass(frozen=True)
class Setup:
    engine: str
    backend: str
    model: Model
    folder: Path  # it has the model's config, and is this engine's alone
    is_compiled: bool
    sglang_attention: str

    @property
    def turn(self) -> Path:
        """The engine may take the GPU's memory once this file exists. Until then it only imports."""
        return self.folder / "turn"

    @property
    def imported(self) -> Path:
        return self.folder / "imported"

    def wait_for_turn(self) -> None:
        self.imported.touch()
        while not self.turn.exists():
            time.sleep(0.05)


class Server(Protocol):
    """A running engine."""

    experts: str  # its name for the backend that it chose

    def generate(self, prompts: list[list[int]], new_tokens: int) -> None: ...

    def log_probabilities(self, prompt: list[int]) -> list[float]: ...

    def stop(self) -> None: ...


def random_prompts(count: int, length: int, vocabulary: int) -> list[list[int]]:
    tokens = random.Random(0)
    return [tokens.choices(range(vocabulary), k=length) for _ in range(count)]


def tokens_per_second(server: Server, load: Load, vocabulary: int) -> float:
    """Decoding is timed without its prompts, by taking away a run that stops after them."""
    prompts = random_prompts(load.prompts, load.prompt_tokens, vocabulary)

    def seconds(steps: int) -> float:
        return wall_seconds(lambda: server.generate(prompts, 1 + steps))

    if load.steps == 0:
        return load.prompts * load.prompt_tokens / seconds(0)
    return load.prompts * load.steps / (seconds(load.steps) - seconds(0))
