"""Headless Chromium, driven from trio, and a proxy to put in front of a server."""

import os
import shutil
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import pytest
import trio
from selenium import webdriver

from creche.nursery import open_plain_nursery

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --no-proxy-server "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1400,1100"
)
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
BAD_GATEWAY = b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 12\r\nConnection: close\r\n\r\n<h1>502</h1>"


@contextmanager
def chromium(profile):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (
        *FLAGS.split(),
        ONLY_LOOPBACK,
        f"--user-data-dir={profile}",
        *["--no-sandbox"] * (os.getuid() == 0),
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


class Page:
    """It clicks and taps at a point on the screen, as a person does, whatever has come to be there."""

    def __init__(self, browser):
        self.browser = browser

    async def open(self, url, *, phone=False):
        screen = {"width": 390, "height": 844} if phone else {"width": 1400, "height": 960}
        await self._send("Emulation.setDeviceMetricsOverride", **screen, deviceScaleFactor=1, mobile=phone)
        await self._send("Emulation.setTouchEmulationEnabled", enabled=phone)
        await self.point_at((1, 1))
        await trio.to_thread.run_sync(self.browser.get, url)

    async def run(self, script, *arguments):
        return await trio.to_thread.run_sync(self.browser.execute_script, script, *arguments)

    async def texts(self, selector):
        return await self.run(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
        )

    async def shows(self, selector, *texts):
        """Wait until the elements hold all these texts."""
        await self.until(selector, lambda found: all(text in "\n".join(found) for text in texts))

    async def until(self, selector, condition):
        deadline = trio.current_time() + 30
        while not condition(found := await self.texts(selector)):
            assert trio.current_time() < deadline, f"{selector} still has {found}"
            await trio.sleep(0.1)

    async def boxes(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.getBoundingClientRect())"
        return await self.run(script, selector)

    async def middle_of(self, selector):
        box = (await self.boxes(selector))[0]
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    async def point_at(self, point):
        await self._send("Input.dispatchMouseEvent", type="mouseMoved", x=point[0], y=point[1])

    async def click(self, point, count=1):
        """The second click of a double click has a `count` of 2."""
        await self.point_at(point)
        for kind in "mousePressed", "mouseReleased":
            await self._send(
                "Input.dispatchMouseEvent", type=kind, x=point[0], y=point[1], button="left", clickCount=count
            )

    async def tap(self, point):
        finger = {"x": point[0], "y": point[1]}
        await self._send("Input.dispatchTouchEvent", type="touchStart", touchPoints=[finger])
        await self._send("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    async def _send(self, command, **parameters):
        await trio.to_thread.run_sync(self.browser.execute_cdp_cmd, command, parameters)


@asynccontextmanager
async def proxy_to(port):
    """It serves under /llm, takes that prefix off, and gives a 502 to the methods in its `failing`."""

    async def pipe(source, sink):
        async for data in source:
            await sink.send_all(data)

    async def relay(client):
        with suppress(OSError, trio.BrokenResourceError):
            method, _, rest = bytes(await client.receive_some()).partition(b" /llm")
            if method.decode() in proxy.failing:
                await client.send_all(BAD_GATEWAY)
            elif rest and proxy.port:
                proxy.methods.append(method.decode())
                async with await trio.open_tcp_stream("127.0.0.1", proxy.port) as server:
                    await server.send_all(b"%s %s" % (method, rest.replace(b"keep-alive", b"close")))
                    async with open_plain_nursery() as pipes:
                        pipes.start_soon(pipe, client, server)
                        await pipe(server, client)
                        pipes.cancel_scope.cancel()

    async with open_plain_nursery() as nursery:
        (listener,) = await nursery.start(partial(trio.serve_tcp, relay, 0, host="127.0.0.1"))
        url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}/llm"
        proxy = SimpleNamespace(url=url, port=port, failing=(), methods=[])
        yield proxy
        nursery.cancel_scope.cancel()
