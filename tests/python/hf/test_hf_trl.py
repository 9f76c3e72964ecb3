"""TRL's own trainers, set up as docs/fine-tuning.md says. `make test-trl` installs TRL."""

import copy
from types import SimpleNamespace

import pytest
import torch
from cases import relative_error
from hf_models import BLOCKWISE, build, files_of, frozen, logits, transformers, write_checkpoint
from reference import FP8

import grouped_fp8 as g8

trl = pytest.importorskip("trl")
rollouts = pytest.importorskip("trl.generation.vllm_generation")
peft = pytest.importorskip("peft", "0.22")
datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
PROMPTS = [f"w{first} w{first + 1} w{first + 2}" for first in range(3, 7)]
ROWS = {
    "SFT": {"text": [prompt + " w40 w41 w42" for prompt in PROMPTS]},
    "DPO": {"prompt": PROMPTS, "chosen": [" w40 w41"] * 4, "rejected": [" w50 w51"] * 4},
    "GRPO": {"prompt": PROMPTS},
}


@pytest.fixture(autouse=True)
def no_usage_reports(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def save_with_tokenizer(model, folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(96)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def low_words(completion_ids, **_):
    return [-sum(ids) / len(ids) for ids in completion_ids]


def trainer_for(method, folder, with_lora):
    options = {"max_steps": 4, "learning_rate": 1e-2 if with_lora else 1e-3, "logging_steps": 1, "report_to": []}
    options |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    extras = {"train_dataset": datasets.Dataset.from_dict(ROWS[method])}
    if method == "GRPO":
        options |= {"num_generations": 4, "max_completion_length": 4, "beta": 0.1}
        extras["reward_funcs"] = low_words
    if with_lora:
        extras["peft_config"] = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=EXPERTS)
        options["model_init_kwargs"] = {"quantization_config": g8.hf.GroupedFp8Config("rowwise")}
    else:
        options["model_init_kwargs"] = {"experts_implementation": g8.hf.BACKEND}
    arguments = getattr(trl, method + "Config")(str(folder / "output"), **options)
    trainer = getattr(trl, method + "Trainer")(save_with_tokenizer(build(), folder), args=arguments, **extras)
    if not with_lora:
        g8.hf.enable(trainer.model)
    return trainer


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("method", ROWS)
def test_from_a_checkpoint_to_a_server_ready_folder(method, with_lora, tmp_path):
    trainer = trainer_for(method, tmp_path, with_lora)
    model = trainer.model
    learners = {key: each.clone() for key, each in model.named_parameters() if "experts" in key and each.requires_grad}
    assert len(learners) == (4 if with_lora else 2)
    assert any(each.dtype == FP8 for each in model.parameters()) == with_lora
    trainer.train()
    assert not any(torch.equal(model.get_parameter(key), before) for key, before in learners.items())

    first, *_, last = (entry for entry in trainer.state.log_history if "loss" in entry)
    if method == "GRPO":  # the policy and its reference start as one
        assert first["kl"] < 1e-6 < last["kl"]
    else:
        assert last["loss"] < first["loss"]
        assert method == "SFT" or abs(first["rewards/chosen"]) + abs(first["rewards/rejected"]) < 1e-3

    with torch.no_grad():
        trained = logits(model.eval())
        if with_lora:
            model = model.merge_and_unload()
        else:
            g8.hf.enable(model, freeze=True)
        model.save_pretrained(tmp_path / "served")
        errors = (logits(g8.hf.from_pretrained(tmp_path / "served")) - trained).norm(dim=-1) / trained.norm(dim=-1)
    assert errors.median() < (0.08 if with_lora else 1e-6)


def sent_to_vllm(model):
    """TRL's own iterator over the weights. Its constructor would start vLLM."""
    generation = object.__new__(rollouts.VLLMGeneration)
    accelerator = SimpleNamespace(state=SimpleNamespace(deepspeed_plugin=None, fsdp_plugin=None))
    generation.model, generation._dist = model, rollouts.DistributedBackend(accelerator)
    return dict(generation._iter_named_params())


def with_adapters(model, parameters):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=parameters, init_lora_weights=False)
    torch.manual_seed(1)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("parameters", [None, [], EXPERTS], ids=["no adapter", "attention", "experts"])
@pytest.mark.parametrize(("name", "recipe"), [("mixtral", "rowwise"), ("gpt_oss", "mxfp4"), ("llama4_text", "mxfp8")])
@torch.no_grad()
def test_grpo_sends_vllm_the_merged_and_dequantized_weights(name, recipe, parameters, tmp_path):
    build(name).save_pretrained(tmp_path / "base")
    model = g8.hf.from_pretrained(tmp_path / "base", recipe)
    model = model if parameters is None else with_adapters(model, parameters)
    g8.hf.disable(exact := copy.deepcopy(model))
    (exact if parameters is None else exact.merge_and_unload()).save_pretrained(tmp_path / "exact")
    sent, expected = sent_to_vllm(model), files_of(tmp_path / "exact")
    assert sent.keys() == expected.keys()
    assert max(relative_error(sent[key], each) for key, each in expected.items() if each.any()) < 1e-6


def test_grpo_is_refused_a_quantized_checkpoints_weights(tmp_path):
    write_checkpoint(build(moe_intermediate_size=128), tmp_path, "blockwise", BLOCKWISE)
    frozen(build()).save_pretrained(tmp_path / "ours")
    for folder in ("fp8", "ours"):
        with pytest.raises(ValueError, match="cannot send an engine the weights of a quantized checkpoint"):
            sent_to_vllm(with_adapters(g8.hf.from_pretrained(tmp_path / folder), EXPERTS))
