"""When SGLang takes the backend, and the reasons for which it declines."""

import argparse
import subprocess
import sys

import sglang_setup  # noqa: F401

# isort: split
import pytest
import sglang
from engine_models import EXPERTS, build, rounded_experts, save, served
from engine_reference import error
from reference import values
from safetensors.torch import load_file
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs
from sglang_checkpoints import write, write_with_dense
from sglang_loading import check

import grouped_fp8 as g8
from grouped_fp8.sglang import register
from grouped_fp8.sglang._choice import own_backend
from grouped_fp8.sglang._name import RELEASES

SECOND = "model.layers.1.mlp.experts"


def our_lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "grouped_fp8.sglang"]


def test_the_command_line_takes_the_name():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    arguments = parser.parse_args(["--model-path", "model", "--moe-runner-backend", "grouped_fp8"])
    assert arguments.moe_runner_backend == "grouped_fp8"


def test_importing_does_not_import_sglang():
    code = "import sys, grouped_fp8.sglang; print('sglang' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_an_engine_that_does_not_name_us_is_left_alone(load, tmp_path, caplog, backend):
    layer = load(write(build(), tmp_path, "fp8-block"), moe_runner_backend=backend).get_submodule(EXPERTS)
    assert layer.runner_backend.is_triton() and type(layer.quant_method).__name__ == "Fp8MoEMethod"
    assert "process_weights_after_loading" not in vars(layer.quant_method)
    assert our_lines(caplog) == []


def test_an_unquantized_layer_goes_to_sglang_with_one_line(load, tmp_path, caplog):
    source = build(layers=2)
    wanted = rounded_experts(source, "blockwise", SECOND)
    model = load(write(source, tmp_path, "fp8-block", skip=[EXPERTS]))
    check(model, *wanted, "blockwise", SECOND)
    assert model.get_submodule(EXPERTS).runner_backend.is_triton()
    assert our_lines(caplog) == [
        f"--moe-runner-backend grouped_fp8 leaves these layers to SGLang's own backend: {EXPERTS} (the weights must be "
        "FP8, MXFP8 or MXFP4, got those of UnquantizedFusedMoEMethod)"
    ]


@pytest.mark.parametrize(
    ("options", "reason"),
    [({}, "must be FP8, MXFP8 or MXFP4"), ({"quantization": "fp8"}, "must be quantized already, got torch.bfloat16")],
)
def test_a_bf16_checkpoint_is_declined_as_it_loads(load, tmp_path, options, reason):
    with pytest.raises(ValueError, match=f"can serve no layer.*{EXPERTS} .*{reason}"):
        load(save(build(), tmp_path), **options)


def test_mxfp8_is_accepted_on_hopper_only_when_we_are_named(load, tmp_path, monkeypatch):
    monkeypatch.setattr("sglang.srt.model_loader.loader.get_device_capability", lambda: (9, 0))
    source = build()
    wanted = served(source, "mxfp8")
    model = load(write_with_dense(source, tmp_path, "mxfp8", "o_proj"))
    check(model, *wanted, "rowwise")
    dense, before = (each.model.layers[0].self_attn.o_proj for each in (model, source))
    after = values(g8.QuantizedTensor(dense.weight.data, dense.weight_scale_inv.data, "blockwise"))
    assert error(after.cpu(), before.weight.double()) < 0.04  # one more rounding to FP8
    with pytest.raises((AssertionError, AttributeError)):
        model.load_weights(load_file(tmp_path / "model.safetensors").items())
    with own_backend():
        assert model.get_submodule(EXPERTS).quant_config.get_min_capability() == 100


def test_lora_is_declined(load, tmp_path):
    lora = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]}
    with pytest.raises(ValueError, match=r"can serve no layer.*LoRA is not served"):
        load(write(build(), tmp_path, "fp8-block"), **lora)


@pytest.mark.parametrize("version", ["0.5.9", "1.1.0", "0.0.0.dev0"])
def test_another_sglang_is_refused_only_when_asked(monkeypatch, version):
    monkeypatch.setattr(sglang, "__version__", version)
    hooks = sum(map(len, HookRegistry._hooks.values()))
    monkeypatch.setattr(sys, "argv", ["sglang", "serve", "grouped_fp8", "--moe-runner-backend", "triton"])
    register()
    assert sum(map(len, HookRegistry._hooks.values())) == hooks
    monkeypatch.setattr(sys, "argv", ["sglang", "serve", "model", "--moe-runner-backend=grouped_fp8"])
    with pytest.raises(SystemExit, match=f"needs SGLang 1.0, got {version}; pip install"):
        register()


def test_an_untested_release_runs_with_a_warning(load, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("GROUPED_FP8_UNTESTED", "1")
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    assert RELEASES.fault(sglang.__version__) is None
    source = build()
    wanted = rounded_experts(source, "blockwise")
    check(load(write(source, tmp_path, "fp8-block")), *wanted, "blockwise")
    assert our_lines(caplog) == [
        "grouped-fp8 is tested with SGLang 1.0, and runs on 1.1.0 because GROUPED_FP8_UNTESTED=1"
    ]
