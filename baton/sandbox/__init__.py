"""Runs work on a client's input in processes that have a budget, can be killed and crash alone."""
