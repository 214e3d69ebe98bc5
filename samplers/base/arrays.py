"""The type of our arrays."""

from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]
