"""`minitrain plan --gpu`: a transformer's training step on a cluster of GPUs, with the kernels used there."""
