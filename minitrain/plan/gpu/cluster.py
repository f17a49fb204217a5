"""A cluster's rates from the data sheets, and the shares of them that real runs reach."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Cluster:
    """Rates are per GPU and second. Links carry as much in each direction."""

    name: str
    peak_flops: float  # Dense, in 16 bits.
    memory: float
    memory_bandwidth: float
    local_bandwidth: float  # NVLink, within a machine.
    network_bandwidth: float
    ranks_per_machine: int = 8
    latency: float = 5e-6  # Of a message. Assumed, not fitted.

    # Fitted by benchmarks/planner_published.py.
    product_share: float = 0.79  # Of the peak, in matrix products.
    # Bytes that a forward pass moves per byte of activations. Backward moves twice that.
    memory_traffic: float = 3.0
    local_share: float = 0.59  # Of NVLink's rate, in collectives.
    flash_share: float = 0.41  # Of the products' rate, in flash attention.

    def ring_seconds(self, size: float, ranks: int, stride: int, in_all_reduce: bool = False) -> float:
        """A reduce-scatter or all-gather of `size` bytes, in a group of `ranks` that lie `stride` apart.

        A ring enters and leaves each machine once, and can use the network links of all its members there. It pays
        the latency at every machine. For a whole all-reduce, NCCL has a tree that pays it only at every level.
        """
        rate, local = self.local_share * self.local_bandwidth, self._in_one_machine(ranks, stride)
        if local < ranks:
            rate = min(rate, local * self.network_bandwidth)
        hops = math.log2(ranks) if in_all_reduce else math.log2(local) + ranks / local - 1
        return size * (ranks - 1) / ranks / rate + hops * self.latency

    def all_to_all_seconds(self, size: float, ranks: int, stride: int) -> float:
        """Each rank deals `size` bytes out evenly. What goes to other machines has only its own network link."""
        local = self._in_one_machine(ranks, stride)
        within = (local - 1) / (self.local_share * self.local_bandwidth)
        return size / ranks * max(within, (ranks - local) / self.network_bandwidth) + self.latency * (
            ranks > 1
        )

    def send_seconds(self, size: float, ranks: int, stride: int) -> float:
        """From each rank of a group to the next, over the slowest link that any of them has."""
        is_local = self._in_one_machine(ranks, stride) == ranks
        rate = self.local_share * self.local_bandwidth if is_local else self.network_bandwidth
        return size / rate + self.latency

    def _in_one_machine(self, ranks: int, stride: int) -> int:
        """How many of a group's ranks share a machine."""
        return min(ranks, max(self.ranks_per_machine // stride, 1))


_A100 = Cluster("A100", 312e12, 80e9, 2.0e12, 300e9, 200e9 / 8)
_H100 = Cluster("H100", 989e12, 80e9, 3.35e12, 450e9, 400e9 / 8, product_share=0.57)
CLUSTERS = {"a100": _A100, "h100": _H100}

PROVENANCE = (
    "This models Megatron-LM's 16-bit kernels, FlashAttention and NCCL, not minitrain's own code. Three constants were "
    "fitted to 17 Megatron-LM runs on A100s: the products' share of the peak, the memory traffic of all other work, "
    "and the share of NVLink's rate. Two were fitted to 16 runs of MosaicML's LLM Foundry: flash attention's rate, "
    "and the H100's share of its peak. Other software can be much slower; docs/planner.md has the errors."
)
