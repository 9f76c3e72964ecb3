# Each target does its own set-up, in .venv and build/. PYTHON picks the interpreter that .venv is made from.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
export G8_BUILD_DIR := $(CURDIR)/build/cmake
CXX_SOURCES = $(shell find csrc tests/cpp bench -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
SITE_PACKAGES = import sysconfig; print(sysconfig.get_path("purelib"))

# Makes an environment in the folder $(1). It sees .venv's packages after its own, so torch and our wheel are not
# installed twice.
define layered_venv
python -m venv --without-pip $(1)
python -c '$(SITE_PACKAGES)' > "$$($(1)/bin/python -c '$(SITE_PACKAGES)')/base.pth"
endef

.PHONY: demo test test-integrations sanitize bench lint format wheel release install clean

# With no GPU to run them on, the kernels are not worth minutes of compiling.
demo: export G8_CUDA ?= $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo AUTO || echo OFF)
demo: install
	python -m grouped_fp8 demo

test: install
	cmake -B $(G8_BUILD_DIR) -DG8_TESTS=ON
	cmake --build $(G8_BUILD_DIR)
	ctest --test-dir $(G8_BUILD_DIR) --output-on-failure
	OMP_NUM_THREADS=1 pytest -q -n 2

# Tests that need an environment of their own. Each of these files adds its target to this one.
test-integrations:
include tests/environments/*.mk

# Needs a Hopper GPU. Without torch's cache, each tensor is an allocation whose ends the sanitizer knows.
sanitize: install
	for tool in memcheck racecheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --kernel-name kns=2g8 --error-exitcode 1 \
	    pytest -q -m sanitized || exit 1; \
	done

bench: install
	python -m bench

lint: $(VENV)/.ready
	ruff check .
	ruff format --check .
	mypy
	PYTHONPATH=python lint-imports --no-cache
	clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.ready
	ruff format .
	ruff check --fix .
	clang-format -i $(CXX_SOURCES)

wheel: $(VENV)/.ready
	rm -rf dist build/lib.*
	pip wheel --verbose --no-build-isolation --no-deps --wheel-dir dist .

# The wheel for other machines: every GPU, CUDA 12 and 13 drivers, and glibc 2.28. Needs micromamba, mamba or conda.
release: $(VENV)/.ready
	.ci/build-release

install: wheel
	pip install --quiet --force-reinstall --no-deps dist/*.whl

clean:
	rm -rf build dist python/*.egg-info

$(VENV)/.ready: requirements-dev.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -r requirements-dev.txt
	touch $@
