"""Roles that move: what each pool needs, which nodes should move, and moving them."""
