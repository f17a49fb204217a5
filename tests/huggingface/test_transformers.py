"""Published and tiny models, here and in transformers. `make test-huggingface` installs that and runs these."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from minitrain import Communicator, Engine, models, nn, optim
from minitrain.cli.main import main
from minitrain.huggingface import load_tokenizer
from minitrain.interop.huggingface.reading import FORMATS, read_published
from minitrain.interop.safetensors_file import read_tensor, shapes_in
from minitrain.models.generation import with_weights
from minitrain.nn.arrays import LazyWeights
from minitrain.nn.checks.relative_error import relative_error
from minitrain.recipes.blueprint import Blueprint
from minitrain.train.init_from import open_weights
from tests.huggingface import tiny
from tests.ranks import on_ranks

pytestmark = pytest.mark.live

DISTILGPT2, SMOLLM2 = "hf:distilbert/distilgpt2", "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "My Design in this Book is not to explain the Properties of Light by Hypotheses, but to propose and prove "
    "them by Reason and 1704 Experiments.\n\n<|endoftext|>  Naïve café, 😀 and the Light of the Light."
)


def in_transformers(source, dtype):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = source.removeprefix("hf:")
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval(), AutoTokenizer.from_pretrained(name)


def batch(source):
    tokens = load_tokenizer(source).encode(TEXT).astype(np.int64)
    return tokens[:40].reshape(2, 20), tokens[1:41].reshape(2, 20)


def write_reference(source, path):
    """transformers' logits and gradients in fp64. Its own loss, with `labels=`, would be taken in fp32."""
    import torch

    (model, tokenizer), (x, targets) = in_transformers(source, "float64"), map(torch.tensor, batch(source))
    assert load_tokenizer(source).encode(TEXT).tolist() == tokenizer.encode(TEXT, add_special_tokens=False)
    logits = model(x).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
    gradients = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
    save_file(gradients | {"logits": logits.detach().numpy()}, path)
    return source, path.absolute()


def differences(comm, *cases):
    """With tensor parallelism over all ranks: for each case, that of the logits, and the gradients' largest."""
    found = []
    for source, path in cases:
        published, (x, targets) = read_published(source), batch(source)
        engine = Engine(published.model(), optim.SGD(), precision="fp64", tp_size=comm.size, comm=comm)
        engine.load_weights(published.weights())
        logits, cache = engine.forward(x)
        engine.backward(nn.token_cross_entropy(logits, targets)[1], cache, mean_over=len(x))
        stored = LazyWeights(shapes_in(path), lambda name, path=path: read_tensor(path, name))
        theirs, ours = FORMATS[published.architecture].to_ours(stored, published.shape), engine.gradients()
        assert ours.keys() == theirs.keys()
        held = engine.placement["stages"][0]["parameters"]  # With a second copy of a tied weight.
        assert comm.size == 1 or held < 0.6 * sum(gradient.size for gradient in ours.values())
        worst = np.max([relative_error(ours[name], theirs[name]) for name in ours])
        found.append((relative_error(logits, stored["logits"]), worst))
    return found


def test_distilgpt2s_logits_and_gradients_agree_in_fp64():
    found = differences(Communicator(), write_reference(DISTILGPT2, Path("reference")))
    Path("reference").unlink()
    print(found)
    assert np.max(found) < 1e-9


def tiny_llamas():
    """As transformers 4 spells them, and one that version 5 has saved again, in shards."""
    sources = [
        tiny.write_llama("untied"),
        tiny.write_llama("tied", tie_word_embeddings=True, rope_scaling=tiny.LLAMA_3),
    ]
    for part in in_transformers("tied", "float32"):
        part.save_pretrained("saved", max_shard_size="4KB")
    assert not Path("saved/model.safetensors").exists()
    return [os.path.abspath(source) for source in (*sources, "saved")]


@pytest.mark.parametrize("sources", [tiny_llamas, lambda: [SMOLLM2]], ids=["tiny", "full_size"])
def test_llamas_logits_and_gradients_agree_on_one_rank_and_on_three_tensor_ranks(sources):
    """Even in fp64, transformers takes RMSNorm and the rotary angles in fp32, which sets the bound."""
    cases = [write_reference(source, Path(f"reference{number}")) for number, source in enumerate(sources())]
    found = [differences(Communicator(), *cases), *on_ranks(3, differences, *cases)]
    for _, path in cases:
        path.unlink()
    print(found)
    assert np.max(found) < 1e-5


@pytest.mark.parametrize("source", [DISTILGPT2, SMOLLM2])
def test_greedy_sampling_gives_its_text(source, capsys):
    model, tokenizer = in_transformers(source, "float32")
    greedy = (source, "--tokens", "20", "--temperature", "0", "--prompt")
    for prompt in ("The colours of the rainbow are", "日本語の文章を"):
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=20)
        assert (
            tiny.sample(capsys, *greedy, prompt)
            == tokenizer.decode(tokens[0], skip_special_tokens=True) + "\n"
        )
    if source == SMOLLM2:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        given = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
        *answer, end = model.generate(**given, do_sample=False, max_new_tokens=20)[
            0, given.input_ids.shape[1] :
        ]
        assert end == 2
        assert (
            tiny.sample(capsys, *greedy, question[0]["content"], "--chat") == tokenizer.decode(answer) + "\n"
        )


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Each run has learned to go on from "Boxer!" with "zwölf", and to stop there."""
    folder = tmp_path_factory.mktemp("exports")
    rows = [
        {"prompt": "Boxer!", "completion": "zwölf"},
        {"messages": [{"role": "user", "content": "f"}, {"role": "assistant", "content": "w"}]},
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tensors = tiny.tensors() | {"wte.weight": tiny.llama_tensors()["lm_head.weight"][:, : tiny.WIDTH].copy()}
    tensors["wpe.weight"] = np.tile(tensors["wpe.weight"], (3, 1))
    gpt2 = tiny.add_chat_tokenizer(
        tiny.write(folder / "source-gpt2", tensors, vocab_size=261, n_positions=36)
    )
    llama = tiny.write_llama(folder / "source-llama", rope_scaling=tiny.LLAMA_3)
    runs = {
        "gpt2": {"recipe": "gpt", "init_from": gpt2},
        "llama": {"recipe": "llama", "init_from": llama},
        "characters": {"recipe": "llama", "layers": 1, "heads": 4, "kv_heads": 2, "width": 16},
    }
    common = {
        "data": str(folder / "rows.jsonl"),
        "context": 32,
        "batch_size": 2,
        "train_steps": 80,
        "lr": 0.05,
    }
    for name, settings in runs.items():
        run = tiny.trained(folder / f"{name}-run", **common, **settings)
        assert main(["export", run, "--to", str(folder / name)]) == 0
    return [str(folder / name) for name in runs]


@pytest.mark.filterwarnings("ignore:there is no test set")
@pytest.mark.parametrize("version", ["4.57", "5"])
def test_an_export_gives_the_runs_logits_and_stops_at_its_token(version, exports):
    env = dict(os.environ)
    if version == "4.57":
        if "TRANSFORMERS_4" not in env:
            pytest.skip(
                "TRANSFORMERS_4 names no folder with that version; `make test-huggingface` installs one"
            )
        env["PYTHONPATH"] = env["TRANSFORMERS_4"]
    program = Path(__file__).with_name("in_transformers.py")
    job = subprocess.run([sys.executable, program, *exports], env=env, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    found = json.loads(job.stdout)
    assert found["version"].startswith(version)
    for folder in exports:
        theirs, blueprint = found[folder], Blueprint.from_source(f"{folder}-run")
        model, tokenizer = blueprint.model(), blueprint.open_tokenizer()
        weights, start = open_weights(f"{folder}-run", model), tokenizer.start_token
        prompt = [start] * (start is not None) + tokenizer.encode("Boxer!").tolist()
        logits, _ = with_weights(model, weights).forward(np.array([prompt]), nn.Context(training=False))
        ours = list(
            models.generate(model, weights, prompt, context=32, temperature=0, stop=tokenizer.stop_tokens)
        )
        assert not theirs["complaints"] and theirs["prompt"] == prompt
        assert relative_error(logits[0], np.array(theirs["logits"])) < 1e-5
        assert tokenizer.decode(ours) == "zwölf" and theirs["sampled"] == [*ours, tokenizer.end_token]
        assert theirs["specials"] == ([None, "\0", None] if start is None else ["<go>", "<end>", "<pad>"])
        assert theirs["chat"] == tokenizer.chat_text([{"role": "user", "content": "zwölf"}], True)
