"""Traces a user's function, without letting it read mutable state or cause side effects."""
