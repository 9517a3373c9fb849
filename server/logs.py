"""The log of `hotzone serve`, which both of its processes write."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("hotzone").setLevel(logging.INFO)
