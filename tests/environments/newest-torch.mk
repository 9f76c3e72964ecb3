.PHONY: newest-torch test-newest-torch
test-integrations: test-newest-torch

WITH_NEWEST_TORCH := $(CURDIR)/build/newest-torch
newest-torch test-newest-torch: NEWEST := $(WITH_NEWEST_TORCH)

newest-torch: install
	$(call layered_venv,$(NEWEST))
	$(NEWEST)/bin/python -m pip install --quiet --no-compile --upgrade --no-warn-conflicts torch
	$(NEWEST)/bin/python -c 'import torch; print("torch", torch.__version__)'

# The wheel that the oldest torch built, in the tests that lean on torch's compiler and autograd.
test-newest-torch: newest-torch
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python -m pytest -q -n 2 tests/python/release tests/python/ops/test_host.py \
	  $(patsubst %,tests/python/linear/test_%.py,cache compile module transforms) \
	  $(patsubst %,tests/python/moe/test_%.py,layer_backward moe split_backward)
