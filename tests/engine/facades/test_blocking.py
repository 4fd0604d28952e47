"""`creche.LLM`, on the simulated engine."""

import inspect
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
import trio

import creche
from support.simulated import solo

SHORT = creche.Sampling(max_tokens=8, seed=1, ignore_eos=True)
ENDLESS = creche.Sampling(max_tokens=4000, seed=1, ignore_eos=True)
HI = [{"role": "user", "content": "hi"}]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def assert_freed(llm, ended):
    until(lambda: not (llm.status().requests or llm.status().blocks.held))
    assert [event.outcome for event in ended] == ["cancelled"]


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def llm(hardware):
    with creche.LLM("m") as llm:
        yield llm


@pytest.fixture
def ended(llm):
    with llm.observe((events := []).append, only=[creche.events.Ended]):
        yield events


@pytest.mark.parametrize("face", [creche.LLM, creche.aio.Engine])
def test_a_face_has_all_of_the_engine_with_the_same_arguments(face):
    for name, member in vars(creche.Engine).items():
        if not name.startswith("_"):
            own = getattr(face, name)
            if inspect.isfunction(member):
                assert inspect.signature(own).parameters == inspect.signature(member).parameters


def test_generate_gives_a_list_with_a_result_for_each_prompt(llm):
    other = creche.Sampling(max_tokens=5, seed=2, ignore_eos=True, n=2)
    first, second = llm.generate(["one", "three"], [SHORT, other])
    assert first.token_ids == solo("one", SHORT)
    assert [choice.token_ids for choice in second.choices] == [solo("three", other, n) for n in (0, 1)]
    assert (second.usage.prompt_tokens, second.usage.completion_tokens) == (5, 10)
    assert [result.token_ids for result in llm.generate("one", SHORT)] == [first.token_ids]


def test_a_stream_adds_up_to_the_whole_answer(llm):
    assert tuple(t for delta in llm.stream("one", SHORT) for t in delta.token_ids) == solo("one", SHORT)
    with llm.stream("one", SHORT, request_id="a") as stream:
        assert stream.result().token_ids == solo("one", SHORT)
        assert (stream.id, stream.prompts, stream.usage.completion_tokens) == ("a", [tuple(b"one")], 8)


def test_chats_are_a_list_too_and_stream(llm):
    first, second = llm.chat([HI, HI], SHORT)
    assert first.content == second.content == "".join(delta.content for delta in llm.stream_chat(HI, SHORT))
    assert first.content == llm.generate(HI, SHORT)[0].text != ""


def test_the_rest_of_the_engine_is_there(llm):
    assert llm.detokenize(llm.tokenize("one")) == "one"
    llm.pause()
    assert (llm.is_paused, llm.is_ready) == (True, False)
    llm.resume()
    assert (llm.is_ready, llm.status().paused, llm.model) == (True, False, "simulated")


def test_a_pooling_model_embeds_and_scores(hardware):
    hardware.pooler = creche.Pooler(task="embed", method="mean", width=8, activation="normalize")
    with creche.LLM("m", max_model_len=64) as llm:
        query, document = llm.embed(["one", "two"])
        assert llm.score("one", ["one", "two"]).tolist() == pytest.approx([1, query @ document], abs=1e-6)
        assert llm.pooler == hardware.pooler


def test_errors_reach_the_caller_as_they_are(llm):
    with pytest.raises(creche.InvalidRequestError, match="prompt 1") as caught:
        llm.generate(["one", "x" * 5000], SHORT)
    assert caught.value.index == 1
    with pytest.raises(creche.InvalidRequestError):
        llm.stream("x" * 5000)  # before it is read
    with pytest.raises(creche.DeadlineError):
        list(llm.stream("one", ENDLESS, timeout=0.02))
    with pytest.raises(TypeError, match="there is no option sead"):
        creche.LLM("m", sead=1)


def test_threads_share_one_engine_and_its_steps(llm, hardware):
    sizes, prompts = [], [f"prompt {number}" for number in range(8)]
    hardware.on_step = lambda rows: sizes.append(len(rows))
    llm.pause()
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda prompt: llm.generate(prompt, SHORT)[0].token_ids, prompts)
        until(lambda: len(llm.status().requests) == 8)
        llm.resume()
        assert list(results) == [solo(prompt, SHORT) for prompt in prompts]
    assert max(sizes) == 8


@pytest.mark.parametrize("wait", [lambda llm: llm.generate("one", ENDLESS), lambda llm: llm.chat(HI, ENDLESS)])
def test_ctrl_c_frees_the_request_and_leaves_the_engine_usable(llm, ended, hardware, wait):
    steps = iter(range(10_000))
    hardware.on_step = lambda rows: next(steps) == 20 and press_ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        wait(llm)
    assert llm.status().requests == ()
    assert_freed(llm, ended)
    assert llm.generate("one", SHORT)[0].token_ids == solo("one", SHORT)


def test_ctrl_c_in_a_read_closes_a_stream_that_is_still_referred_to(llm, ended, hardware):
    steps = iter(range(10_000))
    hardware.on_step = lambda rows: next(steps) == 20 and press_ctrl_c()
    stream = llm.stream("one", ENDLESS)
    with pytest.raises(KeyboardInterrupt):
        stream.result()
    assert_freed(llm, ended)
    with pytest.raises(creche.GenerationError, match="closed"):
        next(stream)


def test_ctrl_c_while_loading_stops_the_load(monkeypatch, hardware):
    stopped = threading.Event()

    @asynccontextmanager
    async def open_engine(model):
        try:
            await trio.sleep(0.05)
            press_ctrl_c()
            yield await trio.sleep_forever()
        finally:
            stopped.set()

    monkeypatch.setattr("creche.engine.startup.open_engine", open_engine)
    with pytest.raises(KeyboardInterrupt):
        creche.LLM("m")
    assert stopped.is_set()


def break_out(llm):
    for _ in llm.stream("one", ENDLESS):
        break


def never_read(llm):
    llm.stream("one", ENDLESS)


def leave_the_block(llm):
    with llm.stream("one", ENDLESS) as stream:
        next(stream)
    return stream


def raise_in_the_loop(llm):
    try:
        for _ in llm.stream_chat(HI, ENDLESS):
            raise KeyboardInterrupt
    except KeyboardInterrupt as error:
        return error  # a notebook keeps the last traceback


@pytest.mark.parametrize("abandon", [break_out, never_read, leave_the_block, raise_in_the_loop])
def test_an_abandoned_stream_frees_its_request(llm, ended, abandon):
    _kept = abandon(llm)
    assert_freed(llm, ended)


def test_closing_ends_the_calls_under_way_and_refuses_later_ones(llm):
    stream = llm.stream("one", ENDLESS)
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(llm.wait_for_failure), threads.submit(llm.generate, "one", ENDLESS)]
        until(lambda: len(llm.status().requests) == 2)
        llm.close()
    for call in (calls[0].result, calls[1].result, stream.result, llm.status, lambda: llm.generate("one")):
        with pytest.raises(creche.EngineStoppedError):
            call()
    assert not llm.is_ready


def test_an_llm_that_is_dropped_closes_but_not_under_its_stream(hardware):
    stream = creche.LLM("m").stream("one", SHORT)
    assert stream.result().token_ids == solo("one", SHORT)
    del stream
    until(lambda: "creche" not in [thread.name for thread in threading.enumerate()])


def test_an_observer_may_ask_the_engine_but_not_wait_for_it(llm):
    seen = []

    def observer(event):
        seen.append(llm.status().model)
        with pytest.raises(RuntimeError, match="observer") as caught:
            llm.tokenize("one")
        seen.append(caught.type)

    with llm.observe(observer, only=[creche.events.Ended]):
        llm.generate("one", SHORT)
    llm.generate("one", SHORT)
    assert seen == ["simulated", RuntimeError]


def test_a_stream_can_be_closed_on_the_engines_own_thread(llm, ended):
    stream = llm.stream("one", ENDLESS)
    with llm.observe(lambda event: stream.close(), only=[creche.events.Generated]):
        assert_freed(llm, ended)


def test_a_fork_is_told_that_the_engine_is_not_its_own(llm):
    if (pid := os.fork()) == 0:
        try:
            llm.generate("one", SHORT)
        except creche.EngineStoppedError as error:
            llm.close()
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert llm.generate("one", SHORT)[0].token_ids == solo("one", SHORT)
