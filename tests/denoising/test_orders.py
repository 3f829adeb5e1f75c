import pytest
import torch
from scipy import stats

from anchordlm.denoising.noise import _mix, uniform
from anchordlm.denoising.orders import choose_tokens, priority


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
    counts = choose_tokens(logits.repeat(draws, 1), temperature, grid).bincount(minlength=7)
    torch.testing.assert_close(counts / draws, (logits / temperature).softmax(-1), atol=2 / draws, rtol=0)
    assert counts[[0, 3, 6]].sum() == 0


def test_scores_match_their_definitions():
    probabilities = torch.tensor([[0.5, 0.5, 0.0], [0.6, 0.25, 0.15]])
    arguments = (probabilities.log(), torch.tensor([0, 1]), torch.tensor([3, 4]), torch.zeros(2))
    assert priority("confidence", *arguments).tolist() == pytest.approx([0.5, 0.25])
    assert priority("margin", *arguments).tolist() == pytest.approx([0.0, 0.35])
    assert priority("entropy", *arguments).tolist() == pytest.approx(-stats.entropy(probabilities, axis=1))
