"""Which backend serves which GPU."""

import pytest
import torch

import grouped_fp8 as g8
from grouped_fp8._backends import choice
from grouped_fp8._backends.portable import common

GPU = torch.device("cuda", 0)
pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a torch built for CUDA")


@pytest.fixture
def pretend(monkeypatch):
    def have(capability, setting=None, obstacle=None):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(capability, 10))
        monkeypatch.setattr(choice, "_PORTABLE", setting)
        for module in (choice, common):
            monkeypatch.setattr(module, "triton_obstacle", lambda: obstacle)

    return have


@pytest.mark.skipif(choice.SM100_REQUESTED, reason="the Blackwell kernels are switched on")
@pytest.mark.parametrize(
    ("capability", "setting", "expected"),
    [
        *((capability, None, "triton") for capability in (89, 100, 103, 120, 121)),
        (86, None, "portable"),
        (80, "triton", "triton"),
        (89, "gemm", "portable"),
        (120, "1", "portable"),
    ],
)
def test_choice(pretend, capability, setting, expected):
    pretend(capability, setting)
    assert g8.backend(GPU) == expected


def test_the_warning_says_what_triton_lacks(pretend):
    pretend(89, obstacle="no compiler")
    assert g8.backend(GPU) == "portable"
    with pytest.warns(UserWarning, match="The Triton backend is faster, but no compiler"):
        common._warn_once.__wrapped__(GPU)


@pytest.mark.parametrize(("capability", "obstacle", "cause"), [(75, None, "sm_80"), (89, "no compiler", "no compiler")])
def test_triton_cannot_be_forced_where_it_cannot_run(pretend, capability, obstacle, cause):
    pretend(capability, "triton", obstacle)
    with pytest.raises(RuntimeError, match=f"GROUPED_FP8_PORTABLE is 'triton', but .*{cause}"):
        g8.backend(GPU)


def test_a_missing_c_compiler_is_noticed(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert "gcc or clang" in choice.triton_obstacle.__wrapped__()
