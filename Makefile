# Each target does its own set-up, in .venv and build/. PYTHON picks the interpreter that .venv is made from.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
export G8_BUILD_DIR := $(CURDIR)/build/cmake
CXX_SOURCES = $(shell find csrc tests/cpp bench -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
SITE_PACKAGES = import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: demo test test-integrations test-newest-transformers sanitize bench lint format wheel install clean

# With no GPU to run them on, the kernels are not worth minutes of compiling.
demo: export G8_CUDA ?= $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo AUTO || echo OFF)
demo: install
	python -m grouped_fp8 demo

test: install
	cmake -B $(G8_BUILD_DIR) -DG8_TESTS=ON
	cmake --build $(G8_BUILD_DIR)
	ctest --test-dir $(G8_BUILD_DIR) --output-on-failure
	OMP_NUM_THREADS=1 pytest -q -n 2

# Tests that need an environment of their own.
test-integrations: test-newest-transformers

# This environment sees .venv's packages after its own, so torch and our wheel are not installed twice.
test-newest-transformers: NEWEST := $(CURDIR)/build/newest-transformers
test-newest-transformers: install
	python -m venv --without-pip $(NEWEST)
	python -c '$(SITE_PACKAGES)' > "$$($(NEWEST)/bin/python -c '$(SITE_PACKAGES)')/base.pth"
	$(NEWEST)/bin/python -m pip install --quiet --upgrade transformers accelerate peft
	$(NEWEST)/bin/python -c 'import transformers; print("transformers", transformers.__version__)'
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python -m pytest -q -n 2 tests/python/hf tests/python/release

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
	clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.ready
	ruff format .
	ruff check --fix .
	clang-format -i $(CXX_SOURCES)

wheel: $(VENV)/.ready
	rm -rf dist build/lib.*
	pip wheel --verbose --no-build-isolation --no-deps --wheel-dir dist .

install: wheel
	pip install --quiet --force-reinstall --no-deps dist/*.whl

clean:
	rm -rf build dist python/*.egg-info

$(VENV)/.ready: requirements-dev.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -r requirements-dev.txt
	touch $@
