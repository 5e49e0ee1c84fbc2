"""Writing a file so that a reader sees the old one or the new one, never a part."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DESCRIPTORS = Path("/proc/self/fd")


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write, whose name means nothing, and which replaces `path` only if the block succeeds.

    As in a plain write, a symbolic link is followed, an old file keeps its permissions, and a protected one is refused.
    """
    if Path(path).exists() and not Path(path).is_file():
        yield Path(path)  # a pipe or a device must be written to, not replaced
        return
    target = Path(os.path.realpath(path))
    named = draft = target.with_name(f".gatework-{uuid.uuid4().hex}.tmp")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    try:
        with _draft_of(named) as draft:
            with suppress(FileNotFoundError, PermissionError):  # a new file, or a disk that has no permissions
                draft.chmod(target.stat().st_mode & 0o777)
            yield draft
            with draft.open("ab") as file:
                os.fsync(file.fileno())
        named.replace(target)
    except OSError as error:
        if error.errno and str(error.filename or draft) in (str(draft), str(named)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        with suppress(OSError):
            named.unlink()


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """An empty file, at `path` when the block ends. On Linux it has no name until then, so a kill leaves nothing."""
    descriptor = None
    if _DESCRIPTORS.is_dir():
        with suppress(OSError, AttributeError):  # not every system or file system can
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    if descriptor is None:
        path.touch()
        yield path
        return
    try:
        yield (draft := _DESCRIPTORS / str(descriptor))
        os.link(draft, path, src_dir_fd=descriptor)  # without a dir_fd, Python links the entry in /proc itself
    finally:
        os.close(descriptor)
