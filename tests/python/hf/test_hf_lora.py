"""PEFT's LoRA on frozen FP8 weights, against the same adapters on the dequantized model."""

import copy

import pytest
import torch
from cases import relative_error
from hf_models import BLOCKWISE, build, experts_of, load_natively, logits, stored_bytes, transformers, write_checkpoint
from reference import FP8, raw

import grouped_fp8 as g8

peft = pytest.importorskip("peft", "0.22")
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def adapted(model, std=0.0, r=4, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=r, lora_alpha=2 * r, target_modules=["q_proj", "o_proj"], target_parameters=EXPERTS, **options
    )
    model = peft.get_peft_model(model, config)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            parameter.data.copy_(torch.randn(parameter.shape) * std)
    return model


def frozen_and_twin(name, recipe="rowwise", device="cpu", **fields):
    model = build(name, device, **fields)
    g8.hf.enable(model, recipe, freeze=True)
    twin = copy.deepcopy(model)
    g8.hf.disable(twin)
    return model, twin


def median_error(result, expected):
    return ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def assert_same_gradients(ours, twin):
    twin.load_state_dict({key: value for key, value in ours.state_dict().items() if "lora_" in key}, strict=False)
    outputs = logits(ours), logits(twin)
    assert median_error(*outputs) < 0.1
    target = torch.randn_like(outputs[0])
    for output in outputs:
        output.backward(target)
    trained = [(key, parameter) for key, parameter in ours.named_parameters() if parameter.requires_grad]
    assert len(trained) == 8
    for key, parameter in trained:
        assert parameter.dtype == torch.float32
        assert relative_error(parameter.grad, twin.get_parameter(key).grad) < 0.3, key


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_outputs_and_gradients(device, recipe, name):
    assert_same_gradients(*(adapted(model, 0.05) for model in frozen_and_twin(name, recipe, device)))


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_adapters_own_arithmetic_is_exact(name):
    """With zeros for a base, FP8 rounds nothing that counts."""
    plain = build(name)
    for weight in (experts_of(plain)[0].gate_up_proj, experts_of(plain)[0].down_proj):
        weight.data.zero_()
    model = copy.deepcopy(plain)
    g8.hf.enable(model, freeze=True)
    models = [adapted(each, 0.5, r=3) for each in (model, plain)]
    outputs = [logits(each) for each in models]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    for output in outputs:
        output.square().sum().backward()
    for key, parameter in models[1].named_parameters():
        assert parameter.grad is None or relative_error(models[0].get_parameter(key).grad, parameter.grad) < 1e-4


@pytest.mark.parametrize("how", ["from_pretrained", "enable", "adapters first"])
def test_on_an_fp8_checkpoint(how, tmp_path, monkeypatch):
    twin = write_checkpoint(build(moe_intermediate_size=128), tmp_path, "blockwise", BLOCKWISE)
    model = (
        g8.hf.from_pretrained(tmp_path / "fp8")
        if how == "from_pretrained"
        else load_natively(tmp_path / "fp8", monkeypatch)
    )
    if how == "enable":
        g8.hf.enable(model)
    model = adapted(model, 0.05)
    if how == "adapters first":
        g8.hf.enable(model)
    assert_same_gradients(model, adapted(twin))
    before = logits(model)
    assert median_error(logits(model.merge_and_unload(safe_merge=True)), before) < 0.12


def train(model, folder):
    rows = [
        {"input_ids": row, "labels": row}
        for row in torch.randint(1, 96, (4, 24), generator=torch.Generator().manual_seed(0))
    ]
    options = {"max_steps": 10, "learning_rate": 1e-2, "logging_steps": 1, "report_to": [], "save_steps": 10}
    options |= {"gradient_checkpointing": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=model.device.type == "cpu", disable_tqdm=True, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def test_train_save_reload_and_merge(device, tmp_path):
    plain = build().bfloat16()
    plain.save_pretrained(tmp_path / "base")
    model = g8.hf.from_pretrained(tmp_path / "base", device_map=device)
    experts = experts_of(model)[0]
    bits, untrained = raw(experts.down_proj).clone(), logits(model).float()
    assert stored_bytes(experts) <= 0.55 * stored_bytes(experts_of(plain)[0])

    model = adapted(model)
    losses, expected = (
        train(model, tmp_path),
        train(adapted(plain.to(device)), tmp_path / "plain"),
    )
    assert losses[-1] < 0.7 * losses[0] and ((losses - expected).abs() < 0.05 * expected).all()
    assert torch.equal(raw(experts.down_proj), bits)

    base = g8.hf.from_pretrained(tmp_path / "base", device_map=device)
    reloaded, trained = peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-10"), logits(model.eval())
    assert median_error(logits(reloaded).float(), trained.float()) < 0.03  # Trainer may autocast
    merged = reloaded.merge_and_unload()
    assert experts_of(merged)[0].down_proj.dtype == FP8
    assert median_error(logits(merged).float(), trained.float()) < 0.25 * median_error(untrained, trained.float())
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(g8.hf.from_pretrained(tmp_path / "merged", device_map=device)), logits(merged))


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_a_merge_keeps_an_update_far_smaller_than_fp8s_step(recipe, name):
    model, twin = frozen_and_twin(name, recipe)
    before = experts_of(twin)[0].gate_up_proj.clone()
    model, twin = adapted(model, 0.005).merge_and_unload(), adapted(twin, 0.005).merge_and_unload()
    g8.hf.disable(model)
    wanted, made = (experts_of(each)[0].gate_up_proj - before for each in (twin, model))
    assert wanted.norm() < 0.015 * before.norm()
    assert abs((made * wanted).sum() / wanted.square().sum() - 1) < 0.05


@torch.no_grad()
def test_unmerging_disabling_and_two_adapters():
    base, twin = frozen_and_twin("qwen3_moe")
    plain, model, twin = logits(base), adapted(base, 0.05), adapted(twin, 0.05)
    with model.disable_adapter():
        assert torch.equal(logits(model), plain)
    before, weight = logits(model), experts_of(model)[0].get_base_layer().gate_up_proj
    bits = raw(weight).clone()
    model.merge_adapter()
    assert not torch.equal(raw(weight), bits)
    model.unmerge_adapter()
    assert torch.equal(raw(weight), bits) and median_error(logits(model), before) < 1e-4

    for each in (model, twin):
        torch.manual_seed(2)
        each.add_adapter(
            "other", peft.LoraConfig(r=2, target_modules=[], target_parameters=EXPERTS, init_lora_weights=False)
        )
        each.base_model.set_adapter(["default", "other"])
    assert median_error(logits(model), logits(twin)) < 0.07 < median_error(before, logits(twin))
    g8.hf.disable(model)
    torch.testing.assert_close(logits(model.merge_and_unload()), logits(twin), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(reentrant):
    model = adapted(frozen_and_twin("qwen3_moe")[0], 0.05).train()
    other = copy.deepcopy(model)
    other.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, other):
        logits(each).square().sum().backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (other, model)))


@torch.no_grad()
def test_through_transformers_own_adapter_calls(tmp_path):
    """The config names each expert's matrices, as those written for older transformers do."""
    build().save_pretrained(tmp_path / "base")
    model, other = (g8.hf.from_pretrained(tmp_path / "base") for _ in range(2))
    model.add_adapter(peft.LoraConfig(target_modules=["gate_proj", "up_proj", "down_proj"], init_lora_weights=False))
    assert median_error(logits(model), logits(other)) > 0.01
    model.save_pretrained(tmp_path / "adapter")
    other.load_adapter(tmp_path / "adapter")
    assert torch.equal(logits(other), logits(model))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_methods_that_read_an_fp8_weight_are_refused(options, tmp_path):
    write_checkpoint(build(moe_intermediate_size=128), tmp_path, "blockwise", BLOCKWISE)
    with pytest.raises(ValueError, match=r"grouped_fp8\.hf: .*LoRA"):
        peft.get_peft_model(
            g8.hf.from_pretrained(tmp_path / "fp8"), peft.LoraConfig(target_modules=["q_proj"], **options)
        )


@pytest.mark.gpu
def test_a_step_makes_no_host_sync():
    model = adapted(frozen_and_twin("qwen3_moe", device="cuda")[0].bfloat16(), 0.05)
    layer = model.get_base_model().model.layers[0].mlp
    x = torch.randn(2, 40, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    layer(x).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
