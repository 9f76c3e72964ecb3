"""The examples, on a tiny random model."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from hf_models import build, safetensors, transformers
from reference import FP8

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "unknown": 1, "end": 2}, "unknown"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="pad")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    for part in (tokenizer, build("granitemoe")):
        part.save_pretrained(tmp_path / "model")

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLES / script), "--model", str(tmp_path / "model"), *arguments])
        runpy.run_path(sys.argv[0], run_name="__main__")

    return run


def test_generate(run, capsys):
    run("generate.py", "--tokens", "3", "--compare")
    divergences = [float(line.split()[5]) for line in capsys.readouterr().out.splitlines() if "KL of" in line]
    assert len(divergences) == 6 and all(0 < divergence < 0.1 for divergence in divergences)


def test_finetune(run, tmp_path, monkeypatch):
    pytest.importorskip("peft", "0.22")
    # Its second process runs in this one, which has imported everything.
    monkeypatch.setattr(subprocess, "call", lambda command: run("finetune.py", *command[2:]) or 0)
    with pytest.raises(SystemExit, match="0"):
        run("finetune.py", str(tmp_path), "--steps", "2", "--tokens", "2")
    assert any(tensor.dtype == FP8 for tensor in safetensors.load_file(tmp_path / "fp8/model.safetensors").values())
    adapter = safetensors.load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert [tensor.any() for key, tensor in adapter.items() if "experts" in key and "lora_B" in key] == [True] * 2
