"""Which releases of an engine are accepted."""

import os
import re
from dataclasses import dataclass

Series = tuple[int, int]


def _series(version: str) -> Series | None:
    match = re.match(r"(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else None


@dataclass(frozen=True)
class Releases:
    """The series that the tests run. The hooks are not a stable interface, and change with most releases."""

    engine: str
    oldest: Series
    newest: Series

    def _name(self) -> str:
        return f"{self.engine} " + " to ".join(f"{a}.{b}" for a, b in sorted({self.oldest, self.newest}))

    def _is_newer(self, version: str) -> bool:
        series = _series(version)
        return series is None or series > self.newest or series == (0, 0)  # a source build may have no number

    def fault(self, version: str) -> str | None:
        """Why this release is refused, if it is."""
        major, minor = self.newest
        remedy = f'pip install "{self.engine.lower()}=={major}.{minor}.*"'
        refusal = f"grouped-fp8 needs {self._name()}, got {version}; {remedy}"
        if not self._is_newer(version):
            return refusal if (_series(version) or self.oldest) < self.oldest else None
        if os.environ.get("GROUPED_FP8_UNTESTED") == "1":
            return None
        return f"{refusal}, or set GROUPED_FP8_UNTESTED=1 to try this release"

    def warning(self, version: str) -> str | None:
        """What to say of a release that was accepted untested."""
        if not self._is_newer(version):
            return None
        return f"grouped-fp8 is tested with {self._name()}, and runs on {version} because GROUPED_FP8_UNTESTED=1"
