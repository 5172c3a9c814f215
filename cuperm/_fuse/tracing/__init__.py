"""Shows what a user's function does, without letting it reach or leave anything outside."""
