import os
import socket
import tempfile

import pytest


@pytest.fixture
def notify_socket():
    """What systemd would listen on, and the variables that lead to it."""
    # A socket's path is limited to about 100 bytes, which pytest's folders may pass.
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "notify")
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
            listener.bind(path)
            listener.settimeout(60)
            yield listener, os.environ | {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "200000"}
