"""Rounding and alignment."""

import math

from cuperm._planning.varying import followed


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def gcd(*numbers: int) -> int:
    """Unlike `math.gcd`, it leaves a plan good for every batch size that gives the same answer."""
    common = math.gcd(*[number for number in numbers if isinstance(number, int)])
    for number in numbers:
        if not isinstance(number, int):
            common = int(followed(math.gcd)(common, number))
    return common
