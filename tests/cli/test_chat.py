"""`creche chat`, on a terminal."""

import fcntl
import os
import select
import subprocess
import termios
from contextlib import contextmanager
from functools import partial

import pytest
import trio

from creche import events
from support import MODEL
from support.servers import CRECHE, simulated_server

pytestmark = pytest.mark.slow


@contextmanager
def terminal(*args):
    """Yields a function that types, and returns what appears up to a marker."""

    def type_and_read(keys, marker):
        os.write(ours, keys.encode())
        seen = b""
        while marker.encode() not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 1)
        return seen.decode()

    ours, theirs = os.openpty()
    with subprocess.Popen(
        [*CRECHE, "chat", *args],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as process:
        try:
            os.close(theirs)
            yield type_and_read
            os.write(ours, b"/exit\n")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)


@pytest.mark.model
@pytest.mark.parametrize("remote", [True, False])
def test_ctrl_c_cancels_the_answer_and_the_chat_goes_on(request, remote):
    target = request.getfixturevalue("real_server").url if remote else MODEL
    with terminal(target, "--temperature", "0") as talk:
        talk("", "> ")
        talk("Write a very long story, in twenty chapters.\n", "chapters.\r\n")
        talk("", " the ")
        assert "(cancelled)" in talk("\x03", "\n> ")
        talk("/clear\n", "\n> ")
        assert "Paris" in talk("What is the capital of France? Be brief.\n", "\n> ")


async def test_a_chat_remembers_its_turns_but_not_one_that_failed():
    async with simulated_server(http={"api_key": ("k",)}) as server:
        seen, lines = [], ["one", "x" * 5000, "one", "/clear", "one"]
        command = [
            *CRECHE,
            "chat",
            f"{server.url}/v1",
            "--api-key",
            "k",
            "--max-tokens",
            "4",
            "--temperature",
            "0",
        ]
        with server.engine.observe(seen.append):
            done = await trio.run_process(command, stdin="\n".join(lines).encode(), capture_stderr=True)
    first, second, again = [event.num_prompt_tokens for event in seen if isinstance(event, events.Ended)]
    assert first == again < second < 200 and b"maximum context length" in done.stderr


async def test_a_server_that_refuses_or_is_not_there_is_one_line():
    chat = partial(trio.run_process, capture_stderr=True, check=False)
    async with simulated_server(http={"api_key": ("k",)}) as server:
        refused = await chat([*CRECHE, "chat", server.url])
    missing = await chat([*CRECHE, "chat", server.url])
    for done, message in (refused, b"--api-key"), (missing, b"nothing answers"):
        (line,) = done.stderr.splitlines()
        assert (done.returncode, message in line) == (1, True), line
