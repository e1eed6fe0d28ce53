# The interpreter to ask uv for: a version or a path.
PYTHON ?= $(file <.python-version)
BIN := .venv/bin
UV ?= $(or $(shell command -v uv),build/uv/bin/uv)

export VLLM_NO_USAGE_STATS := 1

.PHONY: install demo test test-slow gpu-check gpu-kit node-report lint wheel FORCE
.PHONY: source-wheel sdist tree export pin prs check-wheel check-upstream check-kit

install: .venv/installed

# Python compiles only the modules that the demo imports, and must be able to cache them.
demo: .venv/installed-demo
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m examples.demo

test: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup -m "not slow and not release"

test-slow: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup -m slow

gpu-check: install
	$(BIN)/python -m tools.check.gpu_check

gpu-kit: install
	$(BIN)/python -m tools.check.gpu_kit.build $(if $(BASELINE),--baseline "$(BASELINE)")

# It measures the vllm on the path, which is the deployed one, or else the checkout's.
DEPLOYED := $(filter-out $(abspath $(BIN))/%,$(realpath $(shell command -v vllm)))
node-report: $(if $(DEPLOYED),,install)
	$(if $(MODEL)$(URL),,$(error Name a model or a server: make node-report MODEL=… or URL=…))
	$(if $(DEPLOYED),$(dir $(DEPLOYED)),$(BIN)/)python3 -m benchmarks.node \
		$(if $(MODEL),--model "$(patsubst ~/%,$(HOME)/%,$(MODEL))") $(if $(URL),--url "$(URL)") $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: | $(UV)
	$(find_python)
	rm -f dist/vllm-*.whl
	$(UV) build --python $(PYTHON) --wheel

source-wheel: .venv/created
	$(BIN)/python -m tools.build.source $(if $(filter 1,$(CONFIGURE_ONLY)),--configure-only) \
		$(if $(filter 1,$(WITHOUT_GITHUB)),--without-github)

sdist: | $(UV)
	$(find_python)
	$(UV) build --python $(PYTHON) --sdist

tree: .venv/created
	$(BIN)/python -m tools.submit.tree write

export: .venv/created
	$(BIN)/python -m tools.submit.tree export

pin: .venv/created
	$(if $(VERSION),,$(error Name a release: make pin VERSION=0.37.0))
	$(BIN)/python -m tools.build.pin $(VERSION)

prs: install
	$(BIN)/python -m tools.submit.prs $(ONLY)

check-wheel: install
	$(BIN)/python -m pytest --verbose tests/release/test_wheel.py

check-upstream: install
	$(BIN)/python -m pytest --verbose -rP tests/release/test_upstream.py

check-kit: install
	$(BIN)/python -m pytest --verbose tests/release/test_gpu_kit.py

# Any python3 can install uv. It runs outside the checkout, where a version manager would
# apply .python-version to it.
build/uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/build/uv"
	build/uv/bin/python -m pip install --quiet uv

# `uv run` downloads the interpreter if it is missing and uv's settings allow that.
define find_python
@$(UV) run --quiet --no-project --isolated --python $(PYTHON) python -c '' || { \
	echo "Python $(PYTHON) was not found, and uv could not download it. Install it with" \
		"\`$(UV) python install $(PYTHON)\` or your package manager, or name another" \
		"version from 3.12 to 3.14: make PYTHON=3.12 $(MAKECMDGOALS)" >&2; exit 1; }
endef

.venv/created: .python-version | $(UV)
	$(find_python)
	$(UV) venv --quiet --clear --python $(PYTHON) .venv
	$(UV) pip install --quiet --python $(BIN)/python pip uv
	@touch $@

# The install links to our modules, so only a new or removed one needs another.
build/inputs: FORCE
	@mkdir -p build
	@find vllm csrc patches -type f ! -name '*.pyc' | sort > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

BUILD_INPUTS := .venv/created build/inputs upstream.toml setup.py pyproject.toml \
	CMakeLists.txt tools/build/compose.py requirements/common.txt \
	$(wildcard patches/* csrc/*.h csrc/*/*)
INSTALL := $(UV) pip install --python $(BIN)/python --reinstall-package vllm --editable .

# Without bytecode, importing the engine takes over a minute.
.venv/installed: $(BUILD_INPUTS) requirements/bench.txt requirements/test.txt
	rm -rf build/__editable__.vllm-*
	$(INSTALL) --compile-bytecode --requirements requirements/test.txt
	$(BIN)/python -m compileall -qq -j 0 build/__editable__.vllm-* || true
	@touch $@ .venv/installed-demo

# The demo needs no test tools, and no CUDA kernels on a machine without a GPU.
.venv/installed-demo: $(BUILD_INPUTS)
	rm -rf build/__editable__.vllm-* .venv/installed
	$(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),,VLLM_GGUF_NVCC=none) $(INSTALL)
	@touch $@
