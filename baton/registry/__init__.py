"""Service discovery: the leases and locks through which routers and nodes find each other."""
