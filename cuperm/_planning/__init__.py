"""From layouts to launches, by pure functions that import neither torch nor CuPy."""
