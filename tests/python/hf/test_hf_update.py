"""`load_state_dict` into frozen experts, and accelerate's offloading."""

import pytest
import torch
from hf_models import (
    BLOCKWISE,
    assert_matches,
    build,
    experts_of,
    frozen,
    load_natively,
    logits,
    reference_logits,
    routed,
    safetensors,
    write_checkpoint,
)

import grouped_fp8 as g8

ORDERS = ["qwen3_moe", "gpt_oss", "llama4_text"]


def addresses(model):
    return {key: tensor.data_ptr() for key, tensor in model.state_dict().items()}


@pytest.mark.parametrize("name", ORDERS)
@torch.no_grad()
def test_a_trainers_state_is_quantized_in_place(device, recipe, name):
    trained, served = build(name, device), frozen(build(name, device), recipe)
    before = addresses(served)
    served.load_state_dict({key: value.cpu() for key, value in trained.state_dict().items()})
    assert addresses(served) == before
    assert_matches(logits(served), reference_logits(trained, recipe))


@pytest.mark.parametrize("source", ["plain", "frozen", "files"])
@torch.no_grad()
def test_one_tensor_at_a_time(source, tmp_path):
    trained, served = build(), frozen(build())
    trained.save_pretrained(tmp_path)
    files = safetensors.load_file(tmp_path / "model.safetensors")
    before = addresses(served)
    for key, value in {"plain": trained.state_dict(), "frozen": frozen(trained).state_dict(), "files": files}[
        source
    ].items():
        assert not served.load_state_dict({key: value}, strict=False).unexpected_keys
    assert addresses(served) == before
    assert torch.equal(logits(served), logits(frozen(trained)))


@torch.no_grad()
def test_checkpoint_files_as_the_state(recipe, tmp_path):
    trained, served = (build(moe_intermediate_size=128) for _ in range(2))
    served = frozen(served, recipe)
    (trained if recipe == "tensorwise" else frozen(trained, recipe)).save_pretrained(tmp_path)
    served.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))
    assert torch.equal(logits(served), logits(frozen(trained, recipe)))


@torch.no_grad()
def test_released_keys_sent_apart():
    trained, served = frozen(build("gpt_oss")), frozen(build("gpt_oss"))
    for key, value in trained.state_dict().items():
        if key.endswith("_proj_scale"):
            key, value = key.replace("_scale", ".weight_scale"), value[..., 0]
        served.load_state_dict({key + ".weight" * key.endswith("_proj"): value}, strict=False)
    assert torch.equal(logits(served), logits(trained))


@pytest.mark.parametrize("natively", [False, True])
@torch.no_grad()
def test_a_checkpoints_dense_layers_are_updated_too(natively, tmp_path, monkeypatch):
    trained = build(moe_intermediate_size=128)
    write_checkpoint(build(moe_intermediate_size=128), tmp_path / "old", "blockwise", BLOCKWISE)
    write_checkpoint(trained, tmp_path / "new", "blockwise", BLOCKWISE)
    served = (
        load_natively(tmp_path / "old/fp8", monkeypatch) if natively else g8.hf.from_pretrained(tmp_path / "old/fp8")
    )
    g8.hf.enable(served)
    served.load_state_dict(trained.state_dict())
    assert torch.equal(logits(served), logits(g8.hf.from_pretrained(tmp_path / "new/fp8")))


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_graph_sees_an_update(recipe):
    trained, served = experts_of(build(device="cuda"))[0], frozen(experts_of(build(device="cuda"))[0], recipe)
    inputs, graph = routed(device="cuda"), torch.cuda.CUDAGraph()
    served(*inputs)
    with torch.cuda.graph(graph):
        result = served(*inputs)
    served.load_state_dict(trained.state_dict())
    graph.replay()
    assert torch.equal(result, frozen(trained, recipe)(*inputs))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"down_proj": torch.ones(4, 192, 128)}, r"must have shape \[4, 128, 192\]"),
        ({"down_proj": torch.ones(4, 128, 192, dtype=torch.int8)}, "got torch.int8"),
        ({"down_proj_scale": torch.ones(4, 128, 6)}, r"tensorwise scale must have shape \[4, 1, 1\]"),
        ({"4.down_proj.weight": torch.ones(128, 192)}, "it has 4 experts"),
        ({"0.up_proj.weight": torch.ones(192, 128)}, "send both unquantized in one call"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(state, message):
    experts, inputs = frozen(experts_of(build())[0], "tensorwise"), routed()
    before = experts(*inputs)
    with pytest.raises(RuntimeError, match=message):
        experts.load_state_dict(state, strict=False)
    assert torch.equal(experts(*inputs), before)


@pytest.mark.parametrize(("recipe", "hidden"), [("mxfp8", 2880), ("rowwise", 360)])
@torch.no_grad()
def test_state_through_safetensors(device, recipe, hidden, tmp_path):
    saved, other = (
        frozen(experts_of(build("gpt_oss", device, hidden_size=hidden, head_dim=4))[0], recipe) for _ in range(2)
    )
    safetensors.save_file(saved.state_dict(), tmp_path / "state")
    other.load_state_dict(safetensors.load_file(tmp_path / "state"))
    inputs = routed(hidden, device=device)
    assert torch.equal(other(*inputs), saved(*inputs))


@pytest.mark.parametrize("name", ORDERS)
@pytest.mark.parametrize("is_frozen", [False, True])
@torch.no_grad()
def test_frozen_on_the_meta_device_and_then_assigned(name, is_frozen):
    trained = build(name)
    with torch.device("meta"):
        model = build(name, "meta")
        g8.hf.enable(model, "mxfp8", freeze=True)
    model.load_state_dict((frozen(trained, "mxfp8") if is_frozen else trained).state_dict(), assign=True)
    model.model.rotary_emb = trained.model.rotary_emb  # its buffers are in no state
    assert torch.equal(logits(model), logits(frozen(trained, "mxfp8")))


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
@pytest.mark.parametrize("order", ["enable first", "freeze first", "offload first"])
@torch.no_grad()
def test_offloaded_by_accelerate(device, name, order, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = build(name)
    expected, inputs = frozen(model).to(device), torch.randn(1, 30, 128, device=device)
    if order != "offload first":
        g8.hf.enable(model, freeze=order == "freeze first")
    accelerate.disk_offload(model, tmp_path, execution_device=torch.device(device))
    if order == "offload first":
        with pytest.raises(ValueError, match="it is offloaded"):
            g8.hf.enable(model, freeze=True)
        g8.hf.enable(model)
    assert experts_of(model)[0].down_proj.is_meta
    assert_matches(model(inputs_embeds=inputs).logits, expected(inputs_embeds=inputs).logits)


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe", "llama4_text"])
@torch.no_grad()
def test_a_device_map_with_the_disk(name, tmp_path):
    pytest.importorskip("accelerate")
    plain = build(name, num_hidden_layers=2)
    plain.save_pretrained(tmp_path / "0")
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0"), "cpu")
    for step in range(2):  # quantized as it is read, and then as it was saved
        options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / f"offload{step}"}
        model = g8.hf.from_pretrained(tmp_path / str(step), **options)
        assert experts_of(model)[1].down_proj.is_meta
        torch.testing.assert_close(logits(model), logits(frozen(plain)))
        model.save_pretrained(tmp_path / str(step + 1), max_shard_size="100KB")


def test_an_automatic_device_map_counts_fp8_bytes(tmp_path):
    pytest.importorskip("accelerate")
    plain = build(num_hidden_layers=4)
    plain.save_pretrained(tmp_path)
    model = g8.hf.from_pretrained(
        tmp_path, device_map="auto", max_memory={"cpu": int(0.6 * plain.get_memory_footprint())}
    )
    assert not any(parameter.is_meta for parameter in model.parameters())
