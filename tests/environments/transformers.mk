.PHONY: test-newest-transformers test-trl
test-integrations: test-newest-transformers test-trl

test-newest-transformers: NEWEST := $(CURDIR)/build/newest-transformers
test-newest-transformers: install
	$(call layered_venv,$(NEWEST))
	$(NEWEST)/bin/python -m pip install --quiet --upgrade transformers accelerate peft
	$(NEWEST)/bin/python -c 'import transformers; print("transformers", transformers.__version__)'
	G8_EVERY_RECIPE=1 OMP_NUM_THREADS=1 $(NEWEST)/bin/python -m pytest -q -n 2 tests/python/hf tests/python/release \
	  tests/python/tools/test_model_config.py -k 'not frozen_weights_refuse and not in_a_new_process'

test-trl: WITH_TRL := $(CURDIR)/build/trl
test-trl: install
	$(call layered_venv,$(WITH_TRL))
	$(WITH_TRL)/bin/python -m pip install --quiet --no-compile 'trl==1.21.*' 'datasets==5.2.*'
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(WITH_TRL)/bin/python -m pytest -q tests/python/hf/test_hf_trl.py
