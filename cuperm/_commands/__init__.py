"""The work behind `cuperm run`, `check` and `bench`. cli.py only parses options and prints."""
