"""Loading a checkpoint as an SGLang scheduler does, and holding one of its layers to float64."""

from contextlib import contextmanager

from sglang_setup import DEVICE, OPTIONS

# isort: split
import torch
from engine_models import EXPERTS
from engine_reference import error, expected
from layers import tolerance
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.model_loader import get_model
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs

from grouped_fp8.sglang._choice import _ledger

load_plugins()  # through the installed wheel's entry point


@contextmanager
def scheduler(tmp_path, monkeypatch):
    """Gives a function that loads a folder, and returns the model."""

    def load(folder, **options):
        arguments = ServerArgs(model_path=str(folder), **OPTIONS | options)
        publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
        initialize_moe_config()
        config = ModelConfig.from_server_args(arguments)
        bootstrap.init_parallel_runtime(server_args=arguments, device=DEVICE, dist_port=0)
        bootstrap.init_layer_runtime(model_config=config)
        return get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig(DEVICE, 0))

    # Its own store would listen on every interface.
    monkeypatch.setenv("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{tmp_path}/group")
    _ledger.cache_clear()  # as in a new process
    yield load
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


def routing(layer, tokens=40, picks=2):
    x = torch.randn(tokens, layer.hidden_size, device=DEVICE)
    weights, ids = torch.randn(tokens, layer.num_experts, device=DEVICE).softmax(-1).topk(picks)
    return x, weights, ids.int()


def run(layer, x, weights, ids):
    return layer(x.clone(), StandardTopKOutput(weights, ids, None))


def check(model, up, down, recipe, path=EXPERTS, factor=1, **options):
    layer = model.get_submodule(path)
    assert layer.runner_backend.value == "grouped_fp8"
    inputs = routing(layer)
    wanted = factor * expected(*inputs, up.to(DEVICE), down.to(DEVICE), recipe, **options)
    assert error(run(layer, *inputs), wanted) < tolerance(DEVICE)
