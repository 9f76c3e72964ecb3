.PHONY: test-sglang
test-integrations: test-sglang

SGLANG_TESTS ?= tests/python/sglang_plugin

# On .venv's torch, though SGLang asks for a newer one: torchvision and sglang-kernel are the releases built for it.
# With a GPU, SGLang needs its kernels. With none, its rotary embedding imports vLLM's.
test-sglang: WITH_SGLANG := $(CURDIR)/build/sglang
test-sglang: KERNELS = $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo sglang-kernel==0.4.5 || echo vllm==0.36.0)
test-sglang: install
	$(call layered_venv,$(WITH_SGLANG))
	$(WITH_SGLANG)/bin/python -m pip install --quiet --no-compile -r tests/environments/sglang.txt --no-warn-conflicts
	$(WITH_SGLANG)/bin/python -m pip install --quiet --no-compile --no-deps 'sglang==1.0.*' 'torchvision==0.26.*' $(KERNELS)
	$(WITH_SGLANG)/bin/python -c 'from importlib.metadata import version; print("sglang", version("sglang"))'
	OMP_NUM_THREADS=1 $(WITH_SGLANG)/bin/python -m pytest -q $(SGLANG_TESTS)
