"""Generates text with a real mixture-of-experts model whose experts run in FP8.

With --compare, it then gives each recipe's mean KL divergence from the unquantized model, on the same text.
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import grouped_fp8 as g8
import grouped_fp8.hf

RECIPES = {
    **{name: g8.Recipe(name) for name in ("tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp4")},
    "folded": g8.Recipe("mxfp8", fold=True),
}


def compare(model: Any, tokens: Tensor, prompt_length: int) -> None:
    def log_probabilities() -> Tensor:
        return model(tokens[:, :-1]).logits[0].float().log_softmax(-1)

    exact = log_probabilities()
    for name, recipe in RECIPES.items():
        grouped_fp8.hf.enable(model, recipe)
        divergences = (exact.exp() * (exact - log_probabilities())).sum(-1)
        prompt, reply = divergences[: prompt_length - 1], divergences[prompt_length - 1 :]
        print(f"{name}: KL of the reply {reply.mean():.4f} (median {reply.median():.4f}), prompt {prompt.mean():.2f}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub name or a folder")
    parser.add_argument("--prompt", default="Explain how a lighthouse works, and why its light flashes.")
    parser.add_argument("--recipe", choices=RECIPES, default="rowwise")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--compare", action="store_true")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    # Float32 on the CPU, where bfloat16 is slow.
    options: dict[str, Any] = {"device_map": device, "dtype": torch.bfloat16 if device == "cuda" else torch.float32}
    model = grouped_fp8.hf.from_pretrained(arguments.model, RECIPES[arguments.recipe], **options)
    print(f"{model.get_memory_footprint() / 2**30:.2f} GiB of weights, on the {g8.backend(device)} backend")
    chat = [{"role": "user", "content": arguments.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    tokens = model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)
    prompt_length = inputs["input_ids"].shape[1]
    print(tokenizer.decode(tokens[0, prompt_length:], skip_special_tokens=True, clean_up_tokenization_spaces=False))
    if arguments.compare:
        del model
        compare(AutoModelForCausalLM.from_pretrained(arguments.model, **options), tokens, prompt_length)


if __name__ == "__main__":
    main()
