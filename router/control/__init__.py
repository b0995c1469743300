"""Changes what the nodes do: pause and sleep, weight updates, and role changes."""
