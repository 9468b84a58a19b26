# Every target does its own set-up. Pass options through ARGS: make reproduce ARGS="--profile smoke"
# PYTHON names the interpreter to set up with. By default it is the first on the path that will do.
REPORT_DIR = results

# An active conda environment made from environment.yml has the stack already; otherwise use .venv.
# Paths are left to the shell, since make would split them at a space.
ifeq ($(shell ls "$$CONDA_PREFIX"/conda-meta/nbval-*.json "$$CONDA_PREFIX"/conda-meta/pytorch-*.json >/dev/null 2>&1 && echo yes),yes)
ENV = $$CONDA_PREFIX
else ifneq ($(findstring :,$(CURDIR)),)
# Python refuses to make an environment whose path holds a colon.
ENV = $${XDG_CACHE_HOME:-$$HOME/.cache}/fedlib/venv-$(firstword $(shell pwd -P | cksum))
else
ENV = .venv
endif
BIN = $(ENV)/bin
RUN = "$(BIN)/python" -m

.PHONY: reproduce published-row test lint setup lab notebooks figures bench gpu-check report

reproduce: setup
	$(RUN) fedlib.cli reproduce $(ARGS)

published-row: setup
	$(RUN) fedlib.cli reproduce --profile paper-cpu --only 18 -p resume results/paper-cpu \
		-p to_train nothing --out results/published-row $(ARGS)

test: lint
	$(RUN) pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder \
		--nbval-lax --nbval-current-env notebooks tests

lint: setup
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

setup:
	@sh scripts/setup.sh "$(ENV)"

# The server starts in the checkout: it cannot open a link to anything above its own folder.
lab: setup
	$(RUN) jupyterlab --LabApp.default_url=/lab/tree/notebooks

notebooks: setup
	$(RUN) fedlib.cli reproduce --profile quick --keep-outputs $(ARGS)

report: setup
	"$(BIN)/python" notebooks/report/build.py "$(REPORT_DIR)"

figures:
	cp results/paper-cpu/figures/pfedla_cells.png figures/

bench: setup
	$(RUN) benchmarks $(ARGS)

# Until there has been a set-up, a Python that has PyTorch is used as it is: GPU machines are often offline.
ifeq ($(wildcard .venv/.fedlib-*)$(MAKECMDGOALS),gpu-check)
HAS_TORCH := $(shell "$(or $(PYTHON),python3)" -c "import torch" 2>/dev/null && echo yes)
endif
gpu-check: $(if $(HAS_TORCH),,setup)
	$(if $(HAS_TORCH),"$(or $(PYTHON),python3)" -m,$(RUN)) benchmarks.gpu_check
