"""Find a server's hosts, by the titles that `ps` shows."""

from contextlib import suppress

import psutil


def hosts_of(process, model=None):
    """The hosts that descend from a process: all of them, or those of one model."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):  # It has just gone.
            title, _, instance = " ".join(child.cmdline()).rpartition(" ")
            if title == "tercet host" and model in (None, instance.rstrip("_0123456789")):
                found.append(child)
    return found
