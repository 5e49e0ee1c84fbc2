"""Showing how far training has come: a bar on a terminal, a line every few seconds in a log."""

import sys
import time

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 5.0


class Progress:
    def __init__(self, label: str, shown: bool) -> None:
        self._label = label
        self._logged = shown and not sys.stderr.isatty()
        self._last_line = time.monotonic()
        self._bar = tqdm(
            total=1.0,
            desc=label,
            bar_format="{desc} {percentage:3.0f}%|{bar:24}| {elapsed}{postfix}",
            disable=not shown or self._logged,
            miniters=0,
            leave=False,
        )

    def show(self, done: float, seconds_left: float, loss: float, score: float | None) -> None:
        status = f"{tqdm.format_interval(max(seconds_left, 0))} left, loss {loss:.4g}"
        if score is not None:
            status += f", best validation {score:.4g}"
        if not self._logged:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(done - self._bar.n)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(f"{self._label}: {done:.0%}, {status}", file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
