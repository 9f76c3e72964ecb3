"""What `--moe-backend` calls us. This imports nothing from vLLM, so it loads beside any release."""

BACKEND = "grouped_fp8"
