"""The ranks of one node: how they find each other, and how the others follow rank 0."""
