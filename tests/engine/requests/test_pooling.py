import attrs
import numpy as np
import pytest
import trio
from pytest import approx

import creche
from creche.engine.requests.pooling import Pooling
from creche.fuzz import Faults, SimulatedHardware, open_simulated_engine
from support.simulated import Tap, settled
from support.toy_poolers import CLASSIFIER, DECODER, ENCODER, RERANKER, logit, raw, unit

RAW = Pooling(use_activation=False)
TEXTS = [f"text {i} " * (1 + i % 7) for i in range(60)]


def pooling_engine(pooler, **options):
    return open_simulated_engine(SimulatedHardware(pooler=pooler), **{"max_model_len": 64} | options)


@pytest.mark.parametrize("pooler", [ENCODER, DECODER])
async def test_a_vector_has_the_same_bits_alone_and_in_a_list_longer_than_the_queue(autojump_clock, pooler):
    async with pooling_engine(pooler, max_num_queued_reqs=8, max_num_batched_tokens=16) as engine:
        together = await engine.embed(TEXTS)
        assert together.dtype == np.float32
        assert together == approx(np.array([unit(text) for text in TEXTS]), abs=1e-6)
        assert (await engine.embed(TEXTS[9])).tobytes() == together[9].tobytes()
        assert (await engine.embed([])).shape == (0, 8)
        await settled(engine)


@pytest.mark.parametrize("pooler, num_cached", [(ENCODER, 0), (DECODER, 32)])
async def test_only_a_last_token_model_uses_the_prefix_cache(autojump_clock, pooler, num_cached):
    async with pooling_engine(pooler, block_size=16) as engine:
        await engine.embed("x" * 40)
        pooled = await engine.pool(["x" * 40 + "y"], RAW)
        assert pooled.usage == creche.Usage(41, 0, num_cached)
        assert pooled.vectors[0].tobytes() == raw("x" * 40 + "y").tobytes()


async def test_an_embedding_is_cut_before_it_is_normalized(autojump_clock):
    async with pooling_engine(attrs.evolve(ENCODER, dimensions=(2, 4))) as engine:
        assert await engine.embed("abc", Pooling(dimensions=4)) == approx(unit("abc", 4))
        for dimensions, problem in [(9, "at most 8"), (3, r"one of \[2, 4\]")]:
            with pytest.raises(creche.InvalidRequestError, match=problem):
                await engine.embed("abc", Pooling(dimensions=dimensions))


async def test_the_checkpoints_prefix_and_lower_casing_apply_to_text_alone(autojump_clock):
    async with pooling_engine(attrs.evolve(ENCODER, prefix="Q: ", lowercase=True)) as engine:
        found = await engine.embed(["ABC", list(b"ABC")], RAW)
        assert found.tolist() == [raw("q: abc").tolist(), raw("ABC").tolist()]


@pytest.mark.parametrize("length", [65, 100_000])
async def test_a_text_that_is_too_long_is_refused_unless_it_may_be_truncated(autojump_clock, length):
    text = "".join(map(str, range(length)))[:length]
    async with pooling_engine(ENCODER) as engine:
        with pytest.raises(
            creche.InvalidRequestError, match=r"^prompt 1: .*maximum context length is 64"
        ) as refused:
            await engine.embed([text[:64], text])
        assert refused.value.index == 1
        for count, side, kept in [(-1, "right", text[:64]), (5, "left", text[-5:])]:
            pooling = Pooling(truncate_prompt_tokens=count, truncation_side=side)
            assert await engine.embed(text, pooling) == approx(unit(kept))


async def test_a_cross_encoder_scores_pairs_and_cuts_the_longer_text_first(autojump_clock):
    async with pooling_engine(RERANKER) as engine:
        expected = np.array([logit("q", "one"), logit("q", "two")])
        assert await engine.score("q", ["one", "two"]) == approx(1 / (1 + np.exp(-expected)))
        cut = await engine.score(
            ["ab", "abcdefgh"], ["0123456789"] * 2, attrs.evolve(RAW, truncate_prompt_tokens=8)
        )
        assert cut.tolist() == [logit("ab", "01234"), logit("abc", "0123")]
        with pytest.raises(creche.InvalidRequestError, match="2 queries for 3 documents"):
            await engine.score(["a", "b"], ["x", "y", "z"])


async def test_an_embedding_model_scores_by_the_cosine(autojump_clock):
    async with pooling_engine(ENCODER) as engine:
        assert await engine.score("q", ["a", "q"]) == approx([unit("q") @ unit("a"), 1])
        cut = await engine.score(["p", "qq"], ["ax", "bx"], Pooling(max_tokens_per_doc=1))
        assert cut == approx([unit("p") @ unit("a"), unit("qq") @ unit("b")])


@pytest.mark.parametrize(
    "pooler, call, problem",
    [
        (None, lambda engine: engine.embed("a"), "--runner pooling"),
        (ENCODER, lambda engine: engine.generate("a"), "does not generate"),
        (ENCODER, lambda engine: engine.classify("a"), "cannot classify"),
        (RERANKER, lambda engine: engine.embed("a"), "cannot embed"),
        (CLASSIFIER, lambda engine: engine.score("a", "b"), "3 labels"),
        (ENCODER, lambda engine: engine.embed(["a", None]), "prompt 1: input must be text"),
        (ENCODER, lambda engine: engine.embed([[1], [999]]), "prompt 1: token 0"),
        (RERANKER, lambda engine: engine.score("a", [7]), "must be text"),
        (RERANKER, lambda engine: engine.score("a", {"text": "b"}), "list of texts"),
        (ENCODER, lambda engine: engine.embed([np.nan, "a"]), "prompt 0: input must be text"),
        (ENCODER, lambda engine: engine.embed([creche.Pair("a", "b")]), "call score"),
        (ENCODER, lambda engine: engine.score("q" * 65, ["a", "b"]), "^the query: This model's"),
    ],
)
async def test_what_the_model_cannot_do_is_refused(autojump_clock, pooler, call, problem):
    async with pooling_engine(pooler) as engine:
        with pytest.raises(creche.InvalidRequestError, match=problem):
            await call(engine)


async def test_a_text_that_crashes_an_encoder_is_blamed_and_its_neighbours_get_their_vectors(autojump_clock):
    faults = Faults()
    faults.poison("bad text")
    async with pooling_engine(ENCODER, wrap=faults) as engine, trio.open_nursery() as nursery:

        async def neighbour():
            assert await engine.embed(TEXTS) == approx(np.array([unit(text) for text in TEXTS]), abs=1e-6)

        nursery.start_soon(neighbour)
        with pytest.raises(creche.GenerationError, match="prompt 1: this request crashes"):
            await engine.embed(["fine", "bad text"])


async def test_steps_of_whole_prompts_grow_back_after_memory_ran_out(autojump_clock):
    faults, tap = Faults(), Tap()
    faults.fail_next_step("out of memory")
    async with pooling_engine(
        ENCODER, wrap=lambda device: tap(faults(device)), max_num_batched_tokens=100
    ) as engine:
        await engine.embed(["x" * 7] * 200)
    sizes = [sum(row.stop for row in step.rows) for step in tap.steps]
    assert max(sizes) <= 100
    assert max(sizes[-5:]) >= 14


async def test_texts_may_come_as_an_array_or_a_generator(autojump_clock):
    async with pooling_engine(ENCODER) as engine:
        for texts in (np.array(["a", "b"]), (text for text in "ab"), np.array([[97], [98]])):
            assert await engine.embed(texts) == approx(np.array([unit("a"), unit("b")]))


async def test_a_list_that_has_some_of_its_vectors_is_not_shed(autojump_clock):
    async with pooling_engine(ENCODER, max_num_queued_reqs=60) as engine, trio.open_nursery() as nursery:

        async def newcomer():
            await trio.sleep(0.7)
            with pytest.raises(creche.OverloadedError):
                await engine.embed("a", tenant="other")

        nursery.start_soon(newcomer)
        assert len(await engine.embed(TEXTS)) == 60
