"""Write files so that a full disk or Ctrl-C leaves the old ones whole."""

import errno
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_free(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass overwrite=True.")


@contextmanager
def drafting(folder: Path, target: Path) -> Iterator[Path]:
    """A scratch folder inside ``folder``. A failure in it is reported as one to write ``target``."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as scratch:
            yield Path(scratch)
    except OSError as error:
        cure = "Free some space" if error.errno in NO_ROOM else "Check the folder"
        cause = os.strerror(error.errno) if error.errno else error
        message = f"Cannot write {target}: {cause}. Nothing was replaced. {cure}, or write elsewhere."
        raise OSError(*([error.errno] if error.errno else []), message) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the file's place only once it is complete."""
    with drafting(path.parent, path) as scratch:
        yield (draft := scratch / path.name)
        with draft.open("ab") as file:
            os.fsync(file.fileno())  # a network disk may report that it is full only now
        draft.replace(path)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block has ended."""
    if threading.current_thread() is not threading.main_thread():  # no other thread receives it
        yield
        return
    received = []
    handler = signal.signal(signal.SIGINT, lambda *_: received.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        signal.raise_signal(signal.SIGINT)
