"""The router's state machine: the queue, and the attempts that nodes run. It does no I/O."""
