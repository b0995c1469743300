"""Where routers and nodes find each other."""
