"""Entry points of the processes that `baton serve` starts."""
