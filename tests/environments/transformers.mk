.PHONY: test-newest-transformers
test-integrations: test-newest-transformers

test-newest-transformers: NEWEST := $(CURDIR)/build/newest-transformers
test-newest-transformers: install
	$(call layered_venv,$(NEWEST))
	$(NEWEST)/bin/python -m pip install --quiet --upgrade transformers accelerate peft
	$(NEWEST)/bin/python -c 'import transformers; print("transformers", transformers.__version__)'
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python -m pytest -q -n 2 tests/python/hf tests/python/release \
	  tests/python/tools/test_model_config.py
