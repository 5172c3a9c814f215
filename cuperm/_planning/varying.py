"""An integer that follows the batch size, so that one run of the planner serves many sizes.

The planner computes with it as with any int. Arithmetic is noted as a formula, and each branch
taken narrows the sizes that the result holds for. It is no subclass of int: whatever needs the
bare number narrows them to those that give this number, so nothing is assumed unnoticed.
"""

import operator
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Batch:
    """A batch size, and the others that would have taken the same branches so far."""

    def __init__(self, size: int) -> None:
        self.size, self.least, self.most = size, 2, 2**63
        self.conditions: dict[str, None] = {}  # besides those bounds, as an ordered set
        self._names: dict[str, object] = {}

    def times(self, slope: int, base: int = 0) -> int:
        if not slope:
            return base
        text = f"({slope} * n + {base})" if base else f"({slope} * n)"
        return cast(int, Varying(self, slope * self.size + base, text, slope))

    def formula(self, value: object) -> Callable[[int], Any]:
        """From a size to what `value` would have been, or to None if a branch would differ.

        It is compiled, since walking a tree of operations would cost more than the launch.
        """
        holds = " and ".join([f"{self.least} <= n <= {self.most}", *self.conditions])
        return eval(f"lambda n: {self.text(value)} if {holds} else None", self._names)  # type: ignore[no-any-return]

    def text(self, value: Any) -> str:
        if isinstance(value, Varying):
            return value.text
        if value is None or type(value) is int:
            return f"({value})"
        if type(value) is tuple:
            return f"({''.join(f'{self.text(each)}, ' for each in value)})"
        if is_dataclass(value) and not isinstance(value, type):
            return self.text(type(value)) + self.text(
                tuple(getattr(value, field.name) for field in fields(value))
            )
        self._names[name := f"_{id(value)}"] = value
        return name


class Varying:
    """`slope` is None unless the value is linear in the batch size."""

    def __init__(self, batch: Batch, value: Any, text: str, slope: int | None = None) -> None:
        self.batch, self.value, self.text, self.slope = batch, value, text, slope

    def _with(self, other: Any, symbol: str, function: Any, swapped: bool) -> Any:
        a, b = (other, self) if swapped else (self, other)
        value, batch = function(plain(a), plain(b)), self.batch
        slopes = [0 if type(each) is int else getattr(each, "slope", None) for each in (a, b)]
        if None in slopes or not (symbol in "+-" or (symbol == "*" and 0 in slopes)):
            return Varying(batch, value, f"({batch.text(a)} {symbol} {batch.text(b)})")
        slope = function(plain(a) + slopes[0], plain(b) + slopes[1]) - value
        return batch.times(slope, value - slope * batch.size)

    def is_negative(self) -> bool:
        """And so it is for all the batch sizes that remain."""
        batch, answer = self.batch, bool(self.value < 0)
        if self.slope is None:
            batch.conditions[f"{self.text} {'<' if answer else '>='} 0"] = None
            return answer
        steps = (-1 - self.value if answer else self.value) // abs(self.slope)  # until it changes
        if answer == (self.slope > 0):
            batch.most = min(batch.most, batch.size + steps)
        else:
            batch.least = max(batch.least, batch.size - steps)
        return answer

    def __lt__(self, other: Any) -> bool:
        return _is_negative(self - other)

    def __gt__(self, other: Any) -> bool:
        return _is_negative(other - self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Varying) and not self - other  # type: ignore[operator]

    def __bool__(self) -> bool:
        if self.slope is None:
            self.batch.conditions[self.text if self.value else f"not {self.text}"] = None
            return bool(self.value)
        return self < 0 or self > 0

    def __index__(self) -> int:
        bool(self - self.value)
        return operator.index(self.value)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return str(int(self))

    def __format__(self, spec: str) -> str:
        """With separators it is for a person to read, and no kernel depends on it."""
        return format(self.value if spec == "," else int(self), spec)

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def bit_length(self) -> int:
        return followed(int.bit_length)(cast(int, self))


def _is_negative(value: Any) -> bool:
    return value.is_negative() if isinstance(value, Varying) else bool(value < 0)


def _define(name: str, symbol: str) -> None:
    function = getattr(operator, name)
    setattr(Varying, f"__{name}__", lambda a, b: a._with(b, symbol, function, False))
    setattr(Varying, f"__r{name}__", lambda a, b: a._with(b, symbol, function, True))


for _pair in ("add +", "sub -", "mul *", "floordiv //", "mod %", "lshift <<"):
    _define(*_pair.split())


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Varying) else value


def followed(function: Function) -> Function:
    """A pure function whose result follows the batch size if an argument does."""

    def call(*arguments: Any) -> Any:
        if Varying not in map(type, arguments):
            return function(*arguments)
        batch = next(each.batch for each in arguments if type(each) is Varying)
        value = function(*map(plain, arguments))
        return Varying(batch, value, batch.text(function) + batch.text(arguments))

    return cast(Function, call)
