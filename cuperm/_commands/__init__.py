"""What `cuperm run`, `check` and `bench` do. cli.py only parses their options and prints."""
