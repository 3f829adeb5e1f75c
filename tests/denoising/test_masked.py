"""The objective and the perplexity bound, against brute force."""

import math
import random
import statistics
from itertools import combinations, permutations, product

import pytest
import torch
from scipy.integrate import quad

from anchordlm import load_backbone
from anchordlm.backbones.backbone import add_denoiser, denoiser_shape
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.masked import loss_terms
from anchordlm.evaluation.measures import estimate_nats, perplexity_bound

ROW = {"ids": [3, 50, 51, 60, 70, 80, 1], "start": 3, "tokens": 3, "weights": [1.0, 0.0, 0.25]}


@pytest.fixture(scope="module", params=["masked LM", "shifted", "two stages"])
def subject(request, backbone, conformance, model_folder):
    if request.param != "two stages":
        return backbone if request.param == "masked LM" else conformance("dream")
    subject = load_backbone(model_folder("modernbert"), "cpu")
    torch.manual_seed(0)
    for weight in add_denoiser(subject.model, denoiser_shape(subject.model.config, 1)).parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return subject


def log_probs(backbone, row, hidden):
    """Of each response token, from the full logits."""
    ids, start = torch.tensor(row["ids"]), row["start"]
    noisy = ids.index_fill(0, torch.tensor(hidden) + start, backbone.codec.mask_id)
    table = backbone.logits(noisy[None])[0].log_softmax(-1)
    return [table[at, ids[at]].item() for at in range(start, start + len(row["weights"]))]


def exact_bound(backbone, row):
    """Over every mask pattern, and by quadrature over t."""
    size = len(row["weights"])
    return -sum(
        quad(lambda t, k=count: t ** (k - 1) * (1 - t) ** (size - k), 0, 1)[0]
        * sum(log_probs(backbone, row, hidden)[at] for at in hidden)
        for count in range(1, size + 1)
        for hidden in combinations(range(size), count)
    )


def batch(backbone, rows, seed=0):
    rng, diffusion = random.Random(seed), diffusion_of(backbone.codec)
    return diffusion.collate([diffusion.corrupt(row, rng) for row in rows])


def test_both_terms_agree_with_full_logits(subject, backbone):
    rows = [ROW, {**ROW, "ids": ROW["ids"][2:], "start": 1}] * 4
    inputs = batch(subject, rows)
    found = loss_terms(subject.model, **inputs)
    two_stages = hasattr(subject.model, "denoiser")
    for index, row in enumerate(rows):
        hidden = [at for at in range(3) if inputs["input_ids"][index, row["start"] + at] == subject.codec.mask_id]
        assert (inputs["input_ids"][index] == subject.codec.mask_id).sum() == len(hidden)
        own = log_probs(subject, row, hidden)
        first = log_probs(backbone, row, hidden) if two_stages else own  # the same weights with no denoiser
        anchor = -sum(row["weights"][at] * first[at] for at in (range(3) if two_stages else hidden))
        assert found.nelbo[index].item() == pytest.approx(-sum(own[at] for at in hidden) / len(hidden), rel=1e-4)
        assert found.anchor[index].item() == pytest.approx(anchor / len(hidden), rel=1e-4)
        assert (first != own) == two_stages


def test_logits_are_made_only_where_a_term_reads_them(subject):
    inputs, sizes = batch(subject, [ROW] * 5), []
    with subject.model.get_output_embeddings().register_forward_hook(lambda _, __, out: sizes.append(out.shape[1])):
        loss_terms(subject.model, **inputs)
    assert sizes == [inputs["masked"].sum() + 2 * 5 * hasattr(subject.model, "denoiser")]


def test_the_estimate_agrees_with_brute_force_within_its_stated_error(subject):
    found = perplexity_bound(subject, [ROW], 3000)
    assert found["perplexity_error"] < 0.1 * found["perplexity"]
    assert abs(found["perplexity"] - math.exp(exact_bound(subject, ROW) / 3)) < 3 * found["perplexity_error"]


def test_the_interval_holds_the_bound_and_needs_ten_rows(backbone):
    rows = [ROW | {"ids": [3, 50, 51, 60 + number, 70, 80 + number, 1]} for number in range(10)]
    found = perplexity_bound(backbone, rows, 2)
    assert found["perplexity_interval"][0] < found["perplexity"] < found["perplexity_interval"][1]
    assert perplexity_bound(backbone, rows[:9], 2)["perplexity_interval"] is None


def test_the_stated_error_is_the_spread_of_repeated_estimates(backbone):
    (nats,) = estimate_nats(backbone, [ROW], 100 * 50)
    spread = statistics.stdev(statistics.fmean(nats[start : start + 50]) / 3 for start in range(0, len(nats), 50))
    found = perplexity_bound(backbone, [ROW], 50)
    assert found["perplexity_error"] / found["perplexity"] == pytest.approx(spread, rel=0.3)


def test_it_bounds_the_likelihood_on_a_vocabulary_that_can_be_enumerated(model_folder):
    """With three tokens, the model's probabilities of all 9 responses sum to 1, and each lies above its bound."""
    subject, tokens, total = load_backbone(model_folder("modernbert"), "cpu"), [60, 70, 80], 0
    bias = subject.model.get_output_embeddings().bias
    bias[:] = -1e4
    bias[tokens] = 0
    for response in product(tokens, repeat=2):
        row = {"ids": [3, *response, 1], "start": 1, "tokens": 2, "weights": [0.0, 0.0]}
        by_order = [
            log_probs(subject, row, [a, b])[a] + log_probs(subject, row, [b])[b] for a, b in permutations([0, 1])
        ]
        total += (likelihood := statistics.fmean(map(math.exp, by_order)))
        assert exact_bound(subject, row) == pytest.approx(-statistics.fmean(by_order), rel=1e-4)
        assert exact_bound(subject, row) >= -math.log(likelihood) - 1e-5
        (nats,) = estimate_nats(subject, [row], 400)
        assert abs(statistics.fmean(nats) - exact_bound(subject, row)) < 4 * statistics.stdev(nats) / 20
    assert total == pytest.approx(1, abs=1e-4)
