"""DDP, FSDP2, and transformers' tensor and expert parallelism: two ranks on gloo over loopback, against one."""

import re
from pathlib import Path

import pytest
from two_ranks import run_on_two_ranks

HERE = Path(__file__).parent


def test_two_ranks(tmp_path):
    """All cases share the processes, because starting them takes longer than the cases do."""
    pytest.importorskip("transformers")
    pytest.importorskip("peft", "0.22")
    output = run_on_two_ranks(HERE / "hf_worker.py", tmp_path, timeout=400)
    counts = [int(count) for count in re.findall(r"^ran (\d+)$", output, re.MULTILINE)]
    assert len(counts) == 2 and output.count(": ok\n") == sum(counts), output


def test_what_frozen_weights_refuse_on_two_ranks():
    pytest.importorskip("transformers")
    assert run_on_two_ranks(HERE / "frozen_worker.py", timeout=200).count(": ok\n") == 4
