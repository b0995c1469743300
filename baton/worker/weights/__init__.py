"""The life of a rank's weights after they are first loaded: versions, sleep and updates."""
