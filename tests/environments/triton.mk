.PHONY: test-triton
test-integrations: test-triton

# The Triton backend in Triton's interpreter, on a GPU if there is one, and compiled by torch's Triton and the newest.
test-triton: NEWEST := $(CURDIR)/build/newest-triton
test-triton: PYTEST := -m pytest -q -n 2 -o pythonpath=tests/python
test-triton: install
	OMP_NUM_THREADS=1 TRITON_INTERPRET=1 python $(PYTEST) tests/triton_backend/test_interpreted.py tests/triton_backend/test_forms.py
	OMP_NUM_THREADS=1 GROUPED_FP8_PORTABLE=triton python $(PYTEST) tests/triton_backend/test_forms.py tests/triton_backend/test_targets.py
	$(call layered_venv,$(NEWEST))
	$(NEWEST)/bin/python -m pip install --quiet --upgrade --no-deps triton
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python $(PYTEST) tests/triton_backend/test_targets.py
