"""Running a test in a network namespace that has only loopback, where the system allows one.

As a script, this enters such a namespace and then runs its arguments.
"""

import ctypes
import fcntl
import inspect
import os
import socket
import struct
import subprocess
import sys
from functools import wraps
from pathlib import Path

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1
# With or without a namespace, Ray must take loopback for its address and report to nobody.
ENVIRONMENT = {
    "CRECHE_TEST_ISOLATED": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # see the Makefile
    "PYTEST_ADDOPTS": "-q -p timeout -p trio -p no:cacheprovider",
    "RAY_health_check_period_ms": "250",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
VARIABLES = {}  # the one that hands down each fixture's folder


def handed_down(fixture):
    """An isolated test gets this fixture's folder from the run that started it, which saves it the imports."""
    variable = VARIABLES[fixture.__name__] = f"CRECHE_TEST_{fixture.__name__.upper()}"
    return wraps(fixture)(lambda **_: Path(os.environ[variable])) if variable in os.environ else fixture


def isolated(test):
    if "CRECHE_TEST_ISOLATED" in os.environ:
        return test

    def rerun(request):
        names = VARIABLES.keys() & inspect.signature(test).parameters
        folders = {VARIABLES[name]: str(request.getfixturevalue(name)) for name in names}
        usual = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "PYTEST_"))}
        done = subprocess.run(
            [sys.executable, "-P", __file__, sys.executable, "-m", "pytest", request.node.nodeid],
            cwd=request.config.rootpath,
            env=usual | ENVIRONMENT | folders,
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
