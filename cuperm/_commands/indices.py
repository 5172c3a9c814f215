"""Named kinds of permutation, for the checks and the benchmark."""

import numpy as np
from numpy.typing import NDArray

from cuperm import Permutation

BLOCK = 128  # neighbours that move together in "blocks"


def indices_of(kind: str, n: int, random: np.random.Generator) -> NDArray[np.int64]:
    if kind.startswith("nearly "):  # two indices away from a pattern
        indices = indices_of(kind.removeprefix("nearly "), n, random).copy()
        pair = random.choice(n, min(n, 2), replace=False)
        indices[pair] = indices[pair[::-1]]
        return indices
    match kind:
        case "random":
            return random.permutation(n)
        case "roll":
            return Permutation.roll(n, int(random.integers(max(n, 1)))).indices
        case "negation":  # j -> -j modulo n, as in the symmetry of a DFT
            return -np.arange(n) % max(n, 1)
        case "blocks" | "pairs":
            run = BLOCK if kind == "blocks" else 2
            return np.add.outer(random.permutation(n // run) * run, np.arange(run)).ravel()
        case "reverse" | "interleave" | "bit_reversal":
            named: Permutation = getattr(Permutation, kind)(n)
            return named.indices
    raise ValueError(f"no permutation is called {kind!r}")
