"""Whether a model's weights, gradients and optimiser state fit in memory."""

from minitrain.errors import UsageError
from minitrain.machine import available_memory
from minitrain.meter.formulas import Workload, model_state_bytes


def require_memory(zero_stage: str, work: Workload, largest_unit: int, ranks_on_machine: int) -> None:
    """Refuse before allocating: the kernel's answer to a model that is too large is a kill with no message."""
    transient = 3 * largest_unit * (8 if work.precision == "fp64" else 4)
    needed = (sum(model_state_bytes(zero_stage, work).values()) + transient) * ranks_on_machine
    if needed > (available := available_memory(ranks_on_machine)):
        raise UsageError(
            f"the model is too large for memory: its {work.parameters + work.frozen:,} parameters need about "
            f"{needed / 1e9:,.1f} GB on this machine at {zero_stage}, and {available / 1e9:,.1f} GB are available. "
            "`minitrain plan` shows what would fit"
        )
