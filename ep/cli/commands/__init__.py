"""A module for each command, with `add_arguments(parser)` and `start(options)`."""
