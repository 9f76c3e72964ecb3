.PHONY: test-vllm
test-integrations: test-vllm

VLLM_RELEASES ?= 0.35 0.36
VLLM_TESTS ?= tests/python/vllm_plugin

# vLLM's libraries use torch's stable ABI, so it runs on .venv's torch, though it asks for a newer one. The releases
# share one environment, and each lies in a folder of its own. The vision models need torchvision, as built for that
# torch.
test-vllm: WITH_VLLM := $(CURDIR)/build/vllm
test-vllm: install
	$(call layered_venv,$(WITH_VLLM))
	$(WITH_VLLM)/bin/python -m pip install --quiet --no-compile -r tests/environments/vllm.txt --no-warn-conflicts
	$(WITH_VLLM)/bin/python -m pip install --quiet --no-compile --no-deps 'torchvision==0.26.*'
	set -e; for release in $(VLLM_RELEASES); do \
	  folder=$(WITH_VLLM)/$$release; \
	  $(WITH_VLLM)/bin/python -m pip install --quiet --no-compile --no-deps --upgrade --target $$folder "vllm==$$release.*"; \
	  export OMP_NUM_THREADS=1 PYTHONPATH=$$folder$(if $(PYTHONPATH),:$(PYTHONPATH)); \
	  $(WITH_VLLM)/bin/python -c 'from importlib.metadata import version; print("vllm", version("vllm"))'; \
	  $(WITH_VLLM)/bin/python -m pytest -q $(VLLM_TESTS); \
	done
