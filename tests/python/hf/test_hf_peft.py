"""The rest of PEFT on frozen weights: merging again and again, other methods, and adapters' folders."""

import copy

import pytest
import torch
from cases import relative_error
from hf_models import BLOCKWISE, build, experts_of, frozen, logits, routed, write_checkpoint
from reference import FP8

import grouped_fp8 as g8
from grouped_fp8._moe import adapters

peft = pytest.importorskip("peft", "0.22")
ON_EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def adapted(model, seed=0, std=0.05, r=4):
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(r=r, lora_alpha=r, **ON_EXPERTS))
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            parameter.data.copy_(torch.randn(parameter.shape) * std)
    return model


@pytest.fixture
def fp8(tmp_path):
    """A model whose attention is FP8 too."""
    write_checkpoint(build(moe_intermediate_size=128), tmp_path, "blockwise", BLOCKWISE)
    return g8.hf.from_pretrained(tmp_path / "fp8")


@torch.no_grad()
def test_the_errors_of_many_merges_do_not_pile_up():
    model = frozen(build())
    g8.hf.disable(exact := copy.deepcopy(model))
    for seed in range(16):
        model, exact = (adapted(each, seed, 0.01).merge_and_unload() for each in (model, exact))
    g8.hf.disable(model)
    assert relative_error(experts_of(model)[0].down_proj, experts_of(exact)[0].down_proj) < 0.1


@torch.no_grad()
def test_unmerging_never_undoes_a_load():
    model, other = (adapted(frozen(build() if seed else build(initializer_range=0.2)), seed) for seed in range(2))
    model.merge_adapter()
    model.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="loaded or frozen after the merge"):
        model.unmerge_adapter()
    assert torch.equal(logits(model.unload()), logits(other.unload()))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["o_proj"]),
        peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"]),
        peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]),
        peft.HRAConfig(target_modules=["q_proj"]),
    ],
)
def test_what_would_not_learn_or_would_ignore_the_scales_is_refused(fp8, config):
    with pytest.raises(ValueError, match="take LoRA or OFT, and cannot learn as modules_to_save"):
        peft.get_peft_model(fp8, config)


def test_a_module_that_was_thawed_is_saved_and_learns(fp8):
    g8.hf.disable(fp8.model.layers[0].self_attn.o_proj)
    model = peft.get_peft_model(fp8, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["o_proj"]))
    logits(model).square().sum().backward()
    assert [each.grad.any() for key, each in model.named_parameters() if "modules_to_save" in key] == [True]


def test_freezing_a_module_to_save_is_refused():
    model = peft.get_peft_model(build(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"]))
    with pytest.raises(ValueError, match="modules_to_save"):
        g8.hf.enable(model, freeze=True)
    assert not any(each.dtype == FP8 for each in model.parameters())


@pytest.mark.parametrize("safe_merge", [False, True])
@torch.no_grad()
def test_oft_merges_only_after_disable(fp8, safe_merge):
    model = peft.get_peft_model(fp8, peft.OFTConfig(target_modules=["o_proj"], init_weights=False))
    before = logits(model)
    with pytest.raises(ValueError, match="cannot merge OFT"):
        model.merge_adapter(safe_merge=safe_merge)
    assert torch.equal(logits(model), before)
    g8.hf.disable(model)
    expected = logits(model)
    assert relative_error(logits(model.merge_and_unload(safe_merge=safe_merge)), expected) < 1e-4


def test_peft_itself_is_left_as_it_is():
    adapted(frozen(build()))
    assert peft.tuners.lora.model.dispatch_default is peft.tuners.lora.layer.dispatch_default
    assert type(experts_of(adapted(build()))[0]) is peft.tuners.lora.ParamWrapper


@torch.no_grad()
def test_disable_gives_the_models_present_dtype():
    model = adapted(peft.prepare_model_for_kbit_training(frozen(build().bfloat16())))
    before = logits(model)
    g8.hf.disable(model)
    merged = model.merge_and_unload()
    assert {each.dtype for each in merged.parameters()} == {torch.float32}
    assert relative_error(logits(merged), before) < 0.1


@pytest.mark.parametrize("base", ["plain", "frozen"])
@torch.no_grad()
def test_an_adapters_folder_loads_with_its_base(base, tmp_path):
    (build() if base == "plain" else frozen(build())).save_pretrained(tmp_path / "base")
    model = adapted(g8.hf.from_pretrained(tmp_path / "base"))
    model.save_pretrained(tmp_path / "adapter")
    loaded = g8.hf.from_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(loaded), logits(model))
    with model.disable_adapter():
        assert relative_error(logits(loaded), logits(model)) > 1e-3


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("on_tokens", [False, True])
def test_bfloat16_adapters_against_float64(device, name, on_tokens, monkeypatch):
    """With zeros for a base, only bfloat16 rounds. Some picks are remote, and one token picks an expert twice."""
    monkeypatch.setattr(adapters, "_MOST_RANKS_A_PICK", 1000 * on_tokens)
    monkeypatch.setattr(adapters, "_MOST_CHEAP_COPIES", 0)
    plain = build(name).bfloat16()
    for weight in (experts_of(plain)[0].gate_up_proj, experts_of(plain)[0].down_proj):
        weight.data.zero_()
    models = adapted(frozen(plain), std=1, r=12).to(device), adapted(plain, std=1, r=12).double()
    x, ids, weights = routed(tokens=300)
    x, target = x.bfloat16(), torch.randn(x.shape).bfloat16()
    ids[0], ids[::7, 1] = 2, 4
    results = []
    for model, kind in zip(models, ({"device": device}, {"dtype": torch.float64}), strict=True):
        leaves, is_ours = [each.to(**kind, copy=True).requires_grad_() for each in (x, weights)], model is models[0]
        picks = (ids.to(device), leaves[1]) if is_ours else (ids.clamp_max(3), leaves[1] * (ids < 4))
        y = experts_of(model)[0](leaves[0], *picks)
        y.backward(target.to(y))
        results.append([y, *(each.grad for each in (*leaves, *model.parameters()) if each.requires_grad)])
    assert len(results[0]) == 7
    for result, expected in zip(*results, strict=True):
        result = result.double().cpu()
        assert relative_error(result, expected) < 0.02
        assert abs((result * expected).sum() / expected.square().sum() - 1) < 0.005


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_an_adapter_of_zeros_is_the_base_model(device, recipe, dtype):
    """DPO and GRPO compare the two from their first step."""
    model = build(moe_intermediate_size=256).to(device, dtype)
    g8.hf.enable(model, recipe, freeze=True)
    x, ids, weights = routed(device=device)
    base = experts_of(model)[0](x.to(dtype), ids, weights)
    with_zeros = experts_of(adapted(model, std=0))[0](x.to(dtype), ids, weights)
    assert relative_error(with_zeros, base.double()) < 2e-3
