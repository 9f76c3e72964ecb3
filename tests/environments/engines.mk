.PHONY: test-engines

ENGINES_AT_ONCE ?= 2

# The whole engines alone, in the environments of vllm.mk and sglang.mk.
test-engines: VLLM_TESTS = -n $(ENGINES_AT_ONCE) tests/python/vllm_plugin/test_vllm_engine.py
test-engines: SGLANG_TESTS = -n $(ENGINES_AT_ONCE) tests/python/sglang_plugin/test_sglang_engine.py
test-engines: has-gpu test-vllm test-sglang

.PHONY: has-gpu
has-gpu:
	@nvidia-smi -L 2>/dev/null | grep -q GPU || { echo "test-engines needs a GPU, and nvidia-smi lists none"; exit 1; }
