"""What the server gives the dashboard, and to whom."""

import base64
from itertools import count

import pytest
import trio

from creche import events
from creche.http.metrics.history import History
from creche.http.operator.dashboard.state import state_of
from support.servers import simulated_server


def basic(password):
    return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()


@pytest.mark.parametrize("path", ["/status", "/dashboard", "/dashboard/state"])
async def test_the_dashboard_is_guarded_like_the_status(path):
    async def status(**headers):
        return (await server.client.get(path, headers=headers)).status_code

    async with simulated_server() as server:
        assert [await status(), await status(host="example.com"), await status(origin="null")] == [
            200,
            403,
            403,
        ]
    async with simulated_server(http={"api_key": ("user",), "admin_key": "root"}) as server:
        assert {await status(authorization=given) for given in ("Bearer root", basic("root"))} == {200}
        wrong = "", "Bearer user", basic("user"), basic(""), "Basic ?", b"Basic \xff"
        assert {await status(authorization=given) for given in wrong} == {401}
        assert await status(authorization=basic("root"), origin="http://example.com") == 401
        challenge = (await server.client.get(path, headers={"accept": "text/html"})).headers["WWW-Authenticate"]
        assert challenge.startswith("Basic")


async def test_history_averages_each_period_and_forgets_the_old(autojump_clock):
    history = History()
    for event in (7, 1, None, True, 0.5), (0, 3, None, False, 0.3), (0, 1, "stop", False, 0.1):
        history.observe(events.Generated("a", *event))
    await trio.sleep(4)
    names = "prompt_rate", "output_rate", "first_token_s", "later_token_s"
    assert [history.report()[name]["points"][-2:] for name in names] == [
        [3.5, 0],
        [2.5, 0],
        [0.5, None],
        [0.1, None],
    ]
    await trio.sleep(300)
    assert not any(history.report()["output_rate"]["points"])


async def test_a_recent_mean_counts_each_wait_once_however_they_fall_into_periods(autojump_clock):
    history = History()
    for waits_s in [11], [0.5] * 4:
        for wait_s in waits_s:
            history.observe(events.Generated("a", 1, 1, None, True, wait_s))
        await trio.sleep(2)
    assert history.report()["first_token_s"]["recent"] == pytest.approx(2.6)


async def test_requests_keep_their_order_however_long_the_status_takes(monkeypatch):
    async with simulated_server() as server:
        await server.engine.pause("keep")
        async with server.engine.stream("a"), server.engine.stream("b"):
            with monkeypatch.context() as patch:
                patch.setattr(trio, "current_time", count(trio.current_time(), 100).__next__)
                state = state_of(server.service, shown=())
    assert [request.serial for request in state["status"].requests] == [1, 2]
