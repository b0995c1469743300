"""The `baton` command: it launches, measures and plans clusters, and holds no serving logic."""
