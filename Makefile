# Keep to GNU make 3.81 and POSIX sh: macOS ships nothing newer than that make and bash 3.2.
PYTHON ?= $(or $(shell sh make/venv.sh --python),$(error no usable Python))
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
DEV := $(VENV)/.dev
# Two files at a time: many tests mostly wait, and the tests of one file share their mpirun jobs.
TWO_AT_A_TIME := -n 2 --dist loadfile
# The tests start hundreds of short jobs, and each would compile every module that it imports anew.
unexport PYTHONDONTWRITEBYTECODE
# In a Slurm shell, mpirun would wait for ever for an srun of its own.
export HYDRA_LAUNCHER ?= fork

.PHONY: run test test-slow lint accuracy bench bench-more help always
.NOTPARALLEL:
.DEFAULT_GOAL := help

run: $(INSTALLED) ## Train MNIST with ZeRO-3 on 4 ranks; add flags with ARGS="..."
	$(BIN)/mpirun -n 4 $(BIN)/python -m minitrain.zero3 $(ARGS)

test: $(DEV) ## Run the tests
	$(BIN)/pytest $(TWO_AT_A_TIME) -p tests.own_cores

test-slow: $(DEV) ## Run the slow tests, except the course's
	$(BIN)/pytest $(TWO_AT_A_TIME) -m "slow and not live and not multihost" --ignore tests/course

lint: $(DEV) ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

accuracy: $(INSTALLED) ## Train the recipes on real data and check their accuracy (about an hour)
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

bench: $(VENV)/.bench ## Time training and sampling beside PyTorch, JAX and transformers; pick rows with ARGS="--only ..."
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-more: $(INSTALLED) ## Measure the guards, scaling, start-up and, as root, --overlap
	$(BIN)/python -m benchmarks.costs $(ARGS)

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | awk -F ':.*## ' '{printf "  make %-15s %s\n", $$1, $$2}'

# venv.sh looks at the environment every time, and touches the stamp only when it has installed something.
$(INSTALLED): always
	@sh make/venv.sh $@ setup.cfg --editable ".[plot]"

$(DEV): always
	@sh make/venv.sh $@ setup.cfg --editable ".[dev]"
	@touch -r $@ $(INSTALLED)

$(VENV)/.bench: $(INSTALLED)
	@sh make/venv.sh $@ setup.cfg --no-compile torch==2.13.0 transformers peft jax optax --editable ".[hf]"

include make/*.mk
