"""Models in Hugging Face's format: finding, reading and writing their folders and tokenizers."""
