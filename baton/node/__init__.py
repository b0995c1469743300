"""The shell that the roles plug into: a front, a link, and the rank loop."""
