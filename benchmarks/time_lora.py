"""Time a LoRA step on SmolLM2, in fp32 on one core, with an adapter beside every Linear: minitrain | peft"""

import sys

import numpy as np

from benchmarks.timing import SMOLLM2
from benchmarks.turns import Clock

RANK, TOKENS, VOCABULARY = 8, 256, 49_152


def time_minitrain() -> None:
    from minitrain import Settings, Trainer, nn
    from minitrain.interop.huggingface.reading import read_published

    clock, source = Clock(1, 0, 1), f"hf:{SMOLLM2}"
    windows = np.random.default_rng(0).integers(0, VOCABULARY, (clock.ticks, TOKENS + 1))
    settings = Settings(
        stage="ddp", optimizer="adamw", lr=1e-4, batch_size=1, lora_rank=RANK, init_from=source
    )
    model, examples = read_published(source).model(), (windows[:, :-1], windows[:, 1:])
    clock.run(Trainer(model, examples, (), settings, loss=nn.token_cross_entropy).step)


def time_peft() -> None:
    import peft
    import torch
    import transformers

    torch.set_num_threads(1)
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model, x = peft.get_peft_model(base, config).train(), torch.randint(VOCABULARY, (1, TOKENS))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        model(x, labels=x, use_cache=False).loss.backward()
        optimizer.step()

    Clock(1, 0, 1, f"transformers {transformers.__version__}, peft {peft.__version__}").run(step)


if __name__ == "__main__":
    {"minitrain": time_minitrain, "peft": time_peft}[sys.argv[1]]()
