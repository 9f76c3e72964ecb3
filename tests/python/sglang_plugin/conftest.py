import pytest


@pytest.fixture
def load(tmp_path, monkeypatch):
    from sglang_loading import scheduler  # here, so that these tests can be skipped where there is no SGLang

    with scheduler(tmp_path, monkeypatch) as load:
        yield load
