"""The cluster simulators, and `baton plan`, which uses them to choose a layout for some GPUs."""
