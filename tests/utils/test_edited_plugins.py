"""A plug-in's code is its file and the user's modules that it imports, in a new process and within one."""

import importlib
import os
import shutil
import sys
import time

import pytest

from anchordlm import InputError, Task
from anchordlm.core.fingerprint import fingerprint
from anchordlm.denoising import sampler
from anchordlm.utils import own_modules
from anchordlm.utils.digests import code_digest, data_digest, file_digest
from anchordlm.utils.plugins import code_of, import_object

LAYOUTS = {
    "beside": {"mine.py": "import leaf\ndef f(): return leaf.N"},
    "through another": {"mine.py": "from mid import N\ndef f(): return N", "mid.py": "from leaf import *"},
    "in a function": {"mine.py": "def f():\n    from leaf import N\n    return N"},
    "by name": {"mine.py": "import importlib\ndef f(): return importlib.import_module('leaf').N"},
    "in a circle": {"mine.py": "import mid\ndef f(): return mid.N", "mid.py": "from leaf import N\nimport mine"},
    "only named there": {"mine.py": "from mid import f", "mid.py": "import leaf\ndef f(): return leaf.N"},
    "a closure": {"mine.py": "import functools, leaf\nf = functools.partial(int, leaf.N)"},
    "in a package": {
        "mine.py": "import pack.other\nfrom pack import N\ndef f(): return N + pack.other.ZERO",
        "pack/__init__.py": "from .leaf import N",
        "pack/other.py": "ZERO = 0",
        "pack/leaf.py": "",
    },
    "in a bare folder": {"mine.py": "from pack.inner import leaf\ndef f(): return leaf.N", "pack/inner/leaf.py": ""},
    "on its own path": {
        "mine.py": "import sys\nsys.path.insert(0, __file__[:-7] + 'lib')\nimport leaf\ndef f(): return leaf.N",
        "lib/leaf.py": "",
    },
}


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "mid", "leaf", "pack")]:
        del sys.modules[name]


def write(folder, files):
    """Returns the file that holds N, which is 1."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    leaf = folder / next((name for name in files if name.endswith("leaf.py")), "leaf.py")
    leaf.write_text("N = 1")
    return leaf


@pytest.mark.parametrize("as_module", [False, True], ids=["file", "module"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edited_helper_is_run_and_changes_the_digest(tmp_path, monkeypatch, layout, as_module):
    leaf, name = write(tmp_path, LAYOUTS[layout]), "mine:f" if as_module else f"{tmp_path}/mine.py:f"
    if as_module:
        monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for number in (1, 2, 1):  # the same size within one second, which Python's own cache doesn't notice
        leaf.write_text(f"N = {number}")
        assert import_object(name)() == number and import_object(name) is import_object(name)
        seen.append(code_of(name))
    assert seen[0] == seen[2] != seen[1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_projects_with_the_same_names_each_get_their_own_helpers(tmp_path, layout):
    write(tmp_path / "a", LAYOUTS[layout])
    write(tmp_path / "b", LAYOUTS[layout]).write_text("N = 2")
    assert [import_object(f"{tmp_path}/{project}/mine.py:f")() for project in "ab"] == [1, 2]


def test_the_digest_stays_when_a_project_moves_or_another_file_changes(tmp_path):
    write(tmp_path / "a", LAYOUTS["in a package"])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/unrelated.py").write_text("N = 3")
    assert code_of(f"{tmp_path}/a/mine.py:f") == code_of(f"{tmp_path}/b/mine.py:f")


def test_a_file_that_imports_none_of_the_users_keeps_the_digest_that_stored_work_knows_it_by(tmp_path):
    write(tmp_path, {"mine.py": "import json, numpy.linalg, anchordlm\ndef f(): ..."})
    function = import_object(name := f"{tmp_path}/mine.py:f")
    assert code_of(name) == code_digest(function) == file_digest(function)


def test_a_verifiers_helper_is_in_the_fingerprint(tmp_path):
    leaf, prints = write(tmp_path, LAYOUTS["beside"]), []
    for number in (1, 2):
        leaf.write_text(f"N = {number}")
        tasks = [Task("t", "p", verifier=import_object(f"{tmp_path}/mine.py:f"))]
        prints.append((fingerprint(tasks), fingerprint(tasks, with_imports=False)))
    assert prints[0][0] != prints[1][0] and prints[0][1] == prints[1][1]


def test_a_helper_that_broke_the_import_can_be_mended(tmp_path):
    leaf = write(tmp_path, {"mine.py": "import leaf\nM = 2 // leaf.N\ndef f(): return M"})
    leaf.write_text("N = 0")
    with pytest.raises(InputError, match="ZeroDivisionError"):
        import_object(f"{tmp_path}/mine.py:f")
    leaf.write_text("N = 2")
    assert import_object(f"{tmp_path}/mine.py:f")() == 1


def test_an_edit_does_not_reach_a_command_that_is_under_way(tmp_path):
    leaf, name = write(tmp_path, LAYOUTS["beside"]), f"{tmp_path}/mine.py:f"
    with own_modules.frozen():
        before = code_of(name)
        leaf.write_text("N = 2")
        assert (import_object(name)(), code_of(name)) == (1, before)
    assert import_object(name)() == 2 and code_of(name) != before


def test_a_notebooks_reward_follows_its_other_cells_and_refuses_a_helper_that_is_out_of_date(tmp_path, monkeypatch):
    leaf = write(tmp_path, {})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", notebook := type(sys)("__main__"))
    seen = []
    for cell in (
        "import leaf\nK = calls = 1\ndef g(): return leaf.N * K\n"
        "def f():\n    global calls\n    calls += 1\n    return g()",
        "f()",
        "K = 2",
        "def g(): return leaf.N + K",
    ):
        exec(cell, vars(notebook))
        seen.append(code_of("__main__:f"))
    assert seen[0] == seen[1] and len(set(seen)) == 3
    leaf.write_text("N = 20")
    with pytest.raises(InputError, match=r"importlib\.reload\(leaf\)"):
        import_object("__main__:f")
    importlib.reload(notebook.leaf)
    assert import_object("__main__:f")() == 22 and code_of("__main__:f") not in seen


def test_a_data_file_counts_and_a_log_does_not(tmp_path):
    source = "import pathlib\nHERE = pathlib.Path(__file__).parent\ndef f(): return HERE / 'data' / 'a.txt', 'log.txt'"
    write(tmp_path, {"mine.py": source, "data/a.txt": "", "log.txt": "", "named/b.txt": ""})
    function, began = import_object(f"{tmp_path}/mine.py:f"), time.time() + 100
    seen = []
    for name in ("log.txt", "log.txt", "data/a.txt", "named/b.txt"):
        (tmp_path / name).write_text(str(len(seen)))
        os.utime(tmp_path / "log.txt", (began + 1, began + 1))
        seen.append(data_digest(function, {"lists": [str(tmp_path / "named")]}, began))
    assert seen[0] == seen[1] and len(set(seen)) == 3


@pytest.mark.parametrize(
    ("use", "counts"),
    [
        ("open('it.txt', 'a')", False),
        ("open(os.path.join(HERE, 'it.txt'), mode='a')", False),
        ("LOG = HERE / 'it.txt'; LOG.open('a')", False),
        ("logging.basicConfig(filename='it.txt')", False),
        ("logging.FileHandler('it.txt')", False),
        ("open('it.txt')", True),
        ("open('it.txt'); open('it.txt', 'a')", True),
        ("DATA = 'it.txt'; open(DATA + '.log', 'a')", True),
        ("path = 'it.txt'; path = 'log.txt'; open(path, 'a')", True),
    ],
)
def test_a_log_does_not_count_though_this_command_has_not_written_to_it(tmp_path, use, counts):
    write(tmp_path, {"mine.py": f"def f(): {use}"})
    function, seen = import_object(f"{tmp_path}/mine.py:f"), set()
    for text in ("one", "two"):
        (tmp_path / "it.txt").write_text(text)
        seen.add(data_digest(function, {}, time.time() + 100))
    assert len(seen) == 1 + counts


def test_rollouts_that_another_sampler_made_are_not_remembered(tmp_path, monkeypatch):
    def opened():
        (remembered := sampler.RolloutCache()).keep_in(tmp_path / "memo.jsonl")
        return remembered

    opened().add({"key": 1})
    assert opened().get("key") == 1
    monkeypatch.setattr(sampler, "packages_digest", lambda *names: "edited" if "anchordlm.denoising" in names else "")
    assert opened().get("key") is None


def test_an_edit_reaches_both_of_two_plugins_that_share_a_helper(tmp_path):
    leaf = write(tmp_path, LAYOUTS["through another"] | {"second.py": "from mid import N\ndef f(): return N"})
    for number in (1, 2):
        leaf.write_text(f"N = {number}")
        assert [import_object(f"{tmp_path}/{file}.py:f")() for file in ("mine", "second")] == [number, number]


def test_a_command_looks_up_each_import_of_a_large_package_once(tmp_path, monkeypatch):
    imports = "def f():\n" + "".join(f"    import pack.m{number}\n" for number in range(30))
    write(tmp_path, {"mine.py": imports, **{f"pack/m{number}.py": imports for number in range(30)}})
    asked, real = [], own_modules._specs
    monkeypatch.setattr(own_modules, "_specs", lambda name: asked.append(name) or real(name))
    with own_modules.frozen():
        assert code_of(f"{tmp_path}/mine.py:f") == code_of(f"{tmp_path}/mine.py:f")
    assert len(asked) == len(set(asked)) == 30
