"""Plain data and rules, with no I/O."""
