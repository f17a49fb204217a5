# Each framework gets a venv of its own: torch-xla pins an old torch, and the two PyTorch ones take 13 GB.
ORACLES := jax mlx xla torch
ORACLE_VENVS := $(ORACLES:%=.venv-%/.installed)

.PHONY: oracles oracles-ci record-oracles

oracles: $(DEV) $(ORACLE_VENVS) ## Check every recipe against JAX, MLX, torch-xla and PyTorch (installs 14 GB)
	$(BIN)/pytest -m live tests/oracles
	.venv-torch/bin/python -c "import scipy, torchvision"
	.venv-torch/bin/pytest -m live tests/data

oracles-ci: $(DEV) .venv-jax/.installed .venv-mlx/.installed .venv-torch-cpu/.installed ## In fp64: JAX, MLX and PyTorch
	$(BIN)/pytest -m live tests/oracles -k "fp64 and (jax or mlx or torch-)"

record-oracles: $(DEV) $(ORACLE_VENVS) ## Remake the recorded references and print the docs' table
	$(BIN)/python -m tests.oracles.record $(ARGS)

.venv-torch/.installed: ALSO := --editable ".[torchvision]" scipy pytest hypothesis

$(ORACLE_VENVS): .venv-%/.installed: setup.cfg
	test -x .venv-$*/bin/python || $(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --no-compile $(or $(ALSO),--editable ".[$*]")
	@touch $@
