"""`minitrain export`: the weights of a run, as a safetensors file or a Hugging Face folder."""
