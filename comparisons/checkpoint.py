"""A study's fits, saved one by one as they end.

The file is JSON Lines, and is only ever appended to, so a kill can damage no more than its last line.
Each fit is filed under a key that covers its model, data and settings.
"""

from __future__ import annotations

import base64
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from bayesmodels.comparisons.storage import FORMAT_VERSION, decode, encode
from bayesmodels.comparisons.subject_fit import SubjectFit

HEADER = json.dumps({"bayesmodels_checkpoint": FORMAT_VERSION}).encode()


class Checkpoint:
    """An open file of saved fits."""

    def __init__(self, path: str | os.PathLike[str]):
        path = Path(path)
        path = path / "fits.jsonl" if path.is_dir() else path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b")
        self._file.seek(0)
        self._places: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
        first = self._file.readline(len(HEADER) + 2)
        if not first:
            self._file.write(HEADER)
        elif first.strip() != HEADER:
            self._file.close()
            raise FileExistsError(f"{path} exists and is not a checkpoint of this format. Choose another name.")
        place = len(first)
        for line in self._file:
            try:
                record = json.loads(line)
                self._places[record["subject"], record["model"]][record["key"]] = place
            except (ValueError, KeyError, TypeError):
                pass  # cut short by a kill, so it is fitted again
            place += len(line)

    def keys(self, subject: Any, model: Any) -> tuple[str, ...]:
        return tuple(self._places.get((str(subject), str(model)), ()))

    def read(self, subject: Any, model: Any, key: str) -> SubjectFit:
        self._file.seek(self._places[str(subject), str(model)][key])
        return decode(json.loads(self._file.readline())["fit"], _from_text)

    def write(self, subject: Any, model: Any, key: str, fit: SubjectFit) -> None:
        record = {"subject": str(subject), "model": str(model), "key": key, "fit": encode(fit, _to_text, "")}
        self._file.write(b"\n" + json.dumps(record).encode())  # a new line first, in case the last was cut
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _to_text(array: np.ndarray, field: str) -> list[Any]:
    return [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]


def _from_text(reference: list[Any]) -> np.ndarray:
    dtype, shape, text = reference
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
