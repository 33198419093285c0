"""Distinguishes a shortage of file descriptors from an error in the file being opened."""

from __future__ import annotations

import errno

from framelane_server.common.errors import UnavailableError


def is_descriptor_shortage(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)


def raise_if_descriptor_shortage(error: OSError) -> None:
    if is_descriptor_shortage(error):
        raise UnavailableError("the server has no free file descriptor; retry") from error
