.PHONY: test-torchtitan test-torchtitan-0.4
test-integrations: test-torchtitan test-torchtitan-0.4

test-torchtitan: TITAN := $(CURDIR)/build/torchtitan
test-torchtitan: install
	$(call layered_venv,$(TITAN))
	$(TITAN)/bin/python -m pip install --quiet torchtitan==0.2.2
	$(TITAN)/bin/python -c 'import grouped_fp8.torchtitan'
	OMP_NUM_THREADS=1 $(TITAN)/bin/python -m pytest -q tests/python/titan tests/python/release/test_release_surface.py

# It needs torch 2.15 or later, so it also sees the newest torch's packages. Python reads a.pth before base.pth.
test-torchtitan-0.4: TITAN := $(CURDIR)/build/torchtitan-0.4
test-torchtitan-0.4: newest-torch
	$(call layered_venv,$(TITAN))
	$(WITH_NEWEST_TORCH)/bin/python -c '$(SITE_PACKAGES)' > "$$($(TITAN)/bin/python -c '$(SITE_PACKAGES)')/a.pth"
	$(TITAN)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts -r tests/environments/torchtitan-0.4.txt
	$(TITAN)/bin/python -m pip install --quiet --no-compile --no-deps torchtitan==0.4.0 attn-gym==0.0.17
	$(TITAN)/bin/python -c 'import grouped_fp8.torchtitan'
	OMP_NUM_THREADS=1 $(TITAN)/bin/python -m pytest -q tests/python/titan_override
