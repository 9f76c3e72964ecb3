"""When vLLM chooses the backend, and the reasons for which it declines."""

import subprocess
import sys
from types import SimpleNamespace

import vllm_setup  # noqa: F401

# isort: split
import pytest
import vllm
from vllm.config import KernelConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoEKernelOracle, select_fp8_moe_backend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import select_mxfp4_moe_backend
from vllm.model_executor.layers.fused_moe.oracle.mxfp8 import select_mxfp8_moe_backend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import select_unquantized_moe_backend
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_layers import SCHEMES, Layer, choose, engine_config, layer_config

from grouped_fp8.vllm import register

SMALL_BLOCKS = keys.create_fp8_quant_key(static=True, group_shape=keys.GroupShape(64, 64))


def test_the_command_line_takes_the_name():
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    name = parser.parse_args(["--moe-backend", "grouped_fp8"]).moe_backend
    assert KernelConfig(moe_backend=name).moe_backend == "grouped_fp8"
    with pytest.raises(ValueError, match=r"(?s)Unknown moe_backend.*'grouped_fp8'"):
        KernelConfig(moe_backend="groupd_fp8")


def test_importing_does_not_import_vllm():
    code = "import sys, grouped_fp8.vllm; print('vllm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_it_is_not_offered_unasked(backend):
    with engine_config(layer_config(backend=backend)):
        assert Fp8MoEKernelOracle.get_oot_backends() == {}
    assert type(current_platform).__module__.startswith("vllm.")


def test_a_draft_model_may_ask_alone():
    layer = layer_config(backend="auto")
    with engine_config(layer) as engine:
        engine.speculative_config = SimpleNamespace(moe_backend="grouped_fp8")
        assert Fp8MoEKernelOracle(layer, *SCHEMES["rowwise"]).select_oot_backend() is None
        assert select_fp8_moe_backend(layer_config(), *SCHEMES["rowwise"])[1].__name__ == "GroupedFp8Experts"


def test_other_plugins_keep_their_backends(monkeypatch):
    monkeypatch.setattr(current_platform, "get_moe_backends", lambda: {"theirs": object})
    register()
    register()
    assert list(current_platform.get_moe_backends()) == ["theirs", "grouped_fp8"]


@pytest.mark.parametrize(
    "all2all",
    ["allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency", "deepep_v2", "mooncake_ep", "nixl_ep"],
)
def test_the_class_fits_the_dispatcher(all2all):
    layer = layer_config(all2all=all2all)
    experts = choose(layer)
    assert experts.__module__.startswith("grouped_fp8.")
    assert experts.activation_format().is_superset(layer.activation_format)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": MoEActivation.SITU}, "SITU activation needs activation_situ_beta"),
        ({"activation": MoEActivation.GELU_TANH_NO_MUL}, "GELU_TANH_NO_MUL activation"),
        ({"is_lora_enabled": True}, "LoRA may target the experts; .* --lora-target-modules"),
        ({"all2all": "flashinfer_nvlink_one_sided"}, "--all2all-backend must be one of .* got 'flashinfer_nvlink"),
        ({"all2all": "moonep"}, "got 'moonep'"),
        ({"all2all": "passthrough"}, "got 'passthrough'"),
        ({"num_local_experts": 4097}, "at most 4096 experts, got 4097"),
        ({"intermediate_size": 360}, "multiples of 16, got 256 and 360"),
        ({"hidden_dim": 200}, "multiples of 16, got 200 and 128"),
        ({"device": "xpu"}, "no kernels for this xpu device"),
    ],
)
def test_layers_that_are_declined(options, reason):
    with pytest.raises(ValueError, match=f"'grouped_fp8' does not support .*{reason}"):
        choose(layer_config(**options))


@pytest.mark.parametrize("scheme", [(SMALL_BLOCKS, keys.kFp8Dynamic128Sym), (keys.kFp8StaticChannelSym, None)])
def test_schemes_that_are_declined(scheme):
    with pytest.raises(ValueError, match="does not support quantization scheme"):
        choose(layer_config(), scheme)


def test_blocks_that_vllm_misreports_are_declined_as_the_layer_is_built():
    with pytest.raises(ValueError, match=r"blocks must be \[128, 128\], got \[64, 64\]"):
        Layer("cpu", "blockwise", quant_options={"block_shape": [64, 64]}).forward()


@pytest.mark.parametrize("select", [select_unquantized_moe_backend, select_mxfp8_moe_backend, select_mxfp4_moe_backend])
def test_vllm_offers_plugins_no_other_weights(select):
    layer = layer_config()
    with engine_config(layer), pytest.raises(ValueError, match="'grouped_fp8' is not supported for"):
        select(layer)


def test_strict_mode_declines_other_activation_scales(monkeypatch):
    static = (keys.kFp8StaticTensorSym, keys.kFp8StaticTensorSym)
    experts = choose(layer_config(), static)
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    assert choose(layer_config()) is experts
    with pytest.raises(ValueError, match="VLLM_STRICT_QUANT_SCHEME=1 forbids"):
        choose(layer_config(), static)


@pytest.mark.gpu
@pytest.mark.hopper
def test_batch_invariance_is_accepted_on_hopper(monkeypatch):
    layer = layer_config("cuda")
    with engine_config(layer):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        assert select_fp8_moe_backend(layer, *SCHEMES["rowwise"])[1].__name__ == "GroupedFp8Experts"


def test_batch_invariance_is_not_claimed_under_one_scale_for_a_dispatch(monkeypatch):
    layer = layer_config(all2all="deepep_low_latency")
    with engine_config(layer), pytest.raises(ValueError, match="gives all tokens one scale"):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        select_fp8_moe_backend(layer, *SCHEMES["tensorwise"])


def test_the_switch_for_untested_releases_accepts_no_older_one(monkeypatch):
    monkeypatch.setenv("GROUPED_FP8_UNTESTED", "1")
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    assert choose(layer_config()).__name__ == "GroupedFp8Experts"
    monkeypatch.setattr(vllm, "__version__", "0.34.1")
    with pytest.raises(ValueError, match=r"needs vLLM 0.35 to 0.36, got 0.34.1"):
        choose(layer_config())


@pytest.mark.parametrize("version", ["0.34.1", "0.37.0", "0.350.0", "dev"])
def test_another_vllm_is_declined_only_when_asked(monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    monkeypatch.setattr(current_platform, "get_moe_backends", dict)
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "grouped_fp8", "--moe-backend", "triton"])
    register()
    with pytest.raises(ValueError, match=f"needs vLLM 0.35 to 0.36, got {version}; pip install"):
        choose(layer_config())
    for words in (["--moe-backend", "grouped_fp8"], ["--moe_backend=Grouped-FP8", "--port", "1"]):
        monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model", *words])
        with pytest.raises(RuntimeError, match=f"needs vLLM 0.35 to 0.36, got {version}; pip install"):
            register()
