from copy import deepcopy

import pytest

from anchordlm import Decoding, Hole, InputError, Task, denoise
from anchordlm.backbones.codec import Codec
from anchordlm.causal_lm.local import CausalCodec

SYSTEM, USER = {"role": "system", "content": "for x"}, {"role": "user", "content": "a + b"}
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}{{ '[assistant]' * add_generation_prompt }}"
)


@pytest.fixture
def shown(backbone):
    def show(prompt, template=TEMPLATE):
        tokenizer = deepcopy(backbone.tokenizer)
        tokenizer.chat_template = template
        codec = Codec(tokenizer, 400)
        return tokenizer.decode(codec.canvas(*codec.prompts([prompt]), 1).before, skip_special_tokens=True)

    return show


def test_messages_go_through_the_template_or_are_joined(shown):
    assert shown([SYSTEM, USER]) == "[system]for x;[user]a + b;[assistant]"
    assert shown([USER, {"role": "assistant", "content": "def"}]) == "[user]a + b;[assistant]def"
    assert shown([{"role": "User", "content": [{"type": "text", "text": "a + b"}], "name": None}]) == shown("a + b")
    assert shown([SYSTEM, USER], None) == "for x\n\na + b"


def test_constraints_follow_the_users_last_message_and_stand_above_a_hole_in_text(shown):
    task = Task("t", [SYSTEM, USER], constraints="max words 3", language="text")
    assert shown(task) == "[system]for x;[user]a + b\nWrite at most 3 words.;[assistant]"
    assert task.prompt == [SYSTEM, USER] and {task: 1}[deepcopy(task)]
    assert shown(Task("t", "", hole=Hole("a", "b"), constraints="max words 3", language="text")).endswith("words.\na")


def test_one_message_is_its_string_and_a_system_prompt_changes_the_rollout(backbone, model_folder):
    plain, single, both = denoise(backbone, ["a + b", [USER], [SYSTEM, USER]], Decoding(length=8))
    assert plain == single != both
    baseline = CausalCodec(model_folder("llama"))
    baseline.tokenizer.chat_template = TEMPLATE
    assert baseline.tokenizer.decode(baseline.encode([SYSTEM, USER], 1)) == "[system]for x;[user]a + b;[assistant]"


@pytest.mark.parametrize(
    ("prompt", "template", "message"),
    [
        (USER, TEMPLATE, r"For one prompt, pass \[prompt\]"),
        ([SYSTEM], TEMPLATE, "needs a message from the user"),
        ([{"from": "human", "value": "a"}], TEMPLATE, "must look like"),
        ([{"role": "usr", "content": "a"}], TEMPLATE, "Did you mean 'user'"),
        ([{"role": "user", "content": [{"type": "image"}]}], TEMPLATE, "must be text"),
        ([SYSTEM, USER], "{{ messages[-1].content }}", "leaves out the system prompt"),
        ([SYSTEM, USER], "{{ raise_exception('No system role') }}", "refuses these messages: No system role"),
    ],
)
def test_bad_chats_name_the_fix(shown, prompt, template, message):
    with pytest.raises(InputError, match=message):
        shown(prompt, template)
