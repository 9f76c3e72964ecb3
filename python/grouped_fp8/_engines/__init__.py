"""What the plugins for vLLM and SGLang share. Nothing here imports an engine."""

import sys

BACKEND = "grouped_fp8"  # what an engine's command line calls us


def is_on_command_line(flag: str) -> bool:
    """`flag` is an option and its value, which may be spelt in any way that an engine takes."""
    words, wanted = (text.lower().replace("-", "_").replace("=", " ") for text in (" ".join(sys.argv), flag))
    return f"{wanted.lstrip('_')} " in f"{words} "
