"""Reads packed weights as each library stores them. A layout has a line in `registry.py`."""
