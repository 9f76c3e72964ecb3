import pytest

from grouped_fp8._moe import forward, steps


@pytest.fixture(autouse=True)
def gates_as_the_releases_did(monkeypatch):
    """They quantized a gate's result as they did x. Today's blocks would hide a small change in a stored weight."""
    for sequence in (forward, steps):
        monkeypatch.setattr(sequence, "gates_into_blocks", lambda *_: False)
