# Every target does its own set-up. Pass options through ARGS: make reproduce ARGS="--profile smoke"
PYTHON ?= python3
REPORT_DIR = results

# An active conda environment made from environment.yml has the stack already; otherwise use .venv.
ifneq ($(and $(CONDA_PREFIX),$(wildcard $(CONDA_PREFIX)/conda-meta/nbval-*.json),$(wildcard $(CONDA_PREFIX)/conda-meta/pytorch-*.json)),)
ENV := $(CONDA_PREFIX)
INSTALL := "$(ENV)/bin/python" -m pip install --quiet --no-deps --no-build-isolation --editable .
else
ENV := .venv
INSTALL := $(PYTHON) -m venv .venv && .venv/bin/python -m pip install --quiet --editable ".[test,dask,femnist]"
endif

BIN := $(ENV)/bin
# The mark names this checkout, since several can share one conda environment.
MARK := $(ENV)/.fedlib-$(firstword $(shell pwd | cksum))

.PHONY: reproduce test lint setup lab notebooks figures bench gpu-check report

reproduce: setup
	$(BIN)/fedlib reproduce $(ARGS)

test: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder \
		--nbval-lax --nbval-current-env notebooks tests

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

setup: $(MARK)

$(MARK): pyproject.toml
	@echo "Installing fedlib into $(ENV). PyTorch is large, so the first time takes some minutes." >&2
	$(INSTALL)
	@rm -f $(ENV)/.fedlib-* && touch $@

lab: setup
	$(BIN)/jupyter lab notebooks

notebooks: setup
	$(BIN)/fedlib reproduce --profile quick --keep-outputs $(ARGS)

report: setup
	private=$$(mktemp -d) && trap 'rm -r "$$private"' EXIT && \
	$(BIN)/python -m nbconvert notebooks/report/report.ipynb --execute --to html --no-input \
		--template-file notebooks/report/page.html.j2 --output-dir "$(REPORT_DIR)" \
		--KernelManager.transport=ipc --KernelManager.ip="$$private/kernel"

figures:
	cp results/paper-cpu/figures/pfedla_protocols_cells.png figures

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

# Until there has been a set-up, a Python that has PyTorch is used as it is: GPU machines are often offline.
ifeq ($(wildcard $(MARK))$(MAKECMDGOALS),gpu-check)
HAS_TORCH := $(shell $(PYTHON) -c "import torch" 2>/dev/null && echo yes)
endif
gpu-check: $(if $(HAS_TORCH),,setup)
	$(if $(HAS_TORCH),$(PYTHON),$(BIN)/python) -m benchmarks.gpu_check
