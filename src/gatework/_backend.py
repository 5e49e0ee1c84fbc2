"""Which back end the layers use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

NAMES = ("auto", "reference")


class _Choice(threading.local):  # a ContextVar would break torch.compile(fullgraph=True)
    def __init__(self) -> None:
        self.name = "auto"


choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run layers on the named back end, in this thread, within the block.

    "auto", the default, is the fastest that fits. "reference" runs the cell's graph as plain torch operations.
    """
    if name not in NAMES:
        raise ValueError(f"there is no back end {name!r}. Choose from: {', '.join(NAMES)}")
    previous, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = previous
