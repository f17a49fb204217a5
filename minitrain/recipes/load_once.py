"""Every rank loads the data, but only one downloads and parses it."""

from collections.abc import Callable
from typing import TypeVar

from minitrain.comm import Communicator
from minitrain.comm.shared_errors import on_each_rank
from minitrain.data import Data
from minitrain.data.text.text_data import Text
from minitrain.errors import UsageError
from minitrain.train.settings import Settings

Loaded = TypeVar("Loaded", Data, Text)


def load_everywhere(
    load: Callable[[str | None, str | None], Loaded], settings: Settings, comm: Communicator
) -> Loaded:
    """Rank 0 goes first, and the others then `load(source, test source)` as it found them."""
    with comm.without_deadline():
        first = on_each_rank(
            comm, lambda: load(settings.data, settings.test_data) if comm.rank == 0 else None
        )
        sources = (first.source, first.test_source) if first else (None, None)
        source, test = comm.all_gather_objects(sources)[0]
        loaded = on_each_rank(comm, lambda: first or load(source, test))
    if len(set(comm.all_gather_objects(loaded.fingerprint))) > 1:
        raise UsageError(f"{loaded.source} does not hold the same data on every machine")
    return loaded
