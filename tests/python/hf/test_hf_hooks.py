"""Converted models among other libraries' hooks: offloading, checkpointing, export, pickling and `generate`."""

import copy
import inspect
import io
import pickletools
import zipfile
from functools import partial

import pytest
import torch
from hf_models import assert_matches, build, experts_of, frozen, logits, reference_logits, routed, transformers
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import grouped_fp8 as g8
from grouped_fp8.hf import _generation


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
@torch.no_grad()
def test_disable_on_an_offloaded_model_touches_no_class(name, tmp_path):
    plain = build(name, num_hidden_layers=2)
    plain.save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), "cpu")
    options = {"device_map": places | {"model.layers": "disk"}, "offload_folder": tmp_path / "offload"}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager", **options)
    expected = logits(plain)
    g8.hf.enable(model)
    assert_matches(logits(model), reference_logits(plain, "rowwise"))
    assert g8.hf.disable(model) == 2
    torch.testing.assert_close(logits(model), expected)
    assert torch.equal(logits(plain), expected)


@torch.no_grad()
def test_disable_on_frozen_experts_that_accelerate_hooked():
    hooks, model = pytest.importorskip("accelerate.hooks"), frozen(build())
    g8.hf.disable(expected := copy.deepcopy(model))
    hooks.add_hook_to_module(experts_of(model)[0], hooks.ModelHook())
    g8.hf.disable(model)
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_export_takes_dynamic_shapes_under_the_familys_names(name):
    plain = experts_of(build(name))[0]
    experts, tokens = frozen(plain), {0: torch.export.Dim("tokens", min=2, max=999)}
    for shapes in (dict.fromkeys(inspect.signature(plain.forward).parameters, tokens), (tokens,) * 3):
        program, inputs = torch.export.export(experts, tuple(routed()), dynamic_shapes=shapes), routed(tokens=17)
        assert torch.equal(program.module()(*inputs), experts(*inputs))


@torch.no_grad()
def test_chosen_by_the_config_on_a_compressed_tensors_folder(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = frozen(build("mixtral").bfloat16())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=g8.hf.BACKEND)
    twin, inputs = copy.deepcopy(model), routed()
    g8.hf.disable(twin)
    twin.load_state_dict({key: each for key, each in loaded.named_parameters() if "experts" in key}, strict=False)
    assert torch.equal(experts_of(loaded)[0](*inputs), experts_of(frozen(twin))[0](*inputs))
    assert logits(loaded).isfinite().all()


def test_chosen_by_the_config_under_selective_checkpointing():
    models = [build().train()]
    models[0].set_experts_implementation(g8.hf.BACKEND)
    models.append(copy.deepcopy(models[0]))
    policy = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    models[1].gradient_checkpointing_enable({"use_reentrant": False, "context_fn": policy})
    for model in models:
        logits(model).square().sum().backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in models))


def test_pickles_name_no_file_of_the_package(tmp_path):
    peft = pytest.importorskip("peft", "0.22")
    build("llama4_text").save_pretrained(tmp_path)
    lora = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    g8.hf.enable(trainable := build())
    torch.save([peft.get_peft_model(g8.hf.from_pretrained(tmp_path), lora), trainable], file := io.BytesIO())
    pickled = zipfile.ZipFile(file).read("archive/data.pkl")
    names = [argument for code, argument, _ in pickletools.genops(pickled) if code.name == "GLOBAL"]
    assert {name.split()[0] for name in names if "grouped_fp8" in name} == {"grouped_fp8", "grouped_fp8.hf"}
    assert len(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) == 2


class Quantizations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += "quantize_weight" in str(function) or "quantize_transposed" in str(function)
        return function(*args, **kwargs or {})


def generated(model, **options):
    prompt = torch.arange(1, 6, device=model.device)[None]
    options |= {"return_dict_in_generate": True, "output_logits": True, "min_new_tokens": 4, "max_new_tokens": 4}
    return torch.stack(model.generate(prompt, do_sample=False, **options).logits)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("beams", [1, 2])
def test_generate_quantizes_trainable_experts_once(device, name, beams, monkeypatch):
    model, made = build(name, device), []
    g8.hf.enable(model)
    stock = g8._linear.cache.fp8_weight
    monkeypatch.setattr(g8._linear.cache, "fp8_weight", lambda *arguments: made.append(1) or stock(*arguments))
    for _ in range(2):
        with Quantizations() as uncached:  # the cache hides its own from such a mode
            result = generated(model, num_beams=beams)
        assert (len(made), uncached.count) == (2, 0) and not _generation._caches
        assert torch.equal(result, generated(frozen(model), num_beams=beams))
        experts_of(model)[0].down_proj.data.mul_(2)  # which changes no version
        made.clear()


@torch.no_grad()
def test_a_new_prompt_on_the_same_sequence_sees_new_weights():
    g8.hf.enable(model := build())
    past, tokens = transformers.DynamicCache(), torch.arange(1, 6)[None]
    model(tokens, past_key_values=past)
    experts_of(model)[0].down_proj.data.mul_(2)
    expected = frozen(model)(tokens, past_key_values=copy.deepcopy(past)).logits
    assert torch.equal(model(tokens, past_key_values=past).logits, expected)
    assert torch.equal(logits(model), logits(frozen(model)))
