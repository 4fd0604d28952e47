import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from creche.kernels.ops import Draw
from creche.kernels.reference import ReferenceOps

SETTINGS = [(1.0, 0, 1.0, 0.0), (0.5, 7, 1.0, 0.0), (1.5, 0, 0.8, 0.0), (1.0, 0, 1.0, 0.1), (2.0, 20, 0.9, 0.3)]


def check_distribution(ops, temperature, top_k, top_p, min_p):
    """Evenly spaced uniforms must land on each token as often as transformers' probability says."""
    torch.manual_seed(1)
    logits, count = torch.randn(1, 77) * 2, 2000
    scores = TemperatureLogitsWarper(temperature)(None, logits)
    for warper in (TopKLogitsWarper(top_k or 77), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    expected = scores[0].softmax(-1)
    draws = [Draw(temperature, top_k, top_p, min_p, (i + 0.5) / count) for i in range(count)]
    shares = torch.tensor(ops.sample(logits.repeat(count, 1), draws)).bincount(minlength=77) / count
    assert shares[expected == 0].sum() == 0
    torch.testing.assert_close(shares, expected, atol=1.1 / count, rtol=0)


@pytest.mark.parametrize("settings", SETTINGS)
def test_native_sampling_has_the_distribution_of_transformers(native, settings):
    check_distribution(native, *settings)


@pytest.mark.parametrize("settings", SETTINGS)
def test_reference_sampling_has_the_distribution_of_transformers(settings):
    check_distribution(ReferenceOps(), *settings)


@pytest.mark.parametrize("width", [1, 5, 16, 1001, 49152])
def test_greedy_and_its_limits_take_the_largest_logit(native, width):
    torch.manual_seed(width)
    logits = torch.randn(9, width) - 10
    for uniform in (0.0, 1 - 2**-53):
        for settings in [
            (0.0, 0, 1.0, 0.0),
            (1.0, 1, 1.0, 0.0),
            (1e300, 1, 1.0, 0.0),
            (1.0, 0, 1e-9, 0.0),
            (1.0, 0, 1.0, 1.0),
        ]:
            assert native.sample(logits, [Draw(*settings, uniform)] * 9) == logits.argmax(-1).tolist()
    torch.testing.assert_close(torch.tensor(native.log_normalizers(logits)), logits.logsumexp(-1))


def test_a_line_that_is_not_finite_fails_alone(native):
    logits = torch.full((4, 37), -torch.inf)
    logits[0, 20], logits[1, 36], logits[1, 3], logits[2, 0] = 1, torch.nan, 1, torch.inf
    for ops in (native, ReferenceOps()):
        for draw in (Draw(0.0, 0, 1.0, 0.0, 0.0), Draw(1.0, 5, 0.9, 0.0, 1 - 2**-53)):
            assert ops.sample(logits, [draw] * 4) == [20, None, None, None]


@pytest.mark.parametrize("spread", [0.01, 1.0, 30.0])
def test_a_whole_vocabulary_with_ties_and_masks_is_cut_where_the_reference_cuts_it(native, spread):
    torch.manual_seed(2)
    logits = (torch.randn(40, 49152) * spread).bfloat16().float()
    logits[::2, 100:40000] = -torch.inf
    settings = [(0, 0.9), (50, 1.0), (3000, 0.3), (10**6, 0.99)]
    draws = [Draw(0.8, *settings[i // 2 % 4], 0.0, (i + 0.5) / 40) for i in range(40)]
    assert native.sample(logits, draws) == ReferenceOps().sample(logits, draws)
