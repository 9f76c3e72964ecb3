"""What the plugins for vLLM and SGLang share. Nothing here imports an engine."""

BACKEND = "grouped_fp8"  # what an engine's command line calls us
