from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from creche import Logprob, Sampling
from creche.engine.device.protocol import Recipe, RowResult
from creche.engine.requests.request import Choice
from creche.engine.requests.results import fold
from creche.engine.requests.transcript import Transcript
from creche.engine.scheduling.input import Input
from creche.engine.text.stream import prepare_stops
from creche.fuzz.simulator.model import EOS, ByteTokenizer


def read(token_ids, cuts, sampling):
    """The answer, if the device reports these tokens in groups that end at the cuts."""
    recipe = Recipe(stop_token_ids=(EOS,), max_length=1 + len(token_ids))
    choice = Choice(
        index=0,
        prompt_index=None,
        task=sampling,
        input=Input((0,)),
        recipe=recipe,
        fingerprint=None,
        admission_cost=0,
    )
    transcript, deltas = Transcript(choice, sampling, prepare_stops(sampling.stop), ByteTokenizer()), []
    for start, stop in pairwise(sorted({0, *(cut for cut in cuts if cut < len(token_ids)), len(token_ids)})):
        group = tuple(token_ids[start:stop])
        reason = recipe.finish_reason(group[-1], 1 + stop, completes_grammar=False)
        logprobs = tuple(Logprob(token_id, -1.0, ()) for token_id in group)
        if not transcript.finished:
            deltas.append(transcript.extend(RowResult(0, stop, group, reason, logprobs)))
    (answer,) = fold(deltas)
    assert tuple(transcript.output) == answer.token_ids == tuple(entry.token_id for entry in answer.logprobs)
    return answer


@given(st.text("abé", min_size=1, max_size=12), st.booleans(), st.sets(st.integers(1, 24)), st.integers(0, 3))
def test_an_answer_is_the_same_however_its_tokens_are_grouped(text, ends, cuts, min_tokens):
    token_ids, sampling = [*text.encode(), *[EOS] * ends], Sampling(stop=["bab"], min_tokens=min_tokens)
    assert read(token_ids, cuts, sampling) == read(token_ids, range(25), sampling)


def test_a_stop_string_drops_the_rest_of_its_result():
    answer = read(list(b"one. two"), (), Sampling(stop=["."]))
    assert (answer.text, bytes(answer.token_ids), answer.finish_reason) == ("one", b"one.", "stop")
