"""PyTorch's tensor layouts, weights in both directions, and a check against a twin model."""
