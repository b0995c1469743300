"""The routes for operators and trainers. They need the admin key, or a local caller."""
