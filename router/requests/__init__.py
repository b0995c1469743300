"""A request from the moment that it is queued until its last output has been taken."""
