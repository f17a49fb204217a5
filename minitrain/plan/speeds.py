"""How fast a rank computes and sends, and how many examples it has to get through."""

from dataclasses import dataclass

from minitrain.train.settings import Settings


@dataclass(frozen=True)
class Speeds:
    """Of one rank."""

    bandwidth: float  # Bytes sent per second, while receiving as many.
    latency: float  # Seconds per message.
    samples_per_second: float  # Through the whole model, when it has nobody to wait for.
    ranks_per_machine: int = 1
    local_bandwidth: float = 0.0

    def bandwidth_among(self, neighbours: int, ranks: int) -> float:
        """For a group that lies within a block of so many consecutive ranks, in a job of `ranks`."""
        is_local = ranks <= self.ranks_per_machine or self.ranks_per_machine % neighbours == 0
        return self.local_bandwidth if is_local and self.local_bandwidth else self.bandwidth


def busiest_examples(settings: Settings, ranks: int) -> int:
    """In a step. The first replica is dealt the first micro-batch of every round, and the others wait for it."""
    micro_batch = settings.micro_batch_on(ranks)
    full_rounds, rest = divmod(settings.batch_size, micro_batch * settings.replicas_on(ranks))
    return full_rounds * micro_batch + min(rest, micro_batch)
