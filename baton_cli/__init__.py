"""The `baton` command. The only package that wires the others together."""
