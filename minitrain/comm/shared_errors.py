"""Raise an error on all ranks if any of them meets it, so that none waits and it is printed once."""

from collections.abc import Callable
from typing import TypeVar, cast

from minitrain.comm import Communicator
from minitrain.errors import RunError, UsageError, explained

T = TypeVar("T")


def on_each_rank(comm: Communicator, work: Callable[[], T]) -> T:
    """Return this rank's result, unless any rank's work was refused: then raise that on all of them."""
    result: T | None = None
    failure: Exception | None = None
    try:
        result = work()
    except (UsageError, RunError) as error:
        failure = (RunError if isinstance(error, RunError) else UsageError)(str(error))
    except OSError as error:
        failure = explained(error)
    for shared in comm.all_gather_objects(failure):
        if shared is not None:
            raise shared
    return cast(T, result)


def on_first_rank(comm: Communicator, work: Callable[[], T]) -> T:
    """Every rank gets rank 0's result, which should be small."""
    result = on_each_rank(comm, work if comm.rank == 0 else lambda: None)
    return cast(T, comm.all_gather_objects(result)[0])
