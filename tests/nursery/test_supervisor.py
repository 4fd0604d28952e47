import math

import pytest
import trio

from creche.nursery import Brood, Restarts, TaskNode, open_supervisor


def actor(name, log, *, fail_after_s=math.inf):
    async def run(started):
        log.append(("start", name, trio.current_time()))
        started()
        try:
            await trio.sleep(fail_after_s)
            raise OSError(name)
        finally:
            with trio.CancelScope(shield=True):
                await trio.lowlevel.checkpoint()
            log.append(("stop", name, trio.current_time()))

    return run


@pytest.mark.parametrize("way_out", ["return", "cancel", "raise"])
async def test_actors_start_in_order_and_stop_in_reverse(way_out):
    log = []
    try:
        with trio.CancelScope() as scope:
            async with open_supervisor("top") as supervisor:
                for name in "abc":
                    await supervisor.start(name, actor(name, log))
                if way_out == "raise":
                    raise KeyError  # and comes out as itself, not in a group
                if way_out == "cancel":
                    scope.cancel()
                    await trio.sleep_forever()
    except KeyError:
        assert way_out == "raise"
    assert "".join(name for _, name, _ in log) == "abccba"


async def test_restarts_back_off_and_then_escalate(autojump_clock):
    log = []
    async with open_supervisor("top") as supervisor:
        await supervisor.start("steady", actor("steady", log))
        await supervisor.start("flaky", actor("flaky", log, fail_after_s=1), Restarts(3, backoff_s=2))
        failure = await supervisor.wait_for_failure()
        assert isinstance(failure, OSError)
        assert [at for what, name, at in log if (what, name) == ("start", "flaky")] == [0, 1, 4, 9]
        assert log[-1][:2] == ("stop", "steady")


async def test_failures_outside_the_window_are_forgiven(autojump_clock):
    log = []
    async with open_supervisor("top") as supervisor:
        await supervisor.start("flaky", actor("flaky", log, fail_after_s=20), Restarts(1, window_s=10))
        await trio.sleep(205)
        assert supervisor.failure is None
        assert sum(what == "start" for what, _, _ in log) == 11


async def test_an_error_before_starting_is_raised_by_start():
    async def broken(started):
        raise OSError("no")

    async with open_supervisor("top") as supervisor:
        with pytest.raises(OSError, match="no"):
            await supervisor.start("broken", broken, Restarts(5))


async def test_a_task_that_raises_in_a_brood_disturbs_no_other(autojump_clock, caplog):
    async def bad():
        raise ValueError("boom")

    brood = Brood()
    async with open_supervisor("top") as supervisor:
        await supervisor.start("brood", brood.run)
        brood.spawn("good", trio.sleep_forever)
        brood.spawn("bad", bad)
        await trio.sleep(1)
        assert supervisor.tree() == TaskNode("top", (TaskNode("brood", (TaskNode("good", ()),)),))
    assert "boom" in caplog.text
    assert not brood.is_open
