"""Whole models in vLLM and SGLang with our backend, against the same engines with their own."""
