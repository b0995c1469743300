"""Parses a checkpoint's `quantization_config` into a `QuantScheme`.

Each `quant_method` has a file of its own, and a line in `section.py`. What its class does not
accept is refused by the name of the field, before any weights are fetched.
"""
