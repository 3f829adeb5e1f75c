"""A project's tasks are split near their shares, and no prompt shows another split's answer."""

import random

import pytest

from anchordlm import Task, load_env
from anchordlm.envs.python_project import split_project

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


def tasks_in(sizes):
    """One task for each function, with this many in each file."""
    names = [(f"m{file}.py", f"m{file}.py::f{number}") for file, size in enumerate(sizes) for number in range(size)]
    return [Task(name, name, problem=name, metadata={"file": file}) for file, name in names]


def test_the_files_of_toolz_are_split_near_their_shares():
    tasks = tasks_in([256, 141, 84, 61, 20, 16, 4, 4, 2])
    splits = split_project(tasks, {}, 0.3, 0.3)
    parts = (splits.train, splits.validation, splits.test)
    assert [len(part) / len(tasks) for part in parts] == pytest.approx([0.4, 0.3, 0.3], abs=0.04)
    assert sum(len({task.metadata["file"] for task in part}) for part in parts) == 9


@pytest.mark.parametrize("seed", range(20))
def test_any_files_are_split_near_their_shares_and_no_prompt_shows_another_splits_answer(seed):
    draw = random.Random(seed)
    tasks = tasks_in([60] + [round(draw.paretovariate(0.8)) % 200 for _ in range(draw.randrange(12))])
    shown = {task.problem: [] for task in tasks}
    for one, other in zip(tasks[::3], tasks[1::3], strict=False):
        shown[one.problem] = [other.problem] if one.metadata == other.metadata else []
    test, validation = draw.choice([(0.2, 0.1), (0.3, 0.3), (0.5, 0)])
    splits = split_project(tasks, shown, test, validation)
    parts = (splits.train, splits.validation, splits.test)
    assert len(splits.all) == len(tasks)
    for part, share in zip(parts, (1 - test - validation, validation, test), strict=True):
        assert len(part) == pytest.approx(share * len(tasks), rel=0.25, abs=2)
        assert {other for task in part for other in shown[task.problem]} <= {task.problem for task in part}
