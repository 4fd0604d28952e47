"""What the server's threads free goes back to the system. glibc gives each thread a heap of its own."""

import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tests how glibc is set up")

MIB = 2**20
SCRIPT = """
import ctypes, threading, psutil, trio, creche
from creche.engine import startup
from creche.engine.machine.resources import return_large_blocks_when_freed

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

def use_12_mib():
    blocks = [ctypes.memset(libc.malloc(400_000), 1, 400_000) for _ in range(31)]
    for block in blocks[:{num_freed}]:
        libc.free(block)

def read_an_adapter():
    startup.read_adapter = lambda *arguments: None
    trio.run(startup._read_adapter, None, creche.Options(), "")

return_large_blocks_when_freed()
read_an_adapter()
before = psutil.Process().memory_info().rss
(thread := threading.Thread(target=use_12_mib)).start()
thread.join()
{then}
print(psutil.Process().memory_info().rss - before)
"""


def bytes_kept(num_freed, then=""):
    return int(subprocess.check_output([sys.executable, "-c", SCRIPT.format(num_freed=num_freed, then=then)]))


def test_a_thread_keeps_little_of_what_it_has_freed():
    assert bytes_kept(num_freed=31) < 3 * MIB


def test_reading_an_adapter_ends_by_returning_the_holes_in_every_heap():
    assert bytes_kept(num_freed=30) > 10 * MIB  # the last block pins the rest
    assert bytes_kept(num_freed=30, then="read_an_adapter()") < 3 * MIB
