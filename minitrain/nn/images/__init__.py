"""The layers that take images, as (N, H, W, C)."""
