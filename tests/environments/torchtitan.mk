.PHONY: test-torchtitan
test-integrations: test-torchtitan

test-torchtitan: TITAN := $(CURDIR)/build/torchtitan
test-torchtitan: install
	$(call layered_venv,$(TITAN))
	$(TITAN)/bin/python -m pip install --quiet torchtitan==0.2.2
	$(TITAN)/bin/python -c 'import grouped_fp8.torchtitan'
	OMP_NUM_THREADS=1 $(TITAN)/bin/python -m pytest -q tests/python/titan tests/python/release/test_release_surface.py
