# These download published weights from the Hugging Face Hub, into its usual cache.
.PHONY: test-huggingface test-smollm2 gpt2-losses gpt2-memory

TRANSFORMERS_4 := $(CURDIR)/.venv-torch-cpu/transformers-4

test-huggingface: .venv-torch-cpu/transformers-4/.installed ## Check GPT-2, Llama, masked losses and exports against transformers
	TRANSFORMERS_4="$(TRANSFORMERS_4)" .venv-torch-cpu/bin/pytest -m live tests/huggingface -k "not full_size"

test-smollm2: .venv-torch-cpu/.installed ## Check SmolLM2's logits and gradients in fp64, on 1 and 3 ranks
	.venv-torch-cpu/bin/pytest -m live tests/huggingface -k full_size

gpt2-losses: $(VENV)/.hf ## Reproduce llm.c's ten losses with GPT-2 124M under ZeRO-3 on 2 ranks
	$(BIN)/python -m benchmarks.gpt2_losses $(ARGS)

gpt2-memory: $(VENV)/.hf ## Measure each stage's peak memory for GPT-2 124M on 4 ranks (needs 14 GB)
	$(BIN)/python -m benchmarks.gpt2_memory $(ARGS)

$(VENV)/.hf: $(INSTALLED)
	@sh make/venv.sh $@ setup.cfg --editable ".[hf]"

# The one PyTorch that CI installs, for every live test that needs no torchvision.
.venv-torch-cpu/.installed: always
	@sh make/venv.sh $@ setup.cfg --no-compile torch==2.13.0 transformers hypothesis --editable ".[hf]"

# Only the packages that the older version needs others of. The tests put this folder first on the path.
.venv-torch-cpu/transformers-4/.installed: | .venv-torch-cpu/.installed
	.venv-torch-cpu/bin/python -m pip install --quiet --no-compile --no-deps --upgrade --target $(@D) \
		"transformers==4.57.*" "huggingface_hub<1" "tokenizers==0.22.*" requests urllib3
	@touch $@
