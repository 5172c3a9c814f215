"""Reorder GPU arrays at the speed of a copy."""

from cuperm._functions import permute
from cuperm._permutation import Permutation

__all__ = ["Permutation", "permute"]
__version__ = "0.1.0"
