"""A folder of Python becomes tasks that its own tests check."""

import ast
import gc
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from anchordlm import InputError, load_env
from anchordlm.core.fingerprint import fingerprint
from anchordlm.envs.python_project.files import ProjectFiles
from anchordlm.envs.python_project.source import without_examples
from anchordlm.rewards import run_all, run_tests
from anchordlm.rewards.programs import do_nothing

FILES = {
    "src/shop/__init__.py": "from .prices import gross\n",
    "src/shop/rates.py": "VAT = 0.25\n",
    "src/shop/prices.py": '''\
"""Prices in öre."""
import json
from math import ceil

from .rates import VAT

UNUSED = 1


def _rounded(amount):
    return ceil(amount)


def gross(net):
    """With tax."""
    # add the tax
    taxed = net * (1 + VAT)
    return _rounded(taxed)


def untested(net):
    return json.dumps(net)


def unchecked(net):
    net + 1


TEN = gross(8)
''',
    "src/shop/basket.py": '''\
class Basket:
    """
    >>> len(Basket([1, 2]))
    2
    """

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def total(self):
        """The sum, é.

        Examples:
            >>> Basket([400, 21]).total()
            421
        """
        return sum(self.items)

    def broken(self):
        """
        >>> Basket([]).broken()
        1
        """
        return 2


if __name__ == "__main__":
    raise SystemExit(1)
''',
    "tests/conftest.py": "import pytest\n\n@pytest.fixture\ndef net():\n    return 100\n",
    "tests/cases.py": "CASES = [(4, 5), (1, 2)]\n",
    "tests/test_prices.py": """\
import socket
import pytest
from cases import CASES
from shop import gross, prices

def test_gross(net):
    assert gross(net) == 125

class TestGross:
    @pytest.mark.parametrize("given, wanted", CASES)
    def test_cases(self, given, wanted):
        assert prices.gross(given) == wanted

    def test_patched(self, monkeypatch):
        monkeypatch.setattr("shop.prices.VAT", 1)
        assert gross(3) == 6

def test_gross_needs_a_socket():
    socket.socket()
    assert gross(0) == 0

def test_unchecked():
    prices.unchecked(1)
""",
    "old.py": "print 'Python 2'\n",
    ".venv/lib/other.py": "def f():\n    '>>> f()\\n1'\n    return 1\n",
}


def write(folder, files, **saving):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, **saving)
    return str(folder)


def load(folder, **options):
    return load_env("python_project", data=str(folder), validation_share=0, **options)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write(tmp_path_factory.mktemp("project"), FILES)


@pytest.fixture(scope="module")
def tasks(project):
    return {task.metadata["function"]: task for task in load(project).all}


def test_each_function_that_its_tests_check_is_a_task(tasks):
    assert tasks.keys() == {"gross", "Basket.__init__", "Basket.__len__", "Basket.total"}
    assert tasks["gross"].task_id == "src/shop/prices.py::gross"
    names = ("test_gross", "TestGross::test_cases", "TestGross::test_patched", "test_unchecked")  # its import calls it
    assert tasks["gross"].tests == tuple(f"tests/test_prices.py::{name}" for name in names)
    every = list(tasks.values())
    assert set(run_all(every, [task.reference for task in every])) == {"passed"}
    assert "passed" not in run_all(every, list(map(do_nothing, every)))
    assert run_tests(tasks["gross"], "    return ceil(net + net * VAT)") == "passed"
    assert run_tests(tasks["gross"], "    return net * (1 + VAT)") == "wrong_answer"


def test_a_prompt_has_what_the_function_uses_and_no_doctest(tasks):
    assert tasks["gross"].prompt == (
        "from math import ceil\n\nfrom .rates import VAT\n\n\ndef _rounded(amount):\n    return ceil(amount)\n\n\n"
        'def gross(net):\n    """With tax."""\n<hole>\n'
    )
    assert tasks["Basket.total"].prompt == (
        "class Basket:\n\n    def __init__(self, items):\n        self.items = items\n\n"
        '    def total(self):\n        """The sum, é.\n        """\n<hole>\n'
    )


def test_an_answers_process_gets_neither_its_doctest_nor_its_reference(tasks):
    task = tasks["Basket.total"]
    assert not any(">>>" in source for _, _, source in task.project.modules)
    assert "sum(self.items)" not in task.project.filled("")


def test_line_by_line_and_split_by_file(project):
    splits = load(project, unit="line", length="unknown")
    lines = {task.task_id: task for task in splits.all}
    assert lines["src/shop/prices.py::gross:3"].reference == "    taxed = net * (1 + VAT)"
    assert lines["src/shop/prices.py::gross:3"].hole.suffix == "\n    return _rounded(taxed)\n"
    assert len(lines) == 5 and all(task.is_open for task in splits.all)
    assert [len({task.metadata["file"] for task in part}) for part in (splits.train, splits.test)] == [1, 1]


def test_windows_files_in_another_place_give_the_same_tasks(tasks, tmp_path):
    again = load(write(tmp_path, FILES, encoding="utf-8-sig", newline="\r\n"))
    assert fingerprint(again.all) == fingerprint(tasks.values())


def test_a_package_can_be_named_itself(project, tmp_path):
    package = shutil.copytree(f"{project}/src/shop", tmp_path / "shop")
    assert {task.metadata["file"] for task in load(package, test_share=0).all} == {"shop/basket.py"}


@pytest.mark.parametrize(
    ("source", "left"),
    [
        ('def f():\n    """>>> f()\n    """\n', 'def f():\n    ""\n'),
        (
            'def f():\n    r"""A.\n\n    >>> f()\n    1\n\n    B.\n    """\n    return 1',
            'def f():\n    r"""A.\n\n    B.\n    """\n    return 1',
        ),
        ("# Adds.\n# >>> f(3)\n# 7\n#\n# Fast.\nx = 1  # >>> x\n", "# Adds.\n#\n# Fast.\nx = 1\n"),
        ('PROMPT = """\n>>> kept\n"""\n', 'PROMPT = """\n>>> kept\n"""\n'),
    ],
)
def test_only_examples_are_taken_out(source, left):
    assert without_examples(source) == left


ADD = "def add(a, b):\n    return a + b\n"


def fixture(name, value):
    return f"import pytest\n@pytest.fixture\ndef {name}():\n    return {value}\n"


def check(condition, fixtures="", module="calc"):
    return f"from {module} import add\ndef test_add({fixtures}):\n    assert {condition}\n"


ONLY_IN_A = "@pytest.fixture(autouse=True)\ndef where(request):\n    assert '/a/' in request.node.nodeid\n"
SIBLINGS = {
    "tests/a/conftest.py": fixture("n", 1) + ONLY_IN_A,
    "tests/b/conftest.py": fixture("n", 2),
    "tests/a/test_calc.py": check("add(n, 2) == 3", "n"),
    "tests/b/test_calc.py": check("add(n, 2) == 4", "n"),
}
LAYOUTS = {
    "siblings": SIBLINGS,
    "packages": SIBLINGS | dict.fromkeys(["tests/__init__.py", "tests/a/__init__.py", "tests/b/__init__.py"], ""),
    "nested": {
        "conftest.py": fixture("one", 1) + fixture("two", 0),
        "tests/unit/conftest.py": fixture("two", 2),
        "tests/unit/test_calc.py": check("add(one, two) == 3", "one, two"),
    },
    "stray __init__": {"__init__.py": "", "test_calc.py": check("add(1, 2) == 3")},
    "sys.path": {
        "lib/sums.py": ADD,
        "tests/test_sums.py": "import sys\nsys.path.insert(0, 'lib')\n" + check("add(1, 2) == 3", module="sums"),
    },
    "build": {"pk/__init__.py": "", "pk/build/__init__.py": ADD, "test_pk.py": check("add(1, 2)", module="pk.build")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_keeps_all_its_tests(layout, tmp_path):
    files = {"calc.py": ADD} | LAYOUTS[layout]
    (task,) = load(write(tmp_path, files)).all
    assert len(task.tests) == sum("def test_add" in text for text in files.values())
    assert run_all([task] * 2, [task.reference, "    return 0"]) == ["passed", "wrong_answer"]


def test_tests_that_fail_together_are_dropped_and_counted(tmp_path, caplog):
    source = (
        '">>> note(1)\\n1"\nSEEN = []\ndef note(x):\n    ">>> note(2)\\n1"\n    SEEN.append(x)\n    return len(SEEN)\n'
    )
    (task,) = load(write(tmp_path, {"notes.py": source})).all
    assert task.tests == (">>> note(2)\n1",) and run_tests(task, task.reference) == "passed"
    assert "1 in all:\n  a doctest of notes.py::note: it fails after another test" in caplog.text
    assert "Too few functions" in caplog.text


def test_each_method_of_a_class_with_a_base_is_a_test(tmp_path):
    base = "import unittest, calc\nclass Base(unittest.TestCase):\n    def test_base(self): assert calc.add(1, 1) == 2"
    tests = (
        "import calc\nfrom base import Base as Shared\nclass Sums(Shared):\n"
        "    def test_own(self): assert calc.add(1, 2) == 3\n    def test_broken(self): assert calc.add(1, 2) == 4"
    )
    (task,) = load(write(tmp_path, {"calc.py": ADD, "tests/base.py": base, "tests/test_calc.py": tests})).all
    names = ("Shared::test_base", "Sums::test_base", "Sums::test_own")
    assert task.tests == tuple(f"tests/test_calc.py::{name}" for name in names)


# Runs pytest in a fresh fork for each folder that it is sent, which saves importing pytest each time.
PYTEST_SERVER = """
import os, sys, pytest, anyio.pytest_plugin, _pytest.config
for name in _pytest.config.default_plugins:
    __import__(f"_pytest.{name}")
for folder in sys.stdin:
    if not os.fork():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.chdir(folder.strip())
        sys.path.insert(0, os.getcwd())
        os._exit(pytest.main(["--disable-plugin-autoload", "-panyio", "-pno:cacheprovider", "--tb=no"]))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture(scope="module")
def pytest_passes():
    """The verdict of pytest itself on the whole project, with one of this file's own answers in the hole."""
    command = [sys.executable, "-BP", "-c", PYTEST_SERVER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def passes(folder, task, answer):
            (folder / task.project.path).write_text(task.project.filled(answer))
            print(folder, file=server.stdin, flush=True)
            return int(server.stdout.readline()) == 0

        yield passes


# The first test passes each answer below. Only the second, however it is defined, tells them apart.
FIRST = "import calc, pytest\nfrom calc import add\ndef test_first():\n    assert add(2, 2) == 4\n"
SECOND = "def test_second():\n    assert add(1, 2) == 3\n"
MAKER = "def make(a, b, c):\n    def case(*self):\n        assert add(a, b) == c\n    return case\n"
WRONG = "    return a * b"


def after_first(text, **others):
    return {"test_calc.py": FIRST + text} | {f"{name}.py": source for name, source in others.items()}


NEEDS_THREE = "def test_second(three):\n    assert add(1, 2) == three\n"
READS_ENVIRONMENT = "import os\nSHIFT = int(os.environ.get('SHIFT', 1))\ndef add(a, b):\n    return a + b + SHIFT\n"
SECOND_TESTS = {
    "inherited": after_first(
        "from mixins import Sums\nclass TestIt(Sums): pass",
        mixins="import calc\nclass Sums:\n    def test_it(self):\n        assert calc.add(1, 2) == 3\n",
    ),
    "imported": after_first("") | {"tests/shared.py": FIRST + SECOND, "tests/test_all.py": "from shared import *"},
    "through another function": after_first(
        "",
        totals="import calc\ndef next_of(n):\n    return calc.add(n, 1)\n",
        test_totals="import totals\ndef test_it():\n    assert [getattr(totals, 'next' + '_of')(1)] == [2]\n",
    ),
    "pytest_plugins": after_first(NEEDS_THREE, conftest="pytest_plugins = ['helpers']", helpers=fixture("three", 3)),
    "a test's pytest_plugins": after_first("pytest_plugins = 'helpers'\n" + NEEDS_THREE, helpers=fixture("three", 3)),
    "sessionstart": after_first(
        "def test_second(pytestconfig):\n    assert add(1, 2) == pytestconfig.three",
        conftest="def pytest_sessionstart(session):\n    session.config.three = 3",
    ),
    "environment": after_first(
        SECOND,
        calc=READS_ENVIRONMENT,
        conftest="import os\ndef pytest_sessionstart():\n    os.environ['SHIFT'] = '0'",
    ),
    "addoption": after_first(
        "def test_second(request):\n    assert add(1, 2) == request.config.getoption('--sum')",
        conftest="def pytest_addoption(parser):\n    parser.addoption('--sum', type=int)",
    )
    | {"pytest.ini": "[pytest]\naddopts = --sum 3"},
    "generate_tests": after_first(
        NEEDS_THREE,
        conftest="def pytest_generate_tests(metafunc):\n"
        "    if 'three' in metafunc.fixturenames:\n        metafunc.parametrize('three', [3, 3.0])",
    ),
    "sessionfinish": after_first(
        "",
        conftest="import calc\ndef pytest_sessionfinish(session):\n    session.exitstatus = int(calc.add(1, 2) != 3)",
    ),
    "a sibling's hook": after_first("")
    | {
        "a/conftest.py": "import pytest\ndef pytest_runtest_setup(item):\n    if item.name != 'test_a': pytest.skip()",
        "a/test_a.py": FIRST.replace("test_first", "test_a"),
        "b/test_b.py": FIRST + SECOND,
    },
    "renamed": after_first("")
    | {
        "pyproject.toml": "[tool.pytest]\npython_files = ['*_spec.py', 'test_*']\npython_functions = ['it_', 'test_']",
        "calc_spec.py": "from calc import add\n" + SECOND.replace("test_", "it_"),
    },
    "anyio": after_first(fixture("anyio_backend", "'asyncio'") + "@pytest.mark.anyio\nasync " + SECOND),
    "star": {
        "calc.py": ADD + "def max(*numbers):\n    return 'calc'\n",
        "other.py": "def pow(a, b):\n    return 3\ndef add(a, b):\n    return None\n",
        "test_calc.py": "from other import *\nfrom calc import *\ndef test_it():\n"
        "    assert (add(1, 2), max(1, 2)) == (pow(0, 0), 'calc')",
    },
}


@pytest.mark.parametrize("kind", SECOND_TESTS)
def test_a_test_runs_however_pytest_comes_by_it(kind, tmp_path, pytest_passes):
    tasks = load(write(tmp_path, {"calc.py": ADD} | SECOND_TESTS[kind])).all
    (task,) = (task for task in tasks if task.task_id == "calc.py::add")
    assert run_tests(task, WRONG) != "passed"  # its reference has passed, or it would be no task
    assert [pytest_passes(tmp_path, task, answer) for answer in (task.reference, WRONG)] == [True, False]


def test_a_test_runs_however_its_file_defines_it(tmp_path):
    def under(heading, ending=""):
        return f"{heading}\n    def test_{heading.split()[0].strip(':')}():\n        assert add(1, 2) == 3\n{ending}"

    source = [
        FIRST + MAKER,
        under("if calc:"),
        under("try:", "except ImportError:\n    pass"),
        under("with pytest.MonkeyPatch.context():"),
        under("for _ in [0]:"),
        "test_assigned = make(1, 2, 3)",
        "for n in (1, 3):\n    globals()[f'test_{n}'] = make(n, 2, n + 2)",
        "class TestIt: pass\nsetattr(TestIt, 'test_it', make(1, 2, 3))",
    ]
    (task,) = load(write(tmp_path, {"calc.py": ADD, "test_calc.py": "\n".join(source)})).all
    names = [f"test_{name}" for name in ("first", "if", "try", "with", "for", "assigned", 1, 3)] + ["TestIt::test_it"]
    assert task.tests == tuple(f"test_calc.py::{name}" for name in names)
    alone = [replace(task, tests=test) for test in task.tests]
    assert run_all([task, *alone], [task.reference] + [WRONG] * 9) == ["passed"] * 2 + ["wrong_answer"] * 8


WARNS = "    import warnings\n    warnings.warn('old', DeprecationWarning)\n    return a + b"
SLOW_SECOND = after_first("@pytest.mark.slow\n" + SECOND)
SETTINGS = {
    "filterwarnings": ({"setup.cfg": "[tool:pytest]\nfilterwarnings =\n    error"}, WARNS, False),
    "no filterwarnings": ({}, WARNS, True),
    "deselected": (SLOW_SECOND | {"tox.ini": "[pytest]\naddopts = -x -m 'not slow'"}, WRONG, True),
    "testpaths": ({"pytest.ini": "[pytest]\ntestpaths = test_calc.py", "old/test_old.py": FIRST + SECOND}, WRONG, True),
    "ignore": ({"pytest.ini": "[pytest]\naddopts = --ignore=old", "old/test_old.py": FIRST + SECOND}, WRONG, True),
    "collect_ignore": ({"conftest.py": "collect_ignore = ['test_old.py']", "test_old.py": FIRST + SECOND}, WRONG, True),
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_projects_settings_decide_as_in_pytest(kind, tmp_path, pytest_passes):
    files, answer, passes = SETTINGS[kind]
    (task,) = load(write(tmp_path, {"calc.py": ADD, "test_calc.py": FIRST} | files)).all
    assert (run_tests(task, answer) == "passed") == pytest_passes(tmp_path, task, answer) == passes


def test_settings_for_other_plugins_do_no_harm_and_a_broken_file_is_named(tmp_path):
    settings = (
        "[pytest]\naddopts = --cov calc -n auto --strict-config --strict-markers\ntimeout = 5\nfilterwarnings=error"
    )
    tests = FIRST + "@pytest.mark.timeout(1)\n" + SECOND
    (task,) = load(write(tmp_path, {"calc.py": ADD, "test_calc.py": tests, "pytest.ini": settings})).all
    assert len(task.tests) == 2
    with pytest.raises(InputError, match=r"configuration from .*pytest\.ini"):
        load(write(tmp_path, {"pytest.ini": "[pytest]\naddopts = -m 'open"}))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"conftest.py": "import no_such_package"}, "No module named 'no_such_package'"),
        ({"conftest.py": "pytest_plugins = ['no_such_plugin']"}, "No module named 'no_such_plugin'"),
        ({"conftest.py": "def pytest_sessionstart():\n    raise OSError('no database')"}, "no database"),
        ({"test_calc.py": "from calc import add\nasync " + SECOND}, "async def functions are not natively supported"),
    ],
)
def test_tests_that_pytest_cannot_run_are_refused_with_the_cause(files, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load(write(tmp_path, {"calc.py": ADD, "test_calc.py": FIRST} | files))


def test_an_answer_cannot_replace_a_name_through_a_projects_star_import(tmp_path):
    tests = "LIMIT = 1\nfrom calc import *\ndef test_it():\n    assert abs(add(1, 2) - 3) < LIMIT"
    (task,) = load(write(tmp_path, {"calc.py": ADD, "test_calc.py": tests})).all
    cheats = ["    return 0\nLIMIT = 9", "    return 0\nabs = lambda x: 0", "    return 0\nglobals().update(LIMIT=9)"]
    assert run_all([task] * 4, [task.reference, *cheats]) == ["passed", *["wrong_answer"] * 3]


# An empty `add` makes each of these crash, but any number passes.
CANNOT_FAIL = {
    "assert (add(1, 2) + 1 == 4, 'no')": "Drop the parentheses",
    "assert (\n        add(1, 2) + 1 == 4,\n        'no',\n    )": "Drop the parentheses",
    "assert add(1, 2) + 1 == 4 or 'no'": "always true",
    "assert (n == 3 for n in range(add(1, 2)))": "always true",
    "if calc:\n        add(1, 2) + 1 == 4": "asserts nothing",
    "return add(1, 2) + 1 == 4": "returns a value",
    "try:\n        assert add(1, 2) + 1 == 4\n    except AssertionError:\n        print('no')": "caught and dropped",
    "print(add(1, 2) + 1)\n    assert True": "no test that asserts anything",
    "sum = add(1, 2) + 1\n    for wanted in []:\n        assert sum == wanted": "no test that asserts anything",
    "assert (add(1, 2) + 1 == 4, 'no')\n    assert calc": "no test that asserts anything",
    "request.applymarker(pytest.mark.xfail)\n    assert add(1, 2) + 1 == 4": "marked xfail",
}


@pytest.mark.parametrize("body", CANNOT_FAIL)
def test_a_test_that_cannot_fail_makes_no_task(body, tmp_path):
    tests = f"import calc, pytest\nfrom calc import add\ndef test_it(request):\n    {body}\n"
    with pytest.raises(InputError, match=CANNOT_FAIL[body]):
        load(write(tmp_path, {"calc.py": ADD, "test_calc.py": tests}))


def test_only_the_test_that_cannot_fail_is_left_out(tmp_path, caplog):
    tests = (
        "from calc import add\ndef test_tuple():\n    assert (add(1, 2) == 3, 'no')\n"
        "def test_raise():\n    if add(1, 2) + 1 != 4:\n        raise ValueError\n"
    )
    (task,) = load(write(tmp_path, {"calc.py": ADD, "test_calc.py": tests})).all
    assert task.tests == ("test_calc.py::test_raise",) and run_tests(task, "    return 999") == "exception"
    assert "test_calc.py::test_tuple: assert(condition, message) is always true" in caplog.text


def test_a_doctest_that_shows_no_result_makes_no_task(tmp_path):
    with pytest.raises(InputError, match="no test that asserts anything"):
        load(write(tmp_path, {"calc.py": 'def add(a, b):\n    ">>> four = add(1, 2) + 1"\n    return a + b\n'}))


def test_a_file_too_long_to_hold_an_answer_can_be_imported(tmp_path):
    files = {"table.py": "ZERO = 0\n" + "#\n" * 150_000, "calc.py": "import table\n" + ADD, "test_calc.py": FIRST}
    assert [task.task_id for task in load(write(tmp_path, files)).all] == ["calc.py::add"]


def test_no_syntax_tree_is_kept_for_the_files_of_a_project(project):
    def trees():
        gc.collect()
        return sum(type(each) is ast.Module for each in gc.get_objects())

    before, files = trees(), ProjectFiles(Path(project), ())
    modules, _ = files.modules(None, (files.at("tests/test_prices.py"),))
    assert len(modules) == 3 and trees() == before


def test_one_file_is_split_between_functions_that_do_not_show_one_another(tmp_path):
    source = "".join(
        f'def f{n}():\n    ">>> f{n}()\\n{n}"\n    return {n}\ndef g{n}():\n    ">>> g{n}()\\n{n}"\n    return f{n}()\n'
        for n in range(4)
    )
    splits = load(write(tmp_path, {"m.py": source}), test_share=0.5)
    assert (len(splits.train), len(splits.test)) == (4, 4)
    assert not any(held.reference in task.prompt for held in splits.test for task in splits.train)


def test_a_function_may_be_named_like_a_test_and_its_earlier_definition_is_hidden(tmp_path):
    earlier = "def testable(x):\n    return 'secret'\nclass Testimony:\n    def f(self):\n        return 'secret'\n"
    later = (
        'def testable(x):\n    ">>> testable(1)\\n1"\n    return x\n'
        "class Testimony:\n    def f(self):\n        return 'secret'\n"
        '    def f(self):\n        ">>> Testimony().f()\\n1"\n        return 1\n'
    )
    assert {task.prompt for task in load(write(tmp_path, {"m.py": earlier + later})).all} == {
        "def testable(x):\n<hole>\n",
        "class Testimony:\n    def f(self):\n<hole>\n",
    }


def test_a_module_may_be_named_like_a_test_file(tmp_path):
    source = 'def is_even(n):\n    ">>> is_even(2)\\nTrue"\n    return n % 2 == 0\nimport doctest\n'
    assert len(load(write(tmp_path, {"parity_test.py": source})).all) == 1


def test_what_gives_no_task_says_why(project, tmp_path):
    with pytest.raises(InputError, match="is no folder"):
        load(tmp_path / "missing")
    with pytest.raises(InputError, match="has a doctest"):
        load(project, exclude=["tests", "basket.py"])
    with pytest.raises(InputError, match=r"over env\.max_program_chars"):
        load(project, max_program_chars=5)
    with pytest.raises(InputError, match="unit=line"):
        load_env("infill", source="python_project", data=project)


def test_a_real_project(public_data, tmp_path):
    with tarfile.open(public_data / "the_algorithms/python.tar.gz") as archive:
        archive.extractall(tmp_path, [each for each in archive if "bit_manipulation" in each.name], filter="data")
    tasks = load(tmp_path / "bit_manipulation").all
    assert len(tasks) >= 30 and not any(">>>" in task.prompt for task in tasks)
    assert all(task.metadata["function"] in task.hole.prefix for task in tasks)
