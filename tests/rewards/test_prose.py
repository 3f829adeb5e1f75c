import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anchordlm import Hole, Task
from anchordlm.rewards.prose import bleu, fluency

TASK = Task("t", "Caption:<hole>.", hole=Hole("Caption:", "."), language="text")


def test_fluency_is_the_judges_own_loss_on_the_whole_sentence(model_folder):
    judge = model_folder("gpt2")
    tokenizer, model = AutoTokenizer.from_pretrained(judge), AutoModelForCausalLM.from_pretrained(judge)
    opening = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    for sentence, faults in (
        ("The dog's in the hot-dog van.", 1),
        ("A dog, a cat,\na Dog.", 4),
        ("A dog is a pet.", 0),
    ):
        ids = torch.tensor([[opening, *tokenizer.encode(sentence, add_special_tokens=False)]])
        expected = -model(ids, labels=ids).loss.item() - 4 * faults / (ids.shape[1] - 1)
        for text in (f" {sentence}", f" {sentence[:-1]}"):
            assert fluency(TASK, [], text, judge) == pytest.approx(expected, abs=1e-4)
    assert fluency(TASK, [], "", judge) == fluency(TASK, [], " ...", judge) == -15
    assert fluency(TASK, [], "word " * 2000, judge) >= -15  # longer than the judge's context


@pytest.mark.hub
def test_a_real_judge_prefers_a_sentence_to_lists_and_repeats():
    sentence = fluency(TASK, [], " A dog catches a frisbee in the park")
    junk = (
        " dog, catch, frisbee",
        " dog catch frisbee" * 4,
        " dog catch frisbee" + " the" * 8,
        " dog catch frisbee.\n\n\n\n",
    )
    assert all(fluency(TASK, [], text) < sentence - 1 for text in junk)


def test_bleu_clips_by_the_best_reference_and_takes_the_nearest_length():
    references = ["A dog runs in the big park.", "The dog sleeps in the park all day long."]
    task = Task("t", "", hole=TASK.hole, language="text", metadata={"references": references})
    precisions = 7 / 7, 5 / 6, 3 / 5, 1 / 4  # of "the dog runs in the park ."; the nearest reference has 8 tokens
    assert bleu(task, [], " The dog runs in the park") == pytest.approx(
        math.exp(1 - 8 / 7) * math.prod(precisions) ** 0.25
    )
    assert bleu(task, [], " a dog runs in the big park") == 1 and bleu(task, [], "") < 0.01
    assert bleu(TASK, [], " A dog") is None
