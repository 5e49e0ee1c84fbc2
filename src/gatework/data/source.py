"""A file together with what its name does not say about reading it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from gatework.data.tables import is_table_file, read_table
from gatework.data.text import read_text


@dataclass(frozen=True)
class Source:
    """It is a path, so the commands can pass `--encoding` and `--sheet` through whatever takes one."""

    path: Path
    encoding: str | None = None
    sheet: str | None = None

    @staticmethod
    def of(path: str | os.PathLike[str]) -> "Source":
        return path if isinstance(path, Source) else Source(Path(path))

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def is_table(self) -> bool:
        return is_table_file(self.path)

    def text(self) -> str:
        if self.sheet is not None:
            raise ValueError(f"Cannot read {self}: it is read as text, which has no sheets. Drop --sheet.")
        return read_text(self.path, self.encoding)

    def table(self, **options: Any) -> pd.DataFrame:
        return read_table(self.path, sheet=self.sheet, encoding=self.encoding, **options)
