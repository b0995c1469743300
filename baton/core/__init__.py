"""The plain data and the rules that all of Baton's processes share. Nothing here does I/O."""
