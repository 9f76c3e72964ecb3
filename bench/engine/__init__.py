"""A whole vLLM engine with our backend, against the same engine with its own."""
