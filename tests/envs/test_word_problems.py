import re

import pytest

from anchordlm import InputError, load_env
from anchordlm.rewards import success


@pytest.mark.parametrize("steps", [3, 5])
def test_the_answer_follows_from_the_story_and_appears_only_at_the_end(steps):
    splits = load_env("word_problems", steps=steps, train=100, validation=20, test=100)
    for task in splits.all:
        total = int(re.search(r"has (\d+)", task.prompt)[1])
        events = re.findall(r"(gets|loses|doubles) (\w+)", task.prompt)
        for verb, amount in events:
            total += total if verb == "doubles" else int(amount) * (1 if verb == "gets" else -1)
        assert (len(events), task.answer) == (steps, str(total))
        for solution in task.solutions:
            assert re.findall(r"\d+", task.prompt + solution.rpartition("=")[0]).count(task.answer) == 0
    assert all(success(task, [], solution) for task in splits.test[:10] for solution in task.solutions)


def test_more_problems_than_there_are_is_refused():
    with pytest.raises(InputError, match="Ask for fewer"):
        load_env("word_problems", steps=2)
