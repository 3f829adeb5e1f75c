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
        ('PROMPT = """\n>>> kept\n"""\n', 'PROMPT = """\n>>> kept\n"""\n'),
    ],
)
def test_only_examples_are_taken_out(source, left):
    assert without_examples(source) == left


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
