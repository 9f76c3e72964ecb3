.PHONY: test-vllm
test-integrations: test-vllm

# vLLM's libraries use torch's stable ABI, so it runs on .venv's torch, though it asks for a newer one.
test-vllm: WITH_VLLM := $(CURDIR)/build/vllm
test-vllm: install
	$(call layered_venv,$(WITH_VLLM))
	$(WITH_VLLM)/bin/python -m pip install --quiet --no-compile -r tests/environments/vllm.txt --no-warn-conflicts
	$(WITH_VLLM)/bin/python -m pip install --quiet --no-compile --no-deps 'vllm==0.35.*'
	$(WITH_VLLM)/bin/python -c 'import vllm; print("vllm", vllm.__version__)'
	OMP_NUM_THREADS=1 $(WITH_VLLM)/bin/python -m pytest -q tests/python/vllm_plugin
