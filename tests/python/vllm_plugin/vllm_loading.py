"""Loading a checkpoint as a vLLM worker does, and holding one of its layers to float64."""

from contextlib import contextmanager

import vllm_setup  # noqa: F401

# isort: split
import torch
from bench.engine.settings import spare_vllm_a_second_import
from engine_models import EXPERTS
from engine_reference import error, expected
from layers import tolerance
from reference import FP8
from vllm import distributed
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker import workspace

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # vLLM has one platform in a process


@contextmanager
def worker(tmp_path, monkeypatch):
    """Gives a function that loads a folder, and returns the settings and the model."""

    def load(folder, compilation_mode=0, **options):
        options |= {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 128}
        options["compilation_config"] = {"custom_ops": ["none"], "backend": "eager", "compile_sizes": []}
        config = EngineArgs(str(folder), **{"moe_backend": "grouped_fp8"} | options).create_engine_config()
        config.compilation_config.mode = CompilationMode(compilation_mode)  # the CPU platform would lower 3 to 2
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/group", 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
            return config, get_model(vllm_config=config)

    if DEVICE == "cpu":  # vLLM brings gate and up under one scale with a kernel that only the GPU has
        monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", lambda x, scale: ((x.float() / scale).to(FP8), scale))
        # On a processor with these features, it would pick kernels that only its CPU build has.
        for feature in ("amx_tile", "avx512_bf16"):
            monkeypatch.setattr(f"torch.cpu._is_{feature}_supported", lambda: False)
        # Likewise the kernel that packs the weights of a layer that is left to it. No test runs such a layer here.
        monkeypatch.setattr(
            "vllm.model_executor.layers.fused_moe.experts.cpu_moe.cpu_prepack_moe_weight", lambda w, _: w
        )
    spare_vllm_a_second_import()
    workspace.init_workspace_manager(torch.device(DEVICE))
    yield load
    workspace.reset_workspace_manager()
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def check(model, up, down, recipe, path=EXPERTS, experts="GroupedFp8Experts", **options):
    layer = model.get_submodule(path).routed_experts
    assert type(layer.quant_method.moe_kernel.fused_experts).__name__ == experts
    x = torch.randn(40, up.shape[-1], device=DEVICE)
    weights, ids = torch.randn(40, len(up), device=DEVICE).softmax(-1).topk(2)
    result = layer.quant_method.apply(layer, x, weights, ids, None, None)
    wanted = expected(x, weights, ids, up.to(DEVICE), down.to(DEVICE), recipe, **options)
    assert error(result, wanted) < tolerance(DEVICE)
