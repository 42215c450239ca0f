# Every target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin
# A process for each core, so a test that needs more threads asks, and they sleep while they wait.
# Keeping freed memory halves the time of Triton's interpreter.
SERIAL_PYTEST = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE \
	MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456 \
	$(BIN)/python -m pytest
PYTEST = $(SERIAL_PYTEST) --numprocesses=auto --maxprocesses=8 --dist=worksteal
# The default finder would lend this checkout's native modules to the copies that the tests install.
EDITABLE = --config-settings editable_mode=compat --editable
NATIVE_SOURCES = $(shell find csrc -type f)
# The tests that also run on the oldest torch, in this order. Those that fork come first: in a CUDA
# build, autograd refuses a forked child if torch.compile ran before the first backward pass.
CORE = $(addprefix tests/, \
	$(patsubst %,models/test_%.py,checkpoints stored files fit contrastive_loss descent rbm piaf) \
	$(patsubst %,ops/test_%.py,registered_ops registered_flows_and_slabs one_route signatures \
	  compiled_ops derivatives torch_modes flow_and_slab_modes op_errors random_streams sweep_draws \
	  energy_values site_values mean_field anneal_weights replica_exchange tempered_rounds \
	  masked_linear gated_affine made_inverse slab_draws slab_free_energy) \
	$(patsubst %,gpu/test_%.py,variants device_step replay))
ON_OLDEST_TORCH = CUDA_VISIBLE_DEVICES= PYTHONPATH=$(CURDIR):$(abspath $(VENV))/torch-2.11

.PHONY: demo test test-oldest test-kernels test-slow test-long lint bench kernel-costs gpu-check clean

demo: $(VENV)/installed
	$(BIN)/python examples/digits.py

test: $(VENV)/installed
	$(PYTEST)

# The native modules link no torch, so the same build serves. Of the GPU kernels' tests, only those
# under tests/gpu run, as the ops' would take minutes.
test-oldest: $(VENV)/installed $(VENV)/torch-2.11
	$(ON_OLDEST_TORCH) $(BIN)/python -c 'import torch; assert torch.__version__.startswith("2.11.")'
	$(ON_OLDEST_TORCH) $(SERIAL_PYTEST) $(filter-out tests/gpu/%,$(CORE))
	$(ON_OLDEST_TORCH) $(SERIAL_PYTEST) -m 'not slow and not long' $(filter tests/gpu/%,$(CORE))

# The op tests on the GPU kernels, in Triton's interpreter and in an emulation of CUDA.
test-kernels: $(VENV)/installed
	$(PYTEST) -m kernels

# Sanitizers, NEON, the GPU compilers, an install from a wheel, several ranks, the examples.
test-slow: $(VENV)/installed $(VENV)/triton-3.6
	$(PYTEST) -m 'slow and not long'

# What CI has no time for: Clang, planted faults, long training.
test-long: $(VENV)/installed
	$(PYTEST) -m long

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(find csrc tests tools -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu')

# DATA=folder adds the rows on MNIST, and rewrites the docs' figures. ARGS='--only TEXT' picks rows.
bench: $(VENV)/bench-installed
	PYTHONPATH=examples $(BIN)/python -m bench $(if $(DATA),--data=$(DATA)) $(ARGS)

# Registers, instructions and L2 traffic of the GPU samplers, without a GPU. ARGS=cuda picks rows.
kernel-costs: $(VENV)/installed
	@$(BIN)/python tools/kernel_costs.py $(ARGS)

# On a machine with an NVIDIA GPU. It installs nothing if $(PYTHON) has what it needs.
gpu-check:
	@if $(PYTHON) -c 'import numpy, pybind11, safetensors, setuptools, torch, tqdm, triton' 2>/dev/null; then \
	  PYTHONPATH=tools:$$PYTHONPATH $(PYTHON) -m gpu_check $(ARGS); \
	elif nvidia-smi >/dev/null 2>&1; then \
	  $(MAKE) $(VENV)/installed && PYTHONPATH=tools $(BIN)/python -m gpu_check $(ARGS); \
	else echo 'gpu-check: nvidia-smi finds no GPU' >&2; exit 2; fi

clean:
	rm -rf $(VENV) build dist out fastrbm.egg-info fastrbm/*.so

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	touch $@

$(VENV)/installed: $(VENV)/created pyproject.toml setup.py $(NATIVE_SOURCES)
	FASTRBM_REQUIRE_NATIVE=1 $(BIN)/python -m pip install --quiet $(EDITABLE) '.[all,dev]'
	touch $@

$(VENV)/bench-installed: $(VENV)/installed
	FASTRBM_REQUIRE_NATIVE=1 $(BIN)/python -m pip install --quiet $(EDITABLE) '.[bench]'
	touch $@

# The oldest release that is supported, which is the one that torch 2.11 brings.
$(VENV)/triton-3.6: | $(VENV)/created
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.6.0

# The oldest torch that is supported. On Linux it needs its CUDA libraries even to import: 4.5 GB.
$(VENV)/torch-2.11: | $(VENV)/created
	$(BIN)/python -m pip install --quiet --no-cache-dir --no-warn-conflicts --target $@.part \
	  --upgrade torch==2.11.0
	mv $@.part $@
