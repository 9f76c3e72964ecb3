"""Run by test_hf_distributed.py on two ranks, with NCCL if they see a GPU. Prints each case's error, or "ok"."""

import copy
import inspect
import os
import sys
import traceback
from functools import cache, partial
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from hf_models import (
    BLOCKWISE,
    assert_matches,
    build,
    experts_of,
    frozen,
    load_natively,
    logits,
    transformers,
    write_checkpoint,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.core_model_loading import revert_weight_conversion
from transformers.distributed import DistributedConfig

import grouped_fp8 as g8

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "moe_intermediate_size": 256}


def saved(folder, name="qwen3_moe", **fields):
    """Each rank writes its own copy of the same model."""
    torch.manual_seed(0)
    model = build(name, **WIDE | fields)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    model.config.save_pretrained(folder)
    return model.to(DEVICE)


def with_lora(model):
    torch.manual_seed(1)
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=parameters, init_lora_weights=False)
    )


def assert_halved(model):
    for weight in (experts_of(model)[0].gate_up_proj, experts_of(model)[0].down_proj):
        assert weight.element_size() == 1 and 2 * weight.to_local().numel() == weight.numel()


def whole_gradient(parameter):
    return parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad


def assert_same_gradients(model, alone):
    for each in (model, alone):
        logits(each).square().mean().backward()
    for key, expected in alone.named_parameters():
        if expected.requires_grad:
            grad = whole_gradient(getattr(model, "module", model).get_parameter(key))
            assert (grad - expected.grad).norm() < 0.01 * expected.grad.norm(), key


def assert_saves(model, alone, folder):
    model.save_pretrained(folder.parent / "gathered")
    dist.barrier()
    state = g8.hf.from_pretrained(folder.parent / "gathered").state_dict()
    assert all(state[key].float().equal(each.float().cpu()) for key, each in alone.state_dict().items())


def ddp(folder, adapters):
    model = frozen(saved(folder))
    model = with_lora(model) if adapters else model
    alone, wrapped = copy.deepcopy(model), torch.nn.parallel.DistributedDataParallel(model)
    wrapped.get_input_embeddings = model.get_input_embeddings
    assert not any("experts" in name for name in wrapped.named_module_buffers)
    assert_same_gradients(wrapped, alone)


@cache
def mesh():
    return init_device_mesh(DEVICE, (2,))


def shard(model, **options):
    options["mesh"] = mesh()
    for layer in (module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")):
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def fsdp(folder, name):
    alone = frozen(saved(folder, name))
    model = shard(copy.deepcopy(alone))
    assert_halved(model)
    assert_same_gradients(model, alone)
    torch.manual_seed(1)
    trained = build(name, **WIDE)
    experts_of(model)[0].load_state_dict(experts_of(trained)[0].state_dict())
    experts_of(alone)[0].load_state_dict(experts_of(trained)[0].state_dict())
    assert_matches(logits(model), logits(alone))


def fsdp_with_lora(folder):
    alone = with_lora(frozen(saved(folder)))
    model, key = shard(copy.deepcopy(alone)), "model.layers.0.mlp.experts.down_proj"
    assert_same_gradients(model, alone)
    # As TRL sends a weight to vLLM.
    sent = [revert_weight_conversion(each.get_base_model(), {key: torch.empty(0)}) for each in (model, alone)]
    torch.testing.assert_close(*sent)


class Gathers(TorchDispatchMode):
    """Counts the bytes that this rank sends."""

    sent = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.sent += args[1].nbytes if "_allgather_base" in str(function) else 0
        return function(*args, **kwargs or {})


def fsdp_in_mixed_precision(folder, recipe):
    """Three experts, so that the ranks' shards differ in size."""
    alone = frozen(saved(folder, num_experts=3).bfloat16(), recipe)
    model = shard(copy.deepcopy(alone), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    with Gathers() as gathers, torch.no_grad():
        assert torch.equal(logits(model), logits(alone))
    assert 0.5 < gathers.sent / sum(each.nbytes for each in alone.parameters()) < 0.7
    assert_same_gradients(model, alone)
    assert_saves(model, alone, folder)


def fsdp_on_llama4s_experts(folder, freeze):
    g8.hf.enable(alone := saved(folder, "llama4_text"), freeze=freeze)
    model = copy.deepcopy(alone)
    fully_shard(experts_of(model)[0], mesh=mesh())
    assert_same_gradients(shard(model), alone)


def fsdp_on_loading(folder):
    alone = frozen(saved(folder))
    model = g8.hf.from_pretrained(folder, distributed_config=DistributedConfig(fsdp_size=2))
    assert_halved(model)
    assert_same_gradients(model, alone)
    assert_saves(model, alone, folder)


def parallel_config(kind):
    """Later versions of transformers split experts only whole, unless given a plan."""
    if "ep_size" not in inspect.signature(DistributedConfig).parameters:
        return DistributedConfig(tp_size=2, enable_expert_parallel=kind == "experts")
    return DistributedConfig(tp_size=2, ep_size=2 if kind == "experts" else None)


def parallel(folder, name, kind, how, recipe):
    plain, options = saved(folder, name), {"distributed_config": parallel_config(kind)}
    if how == "from_pretrained":
        model = g8.hf.from_pretrained(folder, recipe, **options)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        g8.hf.enable(model, recipe, freeze=how == "freeze")
    alone = frozen(plain, recipe)
    with torch.no_grad():
        result, expected = logits(model), logits(alone)
    if kind == "tensor" and recipe == "rowwise":  # each rank scales its own half of the activations
        assert ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.05
    else:
        assert_matches(result, expected)
    if how == "from_pretrained":
        for each in (model, alone):
            logits(each).square().mean().backward()
        result, expected = (whole_gradient(each.get_input_embeddings().weight) for each in (model, alone))
        assert (result - expected).norm() < 0.1 * expected.norm()
    if how != "enable" and (kind, name) != ("tensor", "qwen3_moe"):
        assert_halved(model)
    if how == "from_pretrained":
        assert_saves(model, alone, folder)


def parallel_checkpoint(folder, name, kind, natively):
    torch.manual_seed(0)
    shared = folder.parent / "checkpoint"  # save_pretrained writes on the first rank alone
    if dist.get_rank() == 0:
        write_checkpoint(build(name, **WIDE), shared, "blockwise", BLOCKWISE)
    dist.barrier()
    options = {"distributed_config": parallel_config(kind)}
    if natively:
        with pytest.MonkeyPatch.context() as monkeypatch:
            g8.hf.enable(model := load_natively(shared / "fp8", monkeypatch, **options))
    else:
        model = g8.hf.from_pretrained(shared / "fp8", **options)
    assert_matches(logits(model), logits(g8.hf.from_pretrained(shared / "fp8", device_map=DEVICE)))


def blocks_that_ranks_would_cut(folder):
    saved(folder, "llama4_text", intermediate_size=128)
    with pytest.raises(ValueError, match="would cut its blockwise blocks of 128"):
        g8.hf.from_pretrained(folder, "blockwise", distributed_config=parallel_config("tensor"))


CASES = [partial(ddp, adapters=adapters) for adapters in (False, True)]
CASES += [partial(fsdp, name=name) for name in ("qwen3_moe", "llama4_text")]
CASES += [partial(case) for case in (fsdp_with_lora, fsdp_on_loading, blocks_that_ranks_would_cut)]
CASES += [partial(fsdp_in_mixed_precision, recipe=recipe) for recipe in ("rowwise", "mxfp8", "mxfp4")]
CASES += [partial(fsdp_on_llama4s_experts, freeze=freeze) for freeze in (False, True)]
CASES += [
    partial(parallel, name=name, kind=kind, how=how, recipe=recipe)
    for name, kind, recipe in (
        ("qwen3_moe", "tensor", "rowwise"),
        ("qwen3_moe", "tensor", "blockwise"),
        ("qwen3_moe", "experts", "rowwise"),
        ("gpt_oss", "experts", "mxfp8"),
        ("llama4_text", "tensor", "mxfp8"),
        ("llama4_text", "experts", "rowwise"),
    )
    for how in ("from_pretrained", "freeze", "enable")
    if (name, kind) != ("llama4_text", "experts") or transformers.Llama4TextConfig.base_model_ep_plan
]
CASES += [
    partial(parallel_checkpoint, name=name, kind=kind, natively=natively)
    for name, kind in (("qwen3_moe", "tensor"), ("mixtral", "tensor"), ("qwen3_moe", "experts"))
    for natively in (False, True)
]

if __name__ == "__main__":
    if DEVICE == "cuda":
        # Rank 0's own store would listen on every interface.
        dist.init_process_group("nccl", f"file://{sys.argv[1]}/store", rank=int(os.environ["RANK"]), world_size=2)
    else:
        dist.init_process_group("gloo")
    first, step = map(int, sys.argv[2:] or (0, 1))  # so that several pairs of ranks can share the cases
    cases = list(enumerate(CASES))[first::step]
    for index, case in cases:
        folder = Path(sys.argv[1], str(index), str(dist.get_rank()))
        folder.mkdir(parents=True)
        try:
            case(folder)
            outcome = "ok"
        except Exception:
            outcome = traceback.format_exc(-3)
        print(f"case {case.func.__name__} {case.keywords}: {outcome}\n", end="", flush=True)
    print(f"ran {len(cases)}\n", end="")
    dist.destroy_process_group()
