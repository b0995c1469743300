"""Weight formats. Each is a `QuantMethod` in a file of its own, with a line in `registry.py`."""
