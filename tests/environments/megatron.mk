.PHONY: test-megatron
test-integrations: test-megatron

# On .venv's torch, without Transformer Engine. Megatron-Core needs Python 3.12; on an older one, the tests are skipped.
test-megatron: MEGATRON := $(CURDIR)/build/megatron
test-megatron: install
	$(call layered_venv,$(MEGATRON))
	$(MEGATRON)/bin/python -m pip install --quiet --no-compile 'megatron-core==0.21.0; python_version >= "3.12"'
	OMP_NUM_THREADS=1 $(MEGATRON)/bin/python -m pytest -q tests/python/megatron_core
