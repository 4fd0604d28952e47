"""Running a test in a network namespace that has only loopback, where the system allows one.

As a script, this enters such a namespace and then runs its arguments.
"""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
# With or without a namespace, Ray must take loopback for its address and report to nobody.
ENVIRONMENT = {
    "CRECHE_TEST_ISOLATED": "1",
    "RAY_health_check_period_ms": "1000",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def isolated(test):
    if "CRECHE_TEST_ISOLATED" in os.environ:
        return test

    def rerun(request):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", request.node.nodeid]
        done = subprocess.run(
            [sys.executable, "-P", __file__, *command],
            cwd=request.config.rootpath,
            env={k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "PYTEST_"))} | ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout

    return rerun


if __name__ == "__main__":
    unshare = getattr(ctypes.CDLL(None), "unshare", None)
    if unshare and unshare(CLONE_NEWNET) == 0:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
    os.execv(sys.argv[1], sys.argv[1:])
