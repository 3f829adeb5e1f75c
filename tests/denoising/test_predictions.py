import pytest
import torch
from scipy import stats
from transformers import TopPLogitsWarper

from anchordlm import Decoding
from anchordlm.denoising.predictions import _mix, distribution, draw, predict_tokens, uniform


def test_the_mixer_gives_splitmix64s_published_first_output():
    assert _mix(torch.tensor([0])).item() % 2**64 == 0xE220A8397B1DCDAF


def test_noise_is_uniform_and_independent_across_seeds_draws_and_positions():
    count = torch.arange(20_000)
    streams = [uniform(count, 0, count * 0), uniform(count, 1, count * 0), uniform(count, 0, count * 0 + 1)]
    streams += [uniform(count + 1, 0, count * 0), uniform(count * 0 + 5, 3, count)]
    assert all(stats.kstest(stream, "uniform").pvalue > 0.001 for stream in streams)
    assert (torch.corrcoef(torch.stack(streams)) - torch.eye(5)).abs().max() < 0.03


@pytest.mark.parametrize("temperature", [0.5, 1.0, 3.0])
def test_tokens_follow_the_tempered_softmax(temperature):
    logits, draws = torch.tensor([-torch.inf, 1.0, 0.0, -torch.inf, -1.0, 2.0, -torch.inf]), 10_000
    grid = torch.cat([torch.arange(draws - 1) / draws, torch.tensor([1 - 2**-24])])
    counts = draw(distribution(logits.repeat(draws, 1), temperature, 1), grid).bincount(minlength=7)
    torch.testing.assert_close(counts / draws, (logits / temperature).softmax(-1), atol=2 / draws, rtol=0)
    assert counts[[0, 3, 6]].sum() == 0


@pytest.mark.parametrize("top_p", [0.01, 0.5, 0.9, 0.999])
def test_top_p_is_transformers_nucleus(top_p):
    logits = 3 * torch.randn(50, 300, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p)(None, logits / 0.7).softmax(-1)
    torch.testing.assert_close(distribution(logits, 0.7, top_p), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_float32_draws_from_a_real_sized_vocabulary_match_float64(device):
    generator = torch.Generator().manual_seed(0)
    logits, noise = 3 * torch.randn(1, 150_000, generator=generator), torch.rand(300, generator=generator)
    logits[:, ::3] = -torch.inf
    tokens = draw(distribution(logits.to(device), 1, 1).expand(300, -1), noise.to(device)).cpu()
    cdf = logits[0].double().softmax(-1).cumsum(0)
    assert (tokens % 3).all()
    assert ((cdf[tokens - 1] - 1e-5 <= noise) & (noise <= cdf[tokens] + 1e-5)).all()


def test_a_threshold_looks_at_the_untempered_probability():
    decoding = Decoding(temperature=0.1, tempered=True, threshold=0.9)
    found = predict_tokens(torch.tensor([[0.6, 0.4]]).log(), decoding, torch.zeros(1), torch.zeros(1, 2))
    assert (found.confidence.item(), found.priority.item()) == pytest.approx((0.6, 0.983), abs=1e-3)


def test_scores_match_their_definitions():
    probabilities = torch.tensor([[0.5, 0.5, 0.0], [0.6, 0.25, 0.15]])

    def scores(**settings):
        noise = torch.tensor([[0.0, 0.0], [0.7, 0.0]])
        return predict_tokens(probabilities.log(), Decoding(**settings), torch.tensor([3, 4]), noise).priority.tolist()

    assert scores(temperature=1.0) == pytest.approx([0.5, 0.25])
    assert scores(order="margin", temperature=0.5) == pytest.approx([0.0, 0.35])
    assert scores(order="entropy") == pytest.approx(-stats.entropy(probabilities, axis=1))
    assert scores(order="entropy", temperature=0.5, tempered=True) == pytest.approx(
        -stats.entropy(probabilities**2, axis=1)
    )
