import pytest
import trio

from creche.nursery import Mailbox, MailboxFullError


async def test_collect_takes_everything_in_order_and_makes_room():
    mailbox = Mailbox(2)
    mailbox.post(1)
    mailbox.post(2)
    with pytest.raises(MailboxFullError):
        mailbox.post(3)
    assert await mailbox.collect() == [1, 2]
    mailbox.post(3)
    assert await mailbox.collect() == [3]


async def test_wake_ups_merge_and_take_no_room(autojump_clock):
    mailbox = Mailbox(0)
    mailbox.wake()
    mailbox.wake()
    assert await mailbox.collect() == []
    with pytest.raises(trio.TooSlowError), trio.fail_after(1):
        await mailbox.collect()


async def test_a_cancelled_collect_loses_nothing():
    mailbox = Mailbox(1)
    mailbox.post("kept")
    with trio.CancelScope() as scope:
        scope.cancel()
        await mailbox.collect()
    assert scope.cancelled_caught
    assert await mailbox.collect() == ["kept"]
