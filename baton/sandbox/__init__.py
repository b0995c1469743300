"""Runs work on a client's input in child processes with limits on processor time and memory.

A sandbox process contains costs and crashes. It is not a security boundary.
"""
