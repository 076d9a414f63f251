"""Leaving on Ctrl-C."""

import os

INTERRUPTED = 130  # the exit status that shells expect


def exit_at_once(*_: object) -> None:
    """Handle Ctrl-C while there is nothing to clean up. An import would garble or swallow an exception."""
    os._exit(INTERRUPTED)
