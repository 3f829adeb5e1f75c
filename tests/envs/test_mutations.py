import ast
import io
import json
import tokenize

import pytest

from anchordlm import InputError
from anchordlm.envs.mutations import FAMILY_OF, check_kinds, edits
from anchordlm.rewards.parsing import is_valid

PROGRAM = '''\
import re


def score(words: list[str], limit: int = 3) -> int:
    """Count 1 + 1, é."""
    total = 0  # é + 1
    if not words:
        return 0
    for word in sorted(words, reverse=True):
        size: int = len(word.strip()) + 1
        if size > limit and re.match("[a-z]+é", word[1:]):
            total += max(size, limit)
            continue
        else:
            total -= 2
        total *= 5
    return abs(total)
'''
CHANGES = [
    ("off_by_one", "-= 2", "-= 3"),
    ("wrong_constant", "True", "False"),
    ("wrong_sign", "-= 2", "-= -2"),
    ("wrong_string", "[a-z]+", "[A-Z]+"),
    ("wrong_initial_value", "total = 0", "total = 1"),
    ("wrong_bound", "[1:]", "[2:]"),
    ("wrong_comparison", "size > limit", "size >= limit"),
    ("wrong_arithmetic", ")) + 1", ")) - 1"),
    ("wrong_connective", "limit and", "limit or"),
    ("wrong_assignment", "total +=", "total ="),
    ("swapped_operands", "size > limit", "limit > size"),
    ("wrong_jump", "continue", "break"),
    ("wrong_variable", "abs(total)", "abs(size)"),
    ("wrong_target", "total -=", "limit -="),
    ("wrong_function", "max(", "min("),
    ("wrong_method", "re.match", "re.search"),
    ("missing_term", ")) + 1", "))"),
    ("missing_clause", "size > limit and ", ""),
    ("missing_not", "not words", "words"),
    ("missing_call", "abs(total)", "total"),
    ("missing_call", ".strip()", ""),
    ("missing_argument", ", reverse=True", ""),
    ("missing_statement", "import re\n\n\n", ""),
    ("missing_branch", "    if not words:\n        return 0\n", ""),
    ("missing_branch", "        else:\n            total -= 2\n", ""),
    ("excess_term", "abs(total)", "abs(total) + 1"),
    ("excess_clause", "not words", "not words or len(words) < 2"),
    ("excess_not", "and re", "and not re"),
    ("excess_call", "word.strip()", "word.strip().lower()"),
    ("excess_argument", ".strip()", '.strip(",")'),
    ("excess_statement", "-= 2\n", "-= 2\n            break\n"),
    ("early_return", "-= 2\n", "-= 2\n            return 0\n"),
    ("over_indented", "    return abs", "        return abs"),
    ("under_indented", "        total *= 5", "    total *= 5"),
]


def texts(source, *kinds):
    changed = (edit.apply(source) for edit in edits(source) if edit.kind in (kinds or FAMILY_OF))
    return set(filter(is_valid, changed))


def fixed_parts(source):
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    nodes = list(ast.walk(ast.parse(source)))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    return (
        [token.string.strip() for token in tokens if token.type == tokenize.COMMENT],
        [(node.name, ast.dump(node.args), node.returns and ast.dump(node.returns)) for node in functions],
        [ast.get_docstring(node, clean=False) for node in functions],
        [ast.dump(node.annotation) for node in nodes if isinstance(node, ast.AnnAssign)],
    )


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_each_kind_makes_its_change_and_nothing_else(line_break):
    source = PROGRAM.replace("\n", line_break)
    found = {edit.apply(source): edit for edit in edits(source)}
    for kind, old, new in CHANGES:
        wanted = PROGRAM.replace(old, new).replace("\n", line_break)
        assert wanted in found, kind
        assert found[wanted].kind == kind
    assert {kind for kind, _, _ in CHANGES} == set(FAMILY_OF)


def test_real_programs_keep_their_comments_docstrings_and_signatures(public_data):
    rows = (public_data / "mbpp/mbpp.jsonl").read_text().splitlines()
    for source in [PROGRAM, *(json.loads(row)["code"] for row in rows[::160])]:
        found, fixed = [edit.apply(source) for edit in edits(source)], fixed_parts(source)
        assert len({source, *found}) == len(found) + 1 > 1
        assert all(fixed_parts(text) == fixed for text in filter(is_valid, found))


def test_added_code_has_the_programs_own_spacing_quotes_and_indent():
    assert {
        "def f(a,b):\n\tc=a-b\n\treturn c+1",
        "def f(a,b):\n\tc=a-b\n\ta+=1\n\treturn c",
        "def f(a,b):\n\tif a==0:\n\t\treturn 0\n\tc=a-b\n\treturn c",
    } <= texts("def f(a,b):\n\tc=a-b\n\treturn c")
    assert "x=f(a,b) is None" in texts("x=f(a,b)==None")
    assert "x = s.split(',') + ['a']" in texts("x = s.split() + ['a']")


def test_parentheses_stay_with_their_operand():
    assert texts("x = (a + b) / (c)", "swapped_operands") == {"x = (c) / (a + b)", "x = (b + a) / (c)"}
    assert texts("x = abs(a - b) * 2", "missing_call") == {"x = (a - b) * 2"}
    assert texts("x = ((a) and  # why\n (b))", "missing_clause") == {"x = (# why\n (b))"}
    assert texts("x = [a for a in b if (a)]", "missing_branch") == {"x = [a for a in b]"}


def test_most_faults_can_be_undone_by_another_mutation():
    undone = {kind for kind, old, new in CHANGES if PROGRAM in texts(PROGRAM.replace(old, new))}
    cannot_be_listed = {"missing_clause", "missing_statement", "missing_branch"}
    assert undone >= set(FAMILY_OF) - cannot_be_listed
    assert "import re\nx = re.I\n" in texts("x = re.I\n")


def test_bad_input():
    assert edits("def f(:") == edits("") == []
    with pytest.raises(InputError, match="Did you mean 'off_by_one'"):
        check_kinds(["of_by_one"])
