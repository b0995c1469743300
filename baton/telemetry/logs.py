"""Sets up a process's log."""

import logging

_PACKAGES = ("baton", "baton_cli", "router", "prefill_node", "decode_node", "transfer")


def configure(process_name: str) -> None:
    """Logs to standard error: ours from INFO up, and libraries' from WARNING."""
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)-7s {process_name}: %(message)s", datefmt="%H:%M:%S"
    )
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
