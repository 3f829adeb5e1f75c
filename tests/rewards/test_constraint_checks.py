import ast

import pytest

from anchordlm import Constraint, InputError, Task, load_env, rewards
from anchordlm.rewards.constraint_checks import code_features, code_meets


@pytest.mark.parametrize(
    ("feature", "source", "present"),
    [
        ("construct while", "while x: pass", True),
        ("construct while", "x = 'while x: pass'  # while", False),
        ("construct for", "y = [a for a in b]", False),
        ("construct comprehension", "y = sum(a for a in b)", True),
        ("construct loop", "for a in b: pass", True),
        ("construct if", "y = a if b else c", True),
        ("construct yield", "def f():\n    yield 1", True),
        ("construct import", "from os import path", True),
        ("construct recursion", "def f(n):\n    return f(n - 1)", True),
        ("construct recursion", "def f(n):\n    return n\nf(1)", False),
        ("construct recursion", "def sort(xs):\n    xs.sort()", False),
        ("construct recursion", "class A:\n    def f(self):\n        self.f()", True),
        ("construct recursion", "class A:\n    def max(self):\n        max(self.items)", False),
        ("call type", "type(x).a = 1", True),
        ("call sorted", "y = sorted(x)", True),
        ("call sorted", "y = (sorted)(x)", True),
        ("call sorted", "y = [*sorted(x)]", True),
        ("call sorted", "y = f'{sorted(x)}'", True),
        ("call sorted", "sorted = 'sorted(x)'", False),
        ("call sorted", "s = sorted\ns(x)", True),
        ("call sorted", "def f(x, s=sorted): return s(x)", True),
        ("call sorted", "y = next(map(sorted, [x]))", True),
        ("call sorted", "def f(sorted): return g(sorted)", False),
        ("call len", "y = max(x, key=len)", True),
        ("call list", "def f(x: list): return isinstance(x, (list, tuple))", False),
        ("call list", "from collections import defaultdict\ngroups = defaultdict(list)", False),
        ("call sqrt", "from math import sqrt as r\nr(2)", True),
        ("call math.sqrt", "import math as m\nm.sqrt(2)", True),
        ("call math.sqrt", "from cmath import sqrt\nsqrt(2)", False),
        ("call sort", "x[0].sort()", True),
        ("call math.sqrt", "math.sqrt(2)", True),
        ("call math.sqrt", "cmath.sqrt(2)", False),
        ("name total", "é = 'é'; total = 0", True),
        ("name total", "subtotal = '''total'''  # total", False),
    ],
)
def test_use_and_avoid(feature, source, present):
    assert code_meets(Constraint.parse(f"use {feature}"), source) is present
    assert code_meets(Constraint.parse(f"Avoid  {feature}"), source) is not present


def test_broken_code_avoids_nothing_and_success_needs_everything():
    constraints = (Constraint("avoid", "construct", "while"), Constraint("use", "name", "y"))
    task = Task("t", "p", ("assert x == 1",), constraints=constraints)
    texts = ["x = = 1", "x = 1", "x = y = 1", "x = y = 2"]
    assert [rewards.constraints(task, [], text) for text in texts] == [0, 0.5, 1, 1]
    assert [rewards.success(task, [], text) for text in texts] == [0, 0, 1, 0]
    assert task.statement == "p\nDo not use a while loop. Use the name y."


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("use while", "three words"),
        ("use construct whlie", "Did you mean 'while'"),
        ("use call f()", "plain Python name"),
    ],
)
def test_bad_constraints(text, message):
    with pytest.raises(InputError, match=message):
        Constraint.parse(text)


def test_a_task_takes_lists_lone_strings_and_written_constraints():
    tidy = Task("t", "p", ("assert x",), constraints=(Constraint("avoid", "call", "sum"),))
    assert Task("t", "p", "assert x", constraints=["avoid call sum"]) == tidy


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_calls_and_loops_agree_with_pythons_own_parser_on_mbpp(public_data):
    for task in load_env("mbpp", data=str(public_data / "mbpp/mbpp.jsonl")).all:
        nodes, found = list(ast.walk(ast.parse(task.reference))), code_features(task.reference)
        callees = [node.func for node in nodes if isinstance(node, ast.Call)]
        calls = {getattr(node, "id", None) or getattr(node, "attr", None) for node in callees} - {None}
        assert {value for kind, value in found if kind == "call" and value.isidentifier()} == calls, task.task_id
        for name, kind in [("while", ast.While), ("for", ast.For), ("comprehension", ast.comprehension)]:
            assert (("construct", name) in found) == any(isinstance(node, kind) for node in nodes), task.task_id


WORKING = "First add 2 and 2.\n\nIt\N{RIGHT SINGLE QUOTATION MARK}s  4, #a #b.\nThe answer is \\boxed{4}."


@pytest.mark.parametrize(
    ("written", "holds"),
    [
        ('use phrase "first ADD"', True),
        ("use phrase it's 4", True),
        ("use phrase #b", True),
        ("use phrase ad", False),
        ("avoid phrase answer", False),
        ("use format boxed", True),
        ("use format sentence", True),
        ("use format hashes", False),
        ("max steps 2", True),
        ("min steps 3", False),
        ("max lines 2", False),
        ("min words 13", True),
        ("max words 12", False),
        ("max characters 20", False),
    ],
)
def test_constraints_on_text(written, holds):
    task = Task("t", "p", answer="4", constraints=written)
    assert {rewards.success(task, [], WORKING) for _ in range(20)} == {holds}
    assert rewards.constraints(task, [], " ") == 0
    assert Constraint.parse(str(task.constraints[0])) == task.constraints[0]


def meets(constraint, text):
    return rewards.constraints(Task("t", "", constraints=[constraint], language="text"), [], text) == 1


@pytest.mark.parametrize(
    ("word", "forms", "others"),
    [
        ("catch", "catch Catches catching caught", "catcher cat"),
        ("car", "cars car's", "caring cared care scar"),
        ("ride", "rides riding rode ridden", "rid rider ridding"),
        ("sit", "sits sitting sat", "siting site"),
        ("carry", "carries carried carrying", "carrier carryed"),
        ("tie", "ties tied tying", "tier"),
        ("travel", "traveled travelled travelling", "traveler"),
        ("knife", "knives", "knifelike"),
        ("Fireman", "firemen", "fire"),
        ("see", "seeing saw seen", "seing"),
    ],
)
def test_a_lemma_counts_in_its_inflected_forms_and_not_in_other_words(word, forms, others):
    assert all(meets(f"use lemma {word}", f"So, {form}.") for form in forms.split())
    assert not meets(f"use lemma {word}", others) and meets(f"avoid lemma {word}", others)


@pytest.mark.parametrize(
    ("reply", "is_met"),
    [
        ('{"age": 3, "name": null, "more": []}', True),
        ('<think>{}</think>\n```json\n{"name": "Al", "age": 3}\n```\n', True),
        ('{"name": "Al", "age": 3}<|eot_id|> and so on', True),
        ('Sure! {"name": "Al", "age": 3}', False),
        ('{"Name": "Al", "age": 3}', False),
        ('{"person": {"name": "Al", "age": 3}}', False),
        ('["name", "age"]', False),
        ('{"name": "Al", "age": NaN}', False),
        ('{"name": "Al", "age": 3,}', False),
        pytest.param("[" * 100_000, False, id="deep"),
    ],
)
def test_json_keys_needs_the_whole_reply_to_be_such_an_object(reply, is_met):
    assert meets("use json_keys name, age", reply) == is_met


@pytest.mark.parametrize("keys", ["name, age", "name,age", '"name", "age"', '["name", "age"]', "['name', 'age']"])
def test_json_keys_are_stated_however_they_were_typed(keys):
    assert (
        Constraint.parse(f"use json_keys {keys}").sentence
        == 'Reply with a JSON object that has the keys "name", "age".'
    )


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ("avoid json_keys a", "must begin with use"),
        ("use json_keys a, a", "each key once"),
        ("use json_keys a,, b", "each key once"),
        ("use json_keys []", "each key once"),
        ("use lemma hot dog", "one word"),
        ("use json_keys a", "tests for a program"),
    ],
)
def test_bad_lemmas_and_keys_are_refused(constraint, message):
    with pytest.raises(InputError, match=message):
        Task("t", "", "assert True", constraints=[constraint])
