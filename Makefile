PYTHON ?= python3
# The major version of CUDA that the driver supports: 13, or 12 for an older one.
CUDA ?= $(shell nvidia-smi 2>/dev/null | grep -q 'CUDA Version: 12' && echo 12 || echo 13)
# PyPI's torch needs CUDA 13, so an older driver gets one of PyTorch's own builds.
TORCH_12 := torch==2.11.0 --extra-index-url https://download.pytorch.org/whl/cu128
TORCH ?= $(if $(filter 12,$(CUDA)),$(TORCH_12),torch==2.13.0)
COMMA := ,
# macOS has no CUDA, and runs on WebGPU.
HAS_CUDA := $(filter-out Darwin,$(shell uname -s))
EXTRAS := dev,webgpu$(if $(HAS_CUDA),$(COMMA)cuda$(CUDA))
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench validators

demo: $(VENV)/.installed
	@mkdir -p build
	$(if $(HAS_CUDA),$(BIN)/opfuse-opt examples/decoder_layer.mlir -p to-cuda --remarks --emit cubin -o build/decoder_layer.cubin)
	$(BIN)/opfuse-run examples/decoder_layer.mlir --check

# Many tests start a process, which is slow without cached bytecode.
test: $(VENV)/.installed-torch
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy opfuse
	$(BIN)/lint-imports

# Dawn and naga, with which the tests check WGSL if they are there. It needs Node.js.
validators:
	npm install --prefix tests/wgsl --ignore-scripts --no-package-lock --no-audit --no-fund

bench: $(VENV)/.installed-torch
	$(BIN)/python -m benchmarks --plot docs/gemm_rows.svg

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "opfuse needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	@touch $@

# The interpreter and the front ends are tested against these, and the benchmarks' peers come through torch.
# torch's OpInfo database imports expecttest.
$(VENV)/.installed-torch: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile $(TORCH) 'transformers==5.*' jax expecttest
	@touch $@
