"""A study's fits, or a population's draws, saved one by one as they end.

The file is JSON Lines, and is only ever appended to, so a kill can damage no more than its last line.
Each fit is filed under a key that covers its model, data and settings, and ends in a checksum.
"""

import base64
import json
import os
import warnings
import zlib
from collections import defaultdict, deque
from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from bayesmodels.comparisons.files.outline import decode, encode
from bayesmodels.comparisons.files.storage import FORMAT_VERSION
from bayesmodels.comparisons.studies.subject_fit import SubjectFit

HEADERS = [json.dumps({"bayesmodels_checkpoint": version}).encode() for version in range(1, FORMAT_VERSION + 1)]
HEADER = HEADERS[-1]
CHECKSUM = b', "crc32": '


class Checkpoint:
    """An open file of saved fits. If the disk fills, the study goes on, and the fits wait for room."""

    def __init__(self, path: str | os.PathLike[str]):
        self._path = Path(path) / "fits.jsonl" if Path(path).is_dir() else Path(path)
        self._places: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        self._waiting: deque[tuple[Hashable, Hashable, str, Any]] = deque()
        self._has_warned = False
        with ExitStack() as stack:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                # With no buffer, a write that fails is not tried again when the file is closed.
                self._writer = stack.enter_context(self._path.open("ab", buffering=0))
                self._reader = stack.enter_context(self._path.open("rb"))
                first = self._reader.readline(len(HEADER) + 2)
                if HEADER.startswith(first):  # a new file, or one that was cut short at its start
                    self._append(HEADER[len(first) :])
                    first += self._reader.readline()
            except OSError as error:
                raise OSError(f"{self._cannot_write(error)} Make room, or choose another place.") from error
            if first.strip() not in HEADERS:
                raise FileExistsError(
                    f"{self._path} exists and is not a checkpoint of this format. Choose another name."
                )
            place = len(first)
            for line in self._reader:
                if (record := _intact(line)) is not None:  # any other is fitted again
                    self._places[record["subject"], record["model"]][record["key"]] = place
                place += len(line)
            self._files = stack.pop_all()

    def keys(self, subject: Hashable, model: Hashable) -> tuple[str, ...]:
        return tuple(self._places.get((str(subject), str(model)), ()))

    def read(self, subject: Hashable, model: Hashable, key: str) -> Any:
        self._reader.seek(self._places[str(subject), str(model)][key])
        return decode(json.loads(self._reader.readline())["fit"], _from_text)

    def write(self, subject: Hashable, model: Hashable, key: str, fit: Any) -> None:
        self._waiting.append((subject, model, key, fit))
        self._write_waiting()

    def close(self) -> None:
        with self._files:
            self._write_waiting()

    def _write_waiting(self) -> None:
        try:
            while self._waiting:
                self._append(b"\n" + _line(*self._waiting[0]))  # a new line first, in case the last was cut
                self._waiting.popleft()
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{self._cannot_write(error)} The study goes on, and its fits are added if room is made before it "
                    "ends. Otherwise keep the result with bm.save, on another disk.",
                    stacklevel=2,
                )

    def _cannot_write(self, error: OSError) -> str:
        return f"The checkpoint {self._path} cannot be written ({error.strerror})."

    def _append(self, text: bytes) -> None:
        while text:  # a disk that is nearly full takes a part
            text = text[self._writer.write(text) :]


def _line(subject: Hashable, model: Hashable, key: str, fit: Any) -> bytes:
    record = {"subject": str(subject), "model": str(model), "key": key, "fit": encode(fit, _to_text, "")}
    body = json.dumps(record).encode().removesuffix(b"}")
    return body + CHECKSUM + b"%d}" % zlib.crc32(body)


def _intact(line: bytes) -> dict[str, Any] | None:
    """A line's record, unless it is damaged."""
    body, has_checksum, rest = line.rpartition(CHECKSUM)
    try:
        record = json.loads(line)
        if has_checksum:
            return record if zlib.crc32(body) == int(rest.rstrip(b"}\r\n")) else None
        # Older lines have no checksum, and can only be tried.
        is_whole = set(record) == {"subject", "model", "key", "fit"}
        return record if is_whole and isinstance(decode(record["fit"], _from_text), SubjectFit) else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _to_text(array: np.ndarray, field: str) -> list[Any]:
    return [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]


def _from_text(reference: list[Any]) -> np.ndarray:
    dtype, shape, text = reference
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
