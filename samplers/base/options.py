"""Options are checked against their annotations, so that a signature says what it takes and nothing else gets in."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

import numpy as np


@dataclass(frozen=True)
class Rule:
    description: str
    allows: Callable[[Any], bool]


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


type Count = Annotated[int, Rule("a positive whole number", lambda x: _is_whole(x) and x > 0)]
type Whole = Annotated[int, Rule("a whole number from 0 up", lambda x: _is_whole(x) and x >= 0)]
type Finite = Annotated[float, Rule("a finite number", _is_finite)]
type Positive = Annotated[float, Rule("a positive number", lambda x: _is_finite(x) and x > 0)]
type NonNegative = Annotated[float, Rule("a number from 0 up", lambda x: _is_finite(x) and x >= 0)]
type Share = Annotated[float, Rule("a number between 0 and 1", lambda x: _is_finite(x) and 0 < x < 1)]

PLAIN_RULES = {
    bool: Rule("True or False", lambda x: isinstance(x, bool | np.bool_)),
    NoneType: Rule("None", lambda x: x is None),
    np.random.Generator: Rule("a NumPy Generator", lambda x: isinstance(x, np.random.Generator)),
}


def checked[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Refuse a call whose arguments break the rules in their annotations."""
    positions = list(inspect.signature(function).parameters)

    @wraps(function)
    def checking(*args: P.args, **kwargs: P.kwargs) -> R:
        _check_values(function, dict(zip(positions, args, strict=False)) | kwargs)
        return function(*args, **kwargs)

    return checking


def check_options(function: Callable[..., Any], method: str, options: Mapping[str, Any]) -> None:
    """Refuse options that are not among a method's keyword-only arguments, or that break their rules."""
    known = [p.name for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            raise TypeError(f"{method} has no option {name!r}. It takes {', '.join(known) or 'none'}.")
    _check_values(function, options)


def _check_values(function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    for name, rule in rules_of(function).items():
        if name in arguments and not rule.allows(arguments[name]):
            raise ValueError(f"{name} must be {rule.description}, not {arguments[name]!r}.")


@cache
def rules_of(function: Callable[..., Any]) -> dict[str, Rule]:
    """The rule of each argument whose annotation states one."""
    function, rules = inspect.unwrap(function), {}
    for name, parameter in inspect.signature(function).parameters.items():
        annotation = parameter.annotation
        try:
            rule = _rule(eval(annotation, function.__globals__) if isinstance(annotation, str) else annotation)
        except NameError:  # a class that is imported for the type checker alone, such as pm.Model
            continue
        if rule is not None:
            rules[name] = rule
    return rules


def _rule(annotation: Any) -> Rule | None:
    origin, parts = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return _rule(annotation.__value__)
    if origin is Annotated:
        return parts[1]
    if origin is Literal:
        return Rule(" or ".join(map(repr, parts)), lambda x: any(isinstance(x, type(y)) and x == y for y in parts))
    if origin in (Union, UnionType):
        rules = [rule for part in parts if (rule := _rule(part)) is not None]
        if len(rules) < len(parts):
            return None
        return Rule(" or ".join(rule.description for rule in rules), lambda x: any(rule.allows(x) for rule in rules))
    return PLAIN_RULES.get(annotation) if isinstance(annotation, type) else None
