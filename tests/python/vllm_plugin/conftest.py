import pytest


@pytest.fixture
def load(tmp_path, monkeypatch):
    from vllm_loading import worker  # here, so that these tests can be skipped where there is no vLLM

    with worker(tmp_path, monkeypatch) as load:
        yield load
