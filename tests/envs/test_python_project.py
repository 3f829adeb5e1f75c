"""A folder of Python becomes tasks that its own tests check."""

import shutil
import tarfile

import pytest

from anchordlm import InputError, load_env
from anchordlm.core.fingerprint import fingerprint
from anchordlm.envs.python_project.doctests import without_examples
from anchordlm.rewards import run_all, run_tests
from anchordlm.rewards.idle import do_nothing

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
    assert tasks["gross"].tests == tuple(
        f"tests/test_prices.py::{name}" for name in ("test_gross", "TestGross::test_cases", "TestGross::test_patched")
    )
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
    assert "1 in all, such as a doctest of notes.py::note: it fails after another test" in caplog.text
    assert "The split is by file" in caplog.text


def test_each_method_of_a_class_with_a_base_is_a_test(tmp_path):
    base = "import unittest, calc\nclass Base(unittest.TestCase):\n    def test_base(self): assert calc.add(1, 1) == 2"
    tests = (
        "import calc\nfrom base import Base as Shared\nclass Sums(Shared):\n"
        "    def test_own(self): assert calc.add(1, 2) == 3\n    def test_broken(self): assert calc.add(1, 2) == 4"
    )
    (task,) = load(write(tmp_path, {"calc.py": ADD, "tests/base.py": base, "tests/test_calc.py": tests})).all
    assert task.tests == ("tests/test_calc.py::Sums::test_base", "tests/test_calc.py::Sums::test_own")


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
        archive.extractall(tmp_path, filter="data")
    tasks = load(tmp_path / "bit_manipulation").all
    assert len(tasks) >= 30 and not any(">>>" in task.prompt for task in tasks)
    assert all(task.metadata["function"] in task.hole.prefix for task in tasks)
