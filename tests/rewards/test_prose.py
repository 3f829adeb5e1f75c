import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anchordlm import Hole, Task
from anchordlm.rewards.prose import bleu, fluency

TASK = Task("t", "Caption:<hole>.", hole=Hole("Caption:", "."), language="text")


def scores(texts, judge):
    return fluency([TASK] * len(texts), None, texts, judge)


def test_fluency_is_the_judges_own_loss_on_the_whole_sentence(model_folder):
    judge = model_folder("gpt2")
    tokenizer, model = AutoTokenizer.from_pretrained(judge), AutoModelForCausalLM.from_pretrained(judge)
    opening = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    expected = {}
    for sentence, faults in (
        ("The dog's in the hot-dog van.", 1),
        ("A dog, a cat,\na Dog.", 4),
        ("A dog is a pet.", 0),
    ):
        ids = torch.tensor([[opening, *tokenizer.encode(sentence, add_special_tokens=False)]])
        expected[sentence] = (3 - model(ids, labels=ids).loss.item()) * (ids.shape[1] - 1) - 4 * faults
    for cut in (None, -1):  # the hole's full stop counts once, whether or not the answer has one
        assert scores([f" {text[:cut]}" for text in expected], judge) == pytest.approx([*expected.values()], abs=1e-3)
    assert scores(["", " ..."], judge) == [-100, -100]
    assert math.isfinite(scores(["word " * 2000], judge)[0])  # longer than the judge's context


@pytest.mark.hub
def test_a_real_judge_prefers_a_sentence_to_lists_repeats_and_padding():
    words, sentence = " dog catch frisbee", " A dog catches a frisbee in the park"
    junk = [" dog, catch, frisbee", words * 4, words + " the" * 8, sentence + "." + "\n" * 6 + "A", sentence * 2]
    good, *bad = scores([sentence, *junk], "distilbert/distilgpt2")
    assert max(bad) < good - 3


def test_bleu_clips_by_the_best_reference_and_takes_the_nearest_length():
    references = ["A dog runs in the big park.", "The dog sleeps in the park all day long."]
    task = Task("t", "", hole=TASK.hole, language="text", metadata={"references": references})
    precisions = 7 / 7, 6 / 6, 3 / 5, 1 / 4  # of "the dog runs in the park ."; the nearest reference has 8 tokens
    assert bleu(task, [], " The dog runs in the park") == pytest.approx(
        math.exp(1 - 8 / 7) * math.prod(precisions) ** 0.25
    )
    assert bleu(task, [], " a dog runs in the big park") == 1 and bleu(task, [], "") < 0.01
    assert bleu(TASK, [], " A dog") is None and bleu(TASK, [], " A dog", missing=0) == 0
