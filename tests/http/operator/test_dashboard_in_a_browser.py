"""The dashboard, used as an operator would use it."""

from contextlib import AsyncExitStack, asynccontextmanager, suppress

import pytest
import trio
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

import creche
from creche import events
from creche.fuzz import Faults, SimulatedHardware
from creche.http.options import ServerOptions
from creche.http.server import open_http
from creche.http.service import Service
from creche.nursery import open_plain_nursery
from support.browsers import Page, chromium, proxy_to
from support.servers import simulated_server
from support.simulated import until

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=\"document.title='broken'\">"
PROMPT = "a private prompt"
ENDLESS = creche.Sampling(max_tokens=4000, ignore_eos=True)
IDS, STATES = "#requests td div bdi", "#requests .line span:first-child"
SIX = [f"r{number}" for number in range(6)]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def page(browser):
    yield Page(browser)
    browser.get("about:blank")
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


@asynccontextmanager
async def server_with(request_ids, **options):
    """Its requests arrive in this order, and go on until they are aborted. `server.ask` adds one."""

    async def read(request_id, terms, task_status):
        async with server.engine.stream(PROMPT, ENDLESS, request_id=request_id, **terms) as stream:
            task_status.started()
            with suppress(creche.AbortedError):
                await stream.result()

    hardware = SimulatedHardware(2000, step_ticks=200)
    async with simulated_server(hardware, **options) as server, open_plain_nursery() as nursery:
        server.ask = lambda request_id, **terms: nursery.start(read, request_id, terms)
        server.left = lambda: [request.id for request in server.engine.status().requests]
        for request_id in request_ids:
            await server.ask(request_id)
        yield server
        nursery.cancel_scope.cancel()


async def open_on(page, server, **how):
    await until(lambda: all(request.num_blocks for request in server.engine.status().requests))
    await page.open(f"{server.url}/dashboard", **how)
    await page.shows("#counts", "running")


def button(place):
    return f"#requests tr:nth-child({place + 1}) button"


async def test_an_operator_sees_and_steers_a_loaded_server(page):
    faults = Faults()
    options = {"max_num_seqs": 4, "wrap": faults, "http": {"admin_key": "root", "root_path": "/llm"}}
    async with server_with([f"r{number}" for number in range(299)], **options) as server:
        await until(lambda: any(request.num_output_tokens for request in server.engine.status().requests))
        await server.ask(MARKUP, priority=-1)
        await page.open(server.url.replace("//", "//anyone:root@") + "/llm/dashboard/")
        await page.shows("#counts", "4 running", "296 waiting", "100 shown")
        await page.shows("#requests", MARKUP, "priority -1", "a slot", "those ahead of it")
        await page.shows("#tree", "step loop", "device", f"request {MARKUP}", "and 294 more")
        await page.shows("#preemptions", "was preempted")
        await page.shows("#blocks", "2,000 blocks", "held", "cached", "free")
        await page.until(".axis", lambda axes: all("peak" in axis for axis in axes[:4]))
        assert [box["height"] > 0 for box in await page.boxes("path")] == [True] * 4 + [False]
        assert (len(await page.texts("#pool i")), await page.texts("img")) == (500, [])
        assert PROMPT not in await page.run("return document.documentElement.outerHTML")
        faults.kill_worker()
        await page.shows("#restarts", "crash")

        await page.run("setTimeout(() => document.getElementById('purge').click())")
        asks = WebDriverWait(page.browser, 30, 0.05).until
        await trio.to_thread.run_sync(lambda: asks(lambda browser: browser.switch_to.alert).accept())
        await page.shows("#message", "Aborted 300 requests.")
        await page.shows("#counts", "none")
        assert await page.run("return document.title") == "creche"
    await page.shows("#phase", "unreachable")


async def test_a_double_click_on_abort_ends_that_request_alone_and_names_it(page):
    async with server_with(["r0", "twin", "twin", "r3", "r4", "r5"]) as server:
        await open_on(page, server)
        places, point = await page.boxes("button"), await page.middle_of(button(1))
        await page.click(point)
        await page.shows("#counts", "5 running")
        await page.click(point, 2)
        await page.run("return refresh()")
        assert [request.serial for request in server.engine.status().requests] == [1, 3, 4, 5, 6]
        assert await page.texts("#message") == ["Aborted twin (#2)."]
        assert await page.texts(STATES) == ["running", "aborted", *["running"] * 4]
        assert await page.boxes("button") == places


async def test_rows_keep_their_places_under_the_pointer_while_their_states_change(page):
    async with server_with(SIX, max_num_seqs=6) as server:
        await open_on(page, server)
        await page.point_at(await page.middle_of(button(3)))
        places = await page.boxes("button")
        server.engine.abort(["r0", "r2"])
        for number in range(104):  # they push the rest out of the first hundred
            await server.ask(f"urgent {number}", priority=-1)
        expected = ["ended", "waiting", "ended", "waiting", "waiting", "waiting", "running"]
        await page.until(STATES, lambda states: states[:7] == expected)
        assert (await page.texts(IDS))[:6] == SIX
        assert (await page.boxes("button"))[: len(places)] == places
        await page.point_at((1, 1))
        await page.until(IDS, lambda ids: ids[0] == "urgent 0" and "r0" not in ids)


async def test_a_click_on_a_row_that_has_only_just_moved_there_aborts_nothing(page):
    async with server_with(SIX) as server:
        await open_on(page, server)
        aimed_at = await page.middle_of(button(2))
        await page.run("performance.now = () => 1")  # however slow the test is, no time passes
        server.engine.abort("r0")
        await page.until(IDS, lambda ids: ids == SIX[1:])
        await page.click(aimed_at)
        await page.shows("#message", "nothing was aborted")
        assert server.left() == SIX[1:]


async def test_on_a_phone_an_id_is_beside_its_button_and_a_touch_holds_the_rows(page):
    ids = [f"chatcmpl-{'0' * 40}{number}" for number in range(6)]
    async with server_with(ids) as server:
        await open_on(page, server, phone=True)
        await page.run("performance.now = () => 1; document.getElementById('table').scrollIntoView()")
        labels, places = await page.boxes(IDS), await page.boxes("#requests button")
        for label, place in zip(labels, places, strict=True):
            assert 0 < label["left"] < label["right"] < place["left"] < place["right"] < 390
            assert label["top"] < place["bottom"] and place["top"] < label["bottom"]
        await page.tap(await page.middle_of(STATES))
        server.engine.abort(ids[0])
        await page.until(STATES, lambda states: states[0] == "ended")
        assert await page.boxes("#requests button") == places
        await page.tap(await page.middle_of(button(2)))
        await page.shows("#message", f"Aborted {ids[2]}")
        await until(lambda: server.left() == [ids[1], *ids[3:]])
        assert await page.run("return document.documentElement.scrollWidth") <= 390


async def test_a_double_click_on_pause_pauses_and_nothing_then_counts_as_running(page):
    async with server_with(SIX) as server:
        await open_on(page, server)
        places, point = await page.boxes("button"), await page.middle_of("#pause")
        await page.click(point)
        await page.shows("#phase", "paused")
        await page.run("say()")
        await page.click(point, 2)
        await page.shows("#message", "Paused.")
        assert server.engine.is_paused
        assert (await page.texts("#counts"), await page.texts(STATES)) == (["6 paused"], ["paused"] * 6)
        await page.shows("#tenants", "0 running, 6 waiting")
        assert await page.boxes("button") == places
        await page.click(await page.middle_of("#resume"))
        await page.shows("#message", "Resumed.")
        await page.shows("#counts", "6 running")


async def test_every_id_can_be_read_whole_and_none_turns_the_pages_words_around(page):
    long = "x" * 255
    async with server_with([long + "a", long + "b", "a\u202eb", "ab", "a\u200bb", "ab "]) as server:
        server.service.history.observe(events.Preempted("a\u202eb", swapped=False))
        await open_on(page, server)
        assert await page.texts(IDS) == [
            long + "a",
            long + "b",
            r"a\u{202E}b",
            "ab",
            r"a\u{200B}b",
            r"ab\u{20}",
        ]
        for label, cell in zip(await page.boxes(IDS), await page.boxes("td:first-child"), strict=True):
            assert label["right"] <= cell["right"] and label["bottom"] <= cell["bottom"]
        await page.shows("#preemptions", r"a\u{202E}b was preempted")
        await page.click(await page.middle_of(button(2)))
        await page.shows("#message", r"Aborted a\u{202E}b (#3).")
        assert "\u202e" not in (await page.texts("body"))[0]


async def test_a_refresh_keeps_the_selection_and_the_keyboards_focus(page):
    async with server_with(SIX) as server:
        await open_on(page, server)
        for selector, ended in (IDS, "r0"), ("#preemptions bdi", "r1"):
            await page.run("getSelection().selectAllChildren(document.querySelector(arguments[0]))", selector)
            server.engine.abort(ended)
            server.service.history.observe(events.Preempted(ended, swapped=False))
            await page.shows("#counts", f"{5 - SIX.index(ended)} running")
            assert await page.run("return getSelection().toString()") == "r0"

        async def press(key):
            await trio.to_thread.run_sync(webdriver.ActionChains(page.browser).send_keys(key).perform)

        await page.run("document.querySelector(arguments[0]).focus()", button(0))
        await press(webdriver.Keys.TAB)
        server.engine.abort("r2")
        await page.shows("#counts", "3 running")
        await press(webdriver.Keys.ENTER)
        await page.shows("#message", "Aborted r3")


async def test_an_action_that_cannot_work_says_why_and_never_fires_later(page):
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(server_with(["r0"]))
        loading_url, _ = await stack.enter_async_context(open_http(Service("m", ServerOptions(port=0))))
        proxy = await stack.enter_async_context(proxy_to(server.port))
        await page.open(f"{proxy.url}/dashboard/")
        await page.shows("#phase", "ready")
        pause = await page.middle_of("#pause")
        for port, failing, message in [
            (None, (), "Did not pause: the server does not answer."),
            (int(loading_url.rpartition(":")[2]), (), "Did not pause: the server is loading."),
            (server.port, ("GET", "POST"), "Did not pause: HTTP 502 came back"),
        ]:
            proxy.port, proxy.failing = port, failing
            await page.click(pause)
            await page.shows("#message", message)
            proxy.port, proxy.failing = server.port, ()
            await page.shows("#phase", "ready")
            assert await page.texts("#message") == [""]
        assert "POST" not in proxy.methods

        proxy.failing = ("POST",)
        await page.run("timers = []; setTimeout = (callback) => timers.push(callback)")
        await page.click(pause)
        await page.shows("#message", "Tried to pause, but HTTP 502 came back")
        await page.run("timers.splice(0).forEach((callback) => callback())")
        assert (await page.texts("#message"), server.engine.is_paused) == ([""], False)


async def test_replicas_tenants_adapters_and_speculation_are_shown(page):
    options = {
        "data_parallel_size": 2,
        "enable_lora": True,
        "lora_modules": ["sql=adapter/1", "poet=adapter/2"],
    }
    async with server_with([], **options) as server:
        await server.engine.drain_replica(0)
        await server.ask("a", tenant="search", adapter="sql")
        await server.ask("b", tenant="search")
        server.service.history.observe(events.Stepped(2, 10, 0.1, drafts=((6, 5), (2, 1))))
        await open_on(page, server)
        await page.shows("#replicas", "Replica 0 drained", "Replica 1 serving", "2 choices", "0 restarts")
        await page.shows("#tenants", "search2 running, 0 waiting")
        await page.shows("#adapters", "poet0 running", "sql1 running")
        await page.shows("#requests tr:first-child", "tenant search", "adapter sql", "on replica 1")
        await page.shows("#accepted_share .figure", "75%")
