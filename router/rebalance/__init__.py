"""Estimates what each pool of nodes needs, and decides which nodes should change roles."""
