"""Measures each recipe's KL divergence from an unquantized model, on its own replies: python -m bench.divergence

Needs transformers and about 8 GB of memory. It runs on a GPU if there is one.
"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import grouped_fp8 as g8
import grouped_fp8.hf

from .fold_error import MODEL
from .harness import recipes, table

PROMPTS = (
    "Explain how a lighthouse works, and why its light flashes.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A train covers 212 km at 80 km/h. How long does it take? Show your steps.",
    "Raconte l'histoire d'un chat qui découvre la mer.",
    "What were the main causes of the First World War?",
    "Draft a polite email that asks a landlord to repair a heater.",
    "How do enzymes speed up chemical reactions?",
    "Plan three days in Kyoto for a family with small children.",
)
REPLY_TOKENS = 64
RECIPES = {
    **recipes("mxfp4", "rowwise", "tensorwise", "blockwise", "mxfp8"),
    "mxfp8, folded": g8.Recipe("mxfp8", fold=True),
    "mxfp4, floor": g8.Recipe("mxfp4", rounding="floor"),
}


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, device_map=device)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    inputs = inputs.to(device)
    tokens = model.generate(**inputs, min_new_tokens=REPLY_TOKENS, max_new_tokens=REPLY_TOKENS, do_sample=False)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, REPLY_TOKENS - 1), value=1)
    options = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0), "use_cache": False}

    def log_probabilities() -> torch.Tensor:
        return model(tokens[:, :-1], **options, logits_to_keep=REPLY_TOKENS).logits.log_softmax(-1)

    exact, rows = log_probabilities(), []
    for name, recipe in RECIPES.items():
        grouped_fp8.hf.enable(model, recipe)
        rounded = log_probabilities()
        divergences = (exact.exp() * (exact - rounded)).sum(-1)
        figures = divergences.mean(), divergences.median(), divergences.mean(1).min(), divergences.mean(1).max()
        agreement = (exact.argmax(-1) == rounded.argmax(-1)).float().mean()
        rows.append([name, *(f"{each:.3f}" for each in figures), f"{agreement:.1%}"])
        print(*rows[-1], flush=True)
    print(table(["recipe", "mean", "median", "best reply", "worst reply", "same top token"], rows))


if __name__ == "__main__":
    main()
