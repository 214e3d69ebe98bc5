"""The model functions in a user's Python file."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from types import ModuleType

from bayesmodels.comparisons.studies.trials import named


def load_models(path: Path, chosen: tuple[str, ...]) -> dict[Hashable, Callable]:
    """The file's ``MODELS``, or else its public functions of one argument."""
    spec = importlib.util.spec_from_file_location("user_models", path.resolve())
    if spec is None or spec.loader is None:
        raise ValueError(f"{path} is not a Python file. The order is: bayesmodels study MODELS.py DATA.csv")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # so that it can import the files beside it
    try:
        exec(compile(path.read_bytes(), path.resolve(), "exec"), vars(module))  # never from a stale .pyc
        models = named(module.MODELS) if "MODELS" in vars(module) else _functions(module)
    except Exception as error:
        raise ValueError(f"Cannot load {path}: {type(error).__name__}: {error}") from error
    if not models:
        raise ValueError(f"{path} defines no model: no dict MODELS, and no function of one argument.")
    if unknown := [name for name in chosen if name not in models]:
        raise ValueError(f"{path} has no model {unknown[0]!r}. It has: {', '.join(map(str, models))}.")
    return {name: models[name] for name in chosen or models}


def _functions(module: ModuleType) -> dict[Hashable, Callable]:
    def is_model(name: str, value: object) -> bool:
        if name.startswith("_") or not inspect.isfunction(value) or value.__module__ != module.__name__:
            return False
        return sum(each.default is each.empty for each in inspect.signature(value).parameters.values()) == 1

    return {name: value for name, value in vars(module).items() if is_model(name, value)}
