"""A listing: the paths of recordings or of line images, each with its text."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from gatework.data.columns import quote
from gatework.data.pairs import Side, keep, read_sides
from gatework.data.text import compose

_PATH = Side(
    "path", {"path", "file", "filename", "file_name", "file name", "audio", "audio_filepath", "wav_filename", "image"}
)
_TEXT = Side("text", {"text", "transcript", "transcription", "sentence", "label", "words"})
_SUFFIXES = {
    "audio": {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph", ".m4a"},
    "image": {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pbm", ".pgm", ".ppm"},
}


class Listing(NamedTuple):
    names: list[str]  # the paths as they were written
    files: list[Path]
    texts: list[str]
    medium: str | None  # "audio" or "image", or None if no file's name says
    notes: list[str]


def read_listing(data: Any, texts: Any = None, *, labelled: bool) -> Listing:
    """Paths in a file are relative to it, and others to the working folder. A recording or an image lists itself."""
    if isinstance(data, str | os.PathLike) and _medium(Path(data)):
        if labelled and texts is None:
            raise ValueError(f"{data} has no text to go with it. Give a CSV with the columns path and text.")
        data = [Path(data)]
    is_file = isinstance(data, str | os.PathLike)
    pairs = read_sides(data, texts, (_PATH, _TEXT), paired=labelled)
    folder = Path(data).parent if is_file else Path()
    if is_file:
        is_entry = [bool(_medium(Path(name))) or _locate(folder, name) is not None for name in pairs.sources]
        if not any(is_entry):
            raise ValueError(f"{data} names no audio files or images. It should have the columns path and text.")
        first, last = is_entry.index(True), len(is_entry) - 1 - is_entry[::-1].index(True)
        pairs = keep(pairs, [first <= row <= last for row in range(len(is_entry))], "above or below the files")

    located = [_locate(folder, name) for name in pairs.sources]
    files = [file for file in located if file is not None]
    if missing := len(located) - len(files):
        row = located.index(None)
        others = f", nor {missing - 1:,} more of those listed" if missing > 1 else ""
        raise ValueError(
            f"There is no file {quote(pairs.sources[row])} ({pairs.places[row]}){others}. "
            f"Paths are relative to {folder.resolve()}."
        )
    media = {medium: file for file in reversed(files) if (medium := _medium(file))}
    if len(media) > 1:
        raise ValueError(f"One model reads audio or images, not both {media['audio']} and {media['image']}.")
    tidy = [" ".join(compose(text).split()) for text in pairs.targets]
    if labelled and not any(tidy):
        raise ValueError("None of the files has a text. Give a CSV with the columns path and text.")
    return Listing(pairs.sources, files, tidy, next(iter(media), None), pairs.notes)


def _medium(path: Path) -> str | None:
    return next((medium for medium, suffixes in _SUFFIXES.items() if path.suffix.lower() in suffixes), None)


def _locate(folder: Path, name: str) -> Path | None:
    """A listing that was made on Windows has backslashes."""
    places = (folder / spelling for spelling in (name, name.replace("\\", "/")))
    return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113  (quiet on long names)
