"""The main module of each kind of child process that a launch starts."""
