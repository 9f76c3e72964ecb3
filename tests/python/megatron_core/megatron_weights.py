import re

import torch


def stacked(model, read=lambda parameter: parameter):
    """A copy of what `read` gives for each parameter. Megatron's own experts are stacked, and named, as ours are."""
    parts = {}
    for name, parameter in model.named_parameters():
        plain_name, is_one_expert = re.subn(r"local_experts\.\d+\.", "", name)
        value = read(parameter).detach()
        parts.setdefault(plain_name, []).append(value[None] if is_one_expert else value)
    return {name: torch.cat(values) for name, values in parts.items()}
