"""All that reads or writes the formats of PyTorch and Hugging Face."""
