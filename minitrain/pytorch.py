"""Your own model against PyTorch: weights both ways, and a check of training. See docs/pytorch.md."""

from minitrain.interop.pytorch.check import check
from minitrain.interop.pytorch.state_dict import from_state_dict, to_state_dict

__all__ = ["check", "from_state_dict", "to_state_dict"]
