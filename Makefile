PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: serve test lint bench clients agents pi-task gpu-check sanitize

serve: $(VENV)/.runtime  ## make serve ARGS="Qwen/Qwen3-4B --port 8080"
	$(BIN)/hotzone serve $(ARGS)

# Two processes share the cores, so neither may spin while it waits.
test: $(VENV)/.dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev build/hotzone
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build && $(BIN)/mypy --config-file ../pyproject.toml -p hotzone
	cd build && $(BIN)/lint-imports ../pyproject.toml

# make bench ARGS="--vllm ENV ..."; docs/measurements.md has the options.
bench: $(VENV)/.dev
	$(BIN)/python benchmarks/peers.py $(ARGS)

# Runs Codex, opencode and pi from PATH against a real server, in a network namespace that has loopback alone.
clients: $(VENV)/.dev
	$(BIN)/python -c "from hotzone.models.loading.hub import locate; locate('HuggingFaceTB/SmolLM2-135M-Instruct', weights=True)"
	HF_HUB_OFFLINE=1 unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/python benchmarks/clients.py $(ARGS)'

# Nothing is steered in these, and the namespace is of the same kind. `agents` runs all three clients, and `pi-task` has
# pi mend small bugs.
agents: SCRIPT = unsteered
pi-task: SCRIPT = pi_task
agents pi-task: $(VENV)/.dev
	$(BIN)/python -c "from hotzone.models.loading.hub import locate; from hotzone.server.engine.settings import DEFAULT_MODEL; locate(DEFAULT_MODEL, weights=True)"
	HF_HUB_OFFLINE=1 unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/python benchmarks/$(SCRIPT).py $(ARGS)'

# It takes $(VENV) or $(PYTHON) if either has the libraries, and then needs no network. Otherwise it installs them.
READY_PYTHON = $(firstword $(foreach python,$(wildcard $(BIN)/python) $(PYTHON),\
	$(shell $(python) server/gpu_check/libraries.py 2>/dev/null && echo $(python))))
gpu-check: build/hotzone
	$(if $(READY_PYTHON),,$(MAKE) $(VENV)/.runtime && $(BIN)/pip install --quiet 'triton>=3.6')
	PYTHONPATH=build$${PYTHONPATH:+:$$PYTHONPATH} $(or $(READY_PYTHON),$(BIN)/python) -m hotzone.server.gpu_check $(ARGS)

# Looks for races and stray accesses in the GPU kernels. ttsem pins its own torch and Triton, and needs Python 3.12 or 3.13.
sanitize: build/hotzone .venv-ttsem/bin/ttsem
	PYTHONPATH=build .venv-ttsem/bin/python tests/sanitize_kernels.py

TTSEM_PYTHON = $(firstword $(foreach python,$(PYTHON) python3.13 python3.12,\
	$(shell $(python) -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 12), (3, 13)))' 2>/dev/null && echo $(python))))
.venv-ttsem/bin/ttsem:
	$(or $(TTSEM_PYTHON),$(error ttsem needs Python 3.12 or 3.13: run make sanitize PYTHON=/path/to/python3.13)) -m venv .venv-ttsem
	.venv-ttsem/bin/pip install 'ttsem[triton]==0.1.0'

# The four source folders under their import name, for tools that cannot follow setuptools' mapping.
build/hotzone:
	mkdir -p $@
	for folder in compression kernels models server; do ln -s ../../$$folder $@/$$folder; done

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install --editable '.[dev]'
	touch $@
