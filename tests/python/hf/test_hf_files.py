"""A checkpoint's files as `load_state_dict` takes them, and what survives loading and saving."""

import json
import shutil
import warnings

import pytest
import saved_families
import torch
from hf_models import (
    BLOCKWISE,
    EXPORTED,
    build,
    edit_config,
    experts_of,
    files_of,
    frozen,
    load_eager,
    load_natively,
    logits,
    rewrite,
    round_weights,
    settings_of,
    transformers,
    weights_of,
    write_checkpoint,
)
from reference import quantized, raw
from saved_families import FAMILIES

import grouped_fp8 as g8
from grouped_fp8.hf._formats import FINE_GRAINED_FAMILIES

RELEASED = EXPORTED.parents[1] / "release" / "fixtures" / "0.2.0" / "folders"
pytestmark = pytest.mark.filterwarnings("ignore:grouped_fp8.hf.*(vLLM|SGLang)")


@torch.no_grad()
def assert_restored(model, *states):
    """After its parameters are wiped, the states bring its logits back."""
    tokens = torch.arange(1, 16)[None]
    expected = model(tokens).logits
    for parameter in model.parameters():
        parameter.zero_()
    for state in states:
        assert not model.load_state_dict(state, strict=False).unexpected_keys
    assert torch.equal(model(tokens).logits, expected)


@pytest.mark.parametrize("folder", [*sorted(EXPORTED.glob("*-*")), *sorted(RELEASED.iterdir())], ids=lambda f: f.name)
def test_exported_and_released_files(folder):
    assert_restored(g8.hf.from_pretrained(folder), files_of(folder))


@pytest.mark.parametrize("natively", [False, True])
@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
def test_a_fine_grained_checkpoint_one_tensor_at_a_time(name, natively, tmp_path, monkeypatch):
    write_checkpoint(build(name, moe_intermediate_size=128), tmp_path, "blockwise", BLOCKWISE)
    model = load_natively(tmp_path / "fp8", monkeypatch) if natively else g8.hf.from_pretrained(tmp_path / "fp8")
    g8.hf.enable(model)
    assert_restored(model, *({key: each} for key, each in files_of(tmp_path / "fp8").items()))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp4"])
def test_gpt_oss_with_a_square_down_one_tensor_at_a_time(recipe, tmp_path):
    model = frozen(build("gpt_oss", intermediate_size=128), recipe)
    model.save_pretrained(tmp_path)
    assert_restored(model, *({key: each} for key, each in files_of(tmp_path).items()))


@torch.no_grad()
def test_skipped_layers_are_updated_from_files_too(tmp_path):
    g8.hf.enable(model := build("mixtral", num_hidden_layers=2), freeze=True, skip="*.0")
    model.save_pretrained(tmp_path)
    assert_restored(model, files_of(tmp_path))


@pytest.mark.parametrize("name", ["gpt_oss", "mixtral"])
def test_a_trainer_resumes(name, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1, 96, (2, 12))]
    options = {"max_steps": 2, "save_steps": 1, "learning_rate": 1e-2, "report_to": [], "disable_tqdm": True}
    models = [frozen(build(name)) for _ in range(2)]
    for model, start in zip(models, (None, str(tmp_path / "checkpoint-1")), strict=True):
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **options)
        transformers.Trainer(model, arguments, train_dataset=rows).train(start)
    assert torch.equal(raw(experts_of(models[1])[0].down_proj), raw(experts_of(models[0])[0].down_proj))
    torch.testing.assert_close(logits(models[1]), logits(models[0]))


@pytest.mark.parametrize("source", ["plain", "fine-grained"])
@torch.no_grad()
def test_a_draft_layer_and_cache_scales_are_carried_over(source, tmp_path):
    model = build("deepseek_v3", num_hidden_layers=2, moe_intermediate_size=128, num_nextn_predict_layers=1)
    write_checkpoint(model, tmp_path, "blockwise", BLOCKWISE)
    folder, scale = tmp_path / ("twin" if source == "plain" else "fp8"), "model.layers.0.self_attn.k_scale"
    edit_config(folder, num_hidden_layers=1)
    rewrite(folder, lambda state: state.update({scale: torch.tensor(0.5)}))
    extras = {key: each for key, each in files_of(folder).items() if ".layers.1." in key or key == scale}
    model = g8.hf.from_pretrained(folder, None if source == "fine-grained" else "rowwise")
    model.save_pretrained(tmp_path / "saved", max_shard_size="300KB")
    saved, settings = files_of(tmp_path / "saved"), settings_of(tmp_path / "saved")
    assert len(extras) > 20
    assert all(
        saved[key].dtype == each.dtype and saved[key].float().equal(each.float()) for key, each in extras.items()
    )

    layer = "model.layers.1.mlp.experts.0.up_proj"
    if source == "plain":  # an engine must not take the draft's experts for FP8
        is_match = pytest.importorskip("compressed_tensors.utils.match").match_name
        ignored = [
            any(is_match(name, each) for each in settings["ignore"]) for name in (layer, layer.replace("1", "0"))
        ]
        assert ignored == [True, False] and settings["kv_cache_scheme"]["type"] == "float"
    else:
        assert settings["quant_method"] == "fp8" and "model.layers.1.mlp.gate" in settings["modules_to_not_convert"]
    assert_restored(model, saved | {scale: torch.tensor(2.0)})
    model.save_pretrained(tmp_path / "updated", save_original_format=False)
    assert files_of(tmp_path / "updated")[scale] == 2


@torch.no_grad()
def test_settings_that_name_no_method(tmp_path):
    """As ModelOpt 0.31 wrote them."""
    shutil.copytree(EXPORTED / "modelopt-tensor", tmp_path, dirs_exist_ok=True)
    settings = {key: each for key, each in settings_of(tmp_path).items() if key != "quant_method"}
    edit_config(tmp_path, quantization_config=settings | {"producer": {"name": "modelopt", "version": "0.31.0"}})
    assert torch.equal(
        logits(g8.hf.from_pretrained(tmp_path)), logits(g8.hf.from_pretrained(EXPORTED / "modelopt-tensor"))
    )


@torch.no_grad()
def test_experts_whose_store_dtype_is_mxfp4(tmp_path):
    """As MiMo's are."""

    def pack(state):
        for key in [key for key in state if ".experts." in key]:
            state[key], state[key + "_scale"] = quantized(state[key], "mxfp4", True)

    (plain := build()).save_pretrained(tmp_path)
    rewrite(tmp_path, pack)
    edit_config(tmp_path, quantization_config=BLOCKWISE | {"store_dtype": "mxfp4"})
    assert torch.equal(logits(g8.hf.from_pretrained(tmp_path)), logits(frozen(plain, "mxfp4")))


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("format", ["fp8", "compressed-tensors"])
@torch.no_grad()
def test_either_format_on_request(recipe, format, tmp_path):
    model = frozen(build(moe_intermediate_size=128), recipe)
    model.save_pretrained(tmp_path, checkpoint_format=format)
    assert settings_of(tmp_path)["quant_method"].endswith(format)
    assert torch.equal(logits(g8.hf.from_pretrained(tmp_path)), logits(model))
    assert_restored(model, files_of(tmp_path))


def test_a_format_that_cannot_hold_the_scales_is_refused(tmp_path):
    with pytest.raises(ValueError, match="checkpoint_format must be"):
        frozen(build()).save_pretrained(tmp_path, checkpoint_format="fp8")


@torch.no_grad()
def test_blockwise_is_saved_in_the_format_whose_blocks_vllm_pads(tmp_path):
    plain = build(moe_intermediate_size=256)
    frozen(plain, "blockwise").save_pretrained(tmp_path)
    assert settings_of(tmp_path)["quant_method"] == "fp8" and FAMILIES.keys() >= FINE_GRAINED_FAMILIES
    theirs = load_eager(tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    torch.testing.assert_close(weights_of(experts_of(theirs)[0]), round_weights(experts_of(plain)[0], "blockwise"))


def test_mxfp4_names_fp8_activations(tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    frozen(build(), "mxfp4").save_pretrained(tmp_path)
    (ours,) = library.QuantizationConfig.model_validate(settings_of(tmp_path)).config_groups.values()
    assert ours.input_activations == library.preset_name_to_scheme("MXFP4xFP8", []).input_activations


@pytest.mark.parametrize(
    ("name", "recipe", "message"),
    [
        ("gpt_oss", "rowwise", "neither vLLM nor SGLang.*mxfp4"),
        ("qwen3_moe", "blockwise", "neither vLLM nor SGLang.*share a block"),
        ("qwen3_moe", "mxfp4", "for SGLang, pass checkpoint_format='fp8'"),
        ("gpt_oss", "mxfp4", None),
        ("qwen3_moe", "rowwise", None),
    ],
)
def test_saving_says_what_an_engine_cannot_load(name, recipe, message, tmp_path):
    model = frozen(build(name), recipe)
    with warnings.catch_warnings() if message is None else pytest.warns(UserWarning, match=message):
        warnings.simplefilter("error" if message is None else "always")
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "recipe", "warns"),
    [("glm4_moe", "rowwise", True), ("deepseek_v3", "blockwise", True), ("deepseek_v3", "rowwise", False)],
)
def test_saving_says_where_sglang_would_fuse_a_plain_shared_expert(name, recipe, warns, tmp_path, recwarn):
    frozen(saved_families.build(name), recipe).save_pretrained(tmp_path)
    assert any("--disable-shared-experts-fusion" in str(each.message) for each in recwarn) == warns


@torch.no_grad()
def test_a_model_whose_layers_were_disabled_first_is_saved_plain(tmp_path):
    model = frozen(build())
    for part in (model.model.layers[0], model):
        g8.hf.disable(part)
        model.save_pretrained(tmp_path)
        torch.testing.assert_close(logits(load_eager(tmp_path)), logits(model))


def test_fp8_values_alone_are_not_cast_into_a_plain_layer():
    state = {"model.layers.0.self_attn.q_proj.weight": torch.ones(128, 128).to(torch.float8_e4m3fn)}
    with pytest.raises(RuntimeError, match="must come together with its scale"):
        frozen(build()).load_state_dict(state, strict=False)


def by_name(folder, config, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **options)


@pytest.mark.parametrize("as_json", [False, True])
@torch.no_grad()
def test_the_config_class_loads_as_from_pretrained_does(as_json, tmp_path):
    build(num_hidden_layers=2).save_pretrained(tmp_path)
    recipe = g8.Recipe("mxfp8", fold=True)
    config, expected = g8.hf.GroupedFp8Config(recipe, skip="*.0"), g8.hf.from_pretrained(tmp_path, recipe, skip="*.0")
    for _ in range(2):  # as a trainer loads its reference
        model = by_name(tmp_path, json.loads(config.to_json_string()) if as_json else config)
        assert torch.equal(logits(model), logits(expected))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(g8.hf.from_pretrained(tmp_path / "saved")), logits(expected))
    assert experts_of(model.dequantize())[1].down_proj.dtype == torch.float32


@pytest.mark.parametrize("name", ["compressed-tensors-channel", "modelopt-channel"])
@torch.no_grad()
def test_the_config_class_on_a_quantized_checkpoint(name):
    expected = logits(g8.hf.from_pretrained(EXPORTED / name))
    assert torch.equal(logits(by_name(EXPORTED / name, g8.hf.GroupedFp8Config())), expected)


def test_the_config_class_checks_its_recipe():
    with pytest.raises(ValueError, match="GroupedFp8Config: recipe must be one of"):
        g8.hf.GroupedFp8Config("int8")
