"""Symbolic sizes, like torch's SymInt, so that one run of the planner serves many calls.

The planner computes with them as with any int. Arithmetic is recorded as an expression, and each
branch taken adds a guard. They are not a subclass of int, so any code that needs the plain number
adds a guard on that very number, and nothing is assumed unnoticed.
"""

import operator
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import total_ordering
from math import inf
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_TEMPORARY = re.compile(r"\bt\d+")


class ShapeEnv:
    """The current values of the symbolic sizes, and the guards that have been added so far."""

    def __init__(self, *sizes: int) -> None:
        self.sizes, self.least, self.most = sizes, [2] * len(sizes), [2**63] * len(sizes)
        self.conditions: dict[str, None] = {}  # besides those bounds, as an ordered set
        self._names: dict[str, object] = {}
        self._temporaries: dict[str, str] = {}  # the name of each expression that is not linear

    def times(self, slope: int, base: int = 0, which: int = 0) -> Any:
        """A linear function of one of the sizes."""
        text = f"n{which}" if slope == 1 else f"{slope} * n{which}"
        text = f"({text} + {base})" if base else f"({text})"
        value = slope * self.sizes[which] + base
        floor = 2 * slope + base if slope > 0 else -inf
        return SymbolicSize(self, value, text, floor, slope, which) if slope else base

    def derived(self, value: Any, text: str, floor: float = -inf) -> "SymbolicSize":
        """Any other function of the sizes. It is computed once, however often it is used."""
        name = self._temporaries.setdefault(text, f"t{len(self._temporaries)}")
        return SymbolicSize(self, value, name, floor)

    def guarded(self, value: object) -> Any:
        """A function from sizes to what `value` would have been, or to None if a guard fails.

        It is compiled, since walking a tree of operations would cost more than the launch.
        """
        names = [f"n{which}" for which in range(len(self.sizes))]
        bounds = map("{} <= {} <= {}".format, self.least, names, self.most)
        holds = " and ".join([*bounds, *self.conditions])
        return self.compiled(", ".join(names), holds, self.text(value))

    def compiled(self, parameters: str, condition: str, result: str) -> Any:
        """A function that gives the result, or None unless the condition holds."""
        unused = {name: text for text, name in self._temporaries.items()}

        def defined(found: re.Match[str]) -> str:
            text = unused.pop(found[0], None)
            return f"({found[0]} := {_TEMPORARY.sub(defined, text)})" if text else found[0]

        condition, result = (_TEMPORARY.sub(defined, text) for text in (condition, result))
        return eval(f"lambda {parameters}: {result} if {condition} else None", self._names)

    def text(self, value: Any) -> str:
        if isinstance(value, SymbolicSize):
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
        if type(b) is int and b == {"+": 0, "-": 0, "*": 1, "//": 1}.get(symbol):
            return a
        if type(a) is int and a == {"+": 0, "*": 1}.get(symbol):
            return b
        first, value = a if type(a) is SymbolicSize else b, function(_plain(a), _plain(b))
        env, which = first.env, first.which
        slopes = [0 if type(each) is int else getattr(each, "slope", None) for each in (a, b)]
        is_of_one_size = None not in slopes and getattr(b, "which", which) == which
        stays_linear = is_of_one_size and (
            symbol in "+-"
            or (symbol == "*" and 0 in slopes)
            or (symbol == "//" and slopes[1] == 0 and slopes[0] % b == 0)
        )
        if not stays_linear:
            floors = _floor(a), _floor(b)
            floor = function(*floors) if symbol in "+*" and min(floors) >= 0 else -inf
            return env.derived(value, f"{env.text(a)} {symbol} {env.text(b)}", floor)
        slope = function(_plain(a) + slopes[0], _plain(b) + slopes[1]) - value
        return env.times(slope, value - slope * env.sizes[which], which)

    return method, lambda b, a: method(a, b)


@total_ordering
class SymbolicSize:
    """`floor` is a lower bound for all sizes, which decides many comparisons without a guard.
    `slope` is None unless the value is linear in one size, the one numbered `which`."""

    def __init__(
        self,
        env: ShapeEnv,
        value: Any,
        text: str,
        floor: float,
        slope: int | None = None,
        which: int = 0,
    ) -> None:
        self.env, self.value, self.text = env, value, text
        self.floor, self.slope, self.which = floor, slope, which

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)

    def __lt__(self, other: Any) -> bool:
        if type(other) is not SymbolicSize and other <= self.floor:
            return False
        env, answer, excess = self.env, bool(self.value < _plain(other)), self - other
        if type(excess) is SymbolicSize and excess.slope is None:
            env.conditions[f"{self.text} {'<' if answer else '>='} {env.text(other)}"] = None
        elif type(excess) is SymbolicSize and excess.slope:
            steps = (-1 - excess.value if answer else excess.value) // abs(excess.slope)
            size = env.sizes[which := excess.which]
            if answer == (excess.slope > 0):
                env.most[which] = min(env.most[which], size + steps)
            else:
                env.least[which] = max(env.least[which], size - steps)
        return answer

    def __gt__(self, other: Any) -> bool:
        return not self < other + 1

    def __le__(self, other: Any) -> bool:
        return self < other + 1  # type: ignore[no-any-return]

    def __eq__(self, other: Any) -> bool:
        if type(other) is not SymbolicSize and not (isinstance(other, int) and other >= self.floor):
            return False
        if self.text == getattr(other, "text", None):
            return True
        if getattr(self - other, "slope", 0) is not None:
            return not (self < other or self > other)
        symbol = "==" if self.value == _plain(other) else "!="
        self.env.conditions[f"{self.text} {symbol} {self.env.text(other)}"] = None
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
        """The length of packed parameters, which is the same for every size."""
        return len(self.value)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def bit_length(self: Any) -> int:
        return symbolic(int.bit_length)(self)


def _plain(value: Any) -> Any:
    return value.value if type(value) is SymbolicSize else value


def _floor(value: Any) -> Any:
    return value if type(value) is int else getattr(value, "floor", -inf)


def symbolic(function: Function) -> Function:
    """Wraps a pure function so that its result is symbolic if an argument is."""

    def call(*arguments: Any) -> Any:
        if SymbolicSize not in map(type, arguments):
            return function(*arguments)
        env = next(each.env for each in arguments if type(each) is SymbolicSize)
        value = function(*map(_plain, arguments))
        return env.derived(value, env.text(function) + env.text(arguments))

    return cast(Function, call)


# Unlike `min` and `max` they take no branch, so they add no guard.
least, greatest = symbolic(min), symbolic(max)
