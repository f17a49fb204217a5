"""A program: what the installed transformers makes of each folder that is named, as JSON."""

import json
import sys

import transformers

PROMPT, MESSAGES = "Boxer!", [{"role": "user", "content": "zwölf"}]


def described(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(folder, dtype="auto", output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    given = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**given, do_sample=False, max_new_tokens=20)[0].tolist()
    return {
        "complaints": [name for name, found in report.items() if found],
        "prompt": given.input_ids[0].tolist(),
        "logits": model(**given).logits[0].tolist(),
        "sampled": tokens[given.input_ids.shape[1] :],
        "specials": [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token],
        "chat": tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True),
    }


if __name__ == "__main__":
    print(
        json.dumps({"version": transformers.__version__} | {name: described(name) for name in sys.argv[1:]})
    )
