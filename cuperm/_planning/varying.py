"""An integer that follows the batch size, so that one run of the planner serves many sizes.

The planner computes with it as with any int. Arithmetic is noted as a formula, and each branch
taken narrows the sizes that the result holds for. It is no subclass of int: whatever needs the
bare number narrows them to those that give this number, so nothing is assumed unnoticed.
"""

import operator
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import total_ordering
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Batch:
    """A batch size, and the others that would have taken the same branches so far."""

    def __init__(self, size: int) -> None:
        self.size, self.least, self.most = size, 2, 2**63
        self.conditions: dict[str, None] = {}  # besides those bounds, as an ordered set
        self._names: dict[str, object] = {}

    def times(self, slope: int, base: int = 0) -> Any:
        text = "n" if slope == 1 else f"{slope} * n"
        text = f"({text} + {base})" if base else f"({text})"
        return Varying(self, slope * self.size + base, text, slope) if slope else base

    def formula(self, value: object) -> Any:
        """A function from a size to what `value` would have been, or None if a branch would differ.

        It is compiled, since walking a tree of operations would cost more than the launch.
        """
        holds = " and ".join([f"{self.least} <= n <= {self.most}", *self.conditions])
        return eval(f"lambda n: {self.text(value)} if {holds} else None", self._names)

    def text(self, value: Any) -> str:
        if isinstance(value, Varying):
            return value.text
        if type(value) is int:
            return f"({value})"
        if type(value) is tuple:
            return f"({''.join(f'{self.text(each)}, ' for each in value)})"
        if is_dataclass(value) and not isinstance(value, type):
            members = tuple(getattr(value, field.name) for field in fields(value))
            return self.text(type(value)) + self.text(members)
        self._names[name := f"_{id(value)}"] = value
        return name


def _arithmetic(symbol: str, function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator's method, and its reflection."""

    def method(a: Any, b: Any) -> Any:
        if symbol in "*//" and type(b) is int and b == 1:
            return a
        batch, value = (a if type(a) is Varying else b).batch, function(_plain(a), _plain(b))
        slopes = [0 if type(each) is int else getattr(each, "slope", None) for each in (a, b)]
        stays_linear = None not in slopes and (
            symbol in "+-"
            or (symbol == "*" and 0 in slopes)
            or (symbol == "//" and slopes[1] == 0 and slopes[0] % b == 0)
        )
        if not stays_linear:
            return Varying(batch, value, f"({batch.text(a)} {symbol} {batch.text(b)})")
        slope = function(_plain(a) + slopes[0], _plain(b) + slopes[1]) - value
        return batch.times(slope, value - slope * batch.size)

    return method, lambda b, a: method(a, b)


@total_ordering
class Varying:
    """`slope` is None unless the value is linear in the batch size."""

    def __init__(self, batch: Batch, value: Any, text: str, slope: int | None = None) -> None:
        self.batch, self.value, self.text, self.slope = batch, value, text, slope

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)

    def __lt__(self, other: Any) -> bool:
        batch, answer, excess = self.batch, bool(self.value < _plain(other)), self - other
        if type(excess) is Varying and excess.slope is None:
            batch.conditions[f"{self.text} {'<' if answer else '>='} {batch.text(other)}"] = None
        elif type(excess) is Varying and excess.slope:
            steps = (-1 - excess.value if answer else excess.value) // abs(excess.slope)
            if answer == (excess.slope > 0):
                batch.most = min(batch.most, batch.size + steps)
            else:
                batch.least = max(batch.least, batch.size - steps)
        return answer

    def __gt__(self, other: Any) -> bool:
        return not self < other + 1

    def __le__(self, other: Any) -> bool:
        return self < other + 1  # type: ignore[no-any-return]

    def __eq__(self, other: Any) -> bool:
        if self.slope is not None and getattr(other, "slope", 0) is not None:
            return isinstance(other, int | Varying) and not (self < other or self > other)
        symbol = "==" if self.value == _plain(other) else "!="
        self.batch.conditions[f"{self.text} {symbol} {self.batch.text(other)}"] = None
        return symbol == "=="

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.__eq__(self.value)
        return operator.index(self.value)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return str(int(self))

    def __format__(self, spec: str) -> str:
        """With separators it is for a person to read, and no kernel depends on it."""
        return format(self.value if spec == "," else int(self), spec)

    def __len__(self) -> int:
        """Of packed arguments, which is the same for every size."""
        return len(self.value)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def bit_length(self: Any) -> int:
        return followed(int.bit_length)(self)


def _plain(value: Any) -> Any:
    return value.value if type(value) is Varying else value


def followed(function: Function) -> Function:
    """A pure function whose result follows the batch size if an argument does."""

    def call(*arguments: Any) -> Any:
        if Varying not in map(type, arguments):
            return function(*arguments)
        batch = next(each.batch for each in arguments if type(each) is Varying)
        value = function(*map(_plain, arguments))
        return Varying(batch, value, batch.text(function) + batch.text(arguments))

    return cast(Function, call)
