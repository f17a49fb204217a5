"""Language models in Hugging Face's format, from a program. See docs/fine-tuning.md."""

from minitrain.interop.huggingface.reading import load_model, load_weights
from minitrain.interop.huggingface.tokenizer import load_tokenizer
from minitrain.interop.huggingface.writing import save_model

__all__ = ["load_model", "load_tokenizer", "load_weights", "save_model"]
