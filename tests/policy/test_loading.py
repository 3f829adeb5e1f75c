import pytest

from anchordlm import Hole, InputError, Task
from anchordlm.policy.loading import resolve_settings
from anchordlm.policy.settings import PolicySettings
from anchordlm.utils.validation import validate

HOLES = [Task("t", "p", reference="1", hole=Hole("x = ", "\n"))]
PROMPTS = [Task("t", "p", reference="1")]
TEMPLATES = {"tagged": {"0": "<a>"}}


def resolved(tasks, **section):
    return resolve_settings(validate(PolicySettings, section), tasks, TEMPLATES)


@pytest.mark.parametrize(
    ("tasks", "section", "kind", "beam_width"),
    [
        (HOLES, {"model": "scratch", "guesses": 3}, "guesser", 3),
        (HOLES, {"model": "scratch", "kind": "writer"}, "writer", 0),
        (PROMPTS, {"model": "scratch", "guesses": 3}, "writer", 0),
        ([Task("t", "p", hole=Hole("x = ", "\n"))], {"model": "scratch"}, "writer", 0),
        (HOLES, {}, "scorer", 0),
    ],
)
def test_the_tasks_decide_the_kind_once(tasks, section, kind, beam_width):
    settings = resolved(tasks, **section)
    assert (settings.kind, settings.beam_width) == (kind, beam_width)
    assert resolved(tasks, **settings.model_dump()).model_dump() == settings.model_dump()


def test_only_a_scorer_takes_the_templates():
    assert resolved(HOLES).sources[-1].options == {"anchors": [TEMPLATES["tagged"]]}
    assert not resolved(HOLES, model="scratch").sources


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"model": "scratch", "kind": "guesser"}, "not every task is a hole. Use policy.kind=writer"),
        ({"model": "gpt2", "kind": "scorer"}, "not every task is a hole. Leave it out"),
        ({"model": "gpt2", "guesses": 0}, "`kind: writer` in place of `guesses: 0`"),
        ({"guesses": 0}, "For a scorer that makes none, leave out"),
        ({"kind": "writer"}, "Missing key 'policy.model'"),
        ({"kind": "anchordlm.policy.kinds:Writer"}, "Missing key 'policy.model'"),
    ],
)
def test_a_kind_that_cannot_work_is_refused(section, message):
    with pytest.raises(InputError, match=message):
        resolved(PROMPTS, **section)
