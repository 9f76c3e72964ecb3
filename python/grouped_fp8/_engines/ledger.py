"""Which of an engine's expert layers are ours, and why the others are not."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any


class Ledger:
    def __init__(self, flag: str, engine: str) -> None:
        self._flag, self._engine = flag, engine
        self._has_served = False
        self._unreported: dict[str, list[str]] = defaultdict(list)

    def note(self, layer: str, fault: str | None) -> None:
        if fault is None:
            self._has_served = True
        else:
            self._unreported[fault].append(layer)

    def _report(self, is_whole_model: bool) -> str | None:
        """One line on the layers that were declined since the last report. Raises if no layer is ours.

        A stage of a pipeline is not the whole model, and cannot know what the other stages serve.
        """
        if not self._unreported:
            return None
        reasons = "; ".join(f"{', '.join(layers)} ({fault})" for fault, layers in self._unreported.items())
        if is_whole_model and not self._has_served:
            raise ValueError(f"{self._flag} can serve no layer of this model, so leave it out. Declined: {reasons}")
        self._unreported.clear()
        return f"{self._flag} leaves these layers to {self._engine}'s own backend: {reasons}"

    def report_on_load(self, method: Any, warn: Callable[[str], None], is_whole_model: bool) -> None:
        """Reports when a declined layer's quantization method gets its weights. By then every layer is built."""
        process = method.process_weights_after_loading

        def report_and_process(layer: Any) -> None:
            if line := self._report(is_whole_model):
                warn(line)
            process(layer)

        method.process_weights_after_loading = report_and_process
