"""Memory that crosses processes: CUDA IPC, and the ways by which weights reach a rank."""
