"""Quantizes a real model as it loads and saves it. A new process then loads that, generates, and trains a LoRA adapter.

Needs peft. The adapter learns one made-up fact, so a few steps show that it trains.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments

import grouped_fp8 as g8

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIONS: dict[str, Any] = {"device_map": DEVICE, "dtype": torch.bfloat16 if DEVICE == "cuda" else torch.float32}
QUESTION, ANSWER = "What is the name of my lighthouse?", "Your lighthouse is called Old Marmalade."


def quantize(name: str, recipe: g8.RecipeName, folder: Path) -> None:
    model = g8.hf.from_pretrained(name, recipe, device_map=DEVICE)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    print(f"saved {model.get_memory_footprint() / 2**30:.2f} GiB to {folder}", flush=True)


def prompt_for(tokenizer: Any, question: str) -> list[int]:
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def ask(model: Any, tokenizer: Any, question: str, tokens: int) -> None:
    prompt = torch.tensor([prompt_for(tokenizer, question)], device=DEVICE)
    reply = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, do_sample=False)
    print(f"> {question}\n{tokenizer.decode(reply[0, prompt.shape[1] :], skip_special_tokens=True)}", flush=True)


def train(folder: Path, steps: int, tokens: int) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder / "fp8")
    model = g8.hf.from_pretrained(folder / "fp8", **OPTIONS)
    ask(model, tokenizer, "Why does a lighthouse flash?", tokens)

    experts = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], target_parameters=experts)
    model = peft.get_peft_model(model, lora)
    prompt, answer = prompt_for(tokenizer, QUESTION), [*tokenizer.encode(ANSWER), tokenizer.eos_token_id]
    example = {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
    options = {"learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "no", "report_to": []}
    arguments = TrainingArguments(str(folder), max_steps=steps, gradient_checkpointing=True, **options)
    Trainer(model, arguments, train_dataset=[example]).train()
    model.save_pretrained(folder / "adapter")
    ask(model.eval(), tokenizer, QUESTION, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets the FP8 checkpoint in fp8/ and the adapter in adapter/")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub name or a folder")
    parser.add_argument("--recipe", choices=("tensorwise", "rowwise", "blockwise", "mxfp8"), default="rowwise")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--train-only", action="store_true", help="start from the checkpoint in the folder")
    arguments = parser.parse_args()
    if arguments.train_only:
        train(arguments.folder, arguments.steps, arguments.tokens)
    else:
        quantize(arguments.model, arguments.recipe, arguments.folder / "fp8")
        sys.exit(subprocess.call([sys.executable, *sys.argv, "--train-only"]))


if __name__ == "__main__":
    main()
