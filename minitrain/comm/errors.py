"""The errors that take the place of a silent hang."""


class CollectiveMismatch(RuntimeError):
    """The ranks did not all make the same call."""


class CollectiveTimeout(RuntimeError):
    """A rank did not arrive in time."""
