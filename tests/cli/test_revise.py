"""`revise`, on files and projects as people keep them."""

import random
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from anchordlm import Decoding, InputError, Policy, Task, revise
from anchordlm.cli import app
from anchordlm.workflows.revise import untrained_reviser
from anchordlm.workflows.source_file import MAX_BYTES, SourceFile

RIGHT = "def double(x):\n    return 2 * x\n"
WRONG = RIGHT.replace(":\n", ":\n    x = 0\n")  # a deletion mends it, so random weights will do
TESTS = "from calc import double\ndef test_zero(): assert double(0) == 0\ndef test_two():\n    assert double(2) == 4\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    def make(files=None):
        for name, content in ({"calc.py": WRONG, "test_calc.py": TESTS} | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    monkeypatch.chdir(tmp_path)
    return make


@pytest.fixture
def run(model_folder):
    def invoke(*options, file="calc.py", tests="test_calc.py"):
        models = [] if "--policy" in options else ["--backbone", model_folder("modernbert"), "--causal-lm", "none"]
        return CliRunner().invoke(app, ["revise", file, "--tests", tests, *models, *options], catch_exceptions=False)

    return invoke


def applied(diff, program):
    if not shutil.which(program[0]):
        pytest.skip(f"needs {program[0]}")
    subprocess.run(program, input=diff, check=True, capture_output=True)


def test_the_diff_mends_the_file_which_stays_as_it_is(project, run, model_folder):
    project()
    result = run("--tries", "60", "--causal-lm", model_folder("llama"))
    assert result.exit_code == 0 and Path("calc.py").read_text() == WRONG
    assert "calc.py fails 1 of 2 tests" in result.stderr and "double(2) == 4 (got 0)" in result.stderr
    assert "Reading lines 1-3 of calc.py" in result.stderr and "Try 1 of 60" in result.stderr
    applied(result.stdout_bytes, ["git", "apply"])
    assert "calc.py already passes its 2 tests" in run().stderr


def test_write_keeps_the_mode_the_mark_and_the_line_endings_with_a_saved_policy(project, run, backbone):
    def as_saved(text):
        return text.strip().replace("\n", "\r\n").encode("utf-8-sig")

    project({"calc.py": as_saved(WRONG)})
    Path("calc.py").chmod(0o751)
    untrained_reviser(backbone, [Task("t", "", draft=WRONG)]).save("reviser")
    assert run("--policy", "reviser", "--tries", "60", "--write").exit_code == 0
    assert Path("calc.py").read_bytes() == as_saved(RIGHT) and stat.S_IMODE(Path("calc.py").stat().st_mode) == 0o751


def test_the_last_edit_is_tested_too_and_a_failure_prints_no_diff(project, run):
    project({"test_calc.py": TESTS.replace("== 4", "== 'four'")})
    result = run("--tries", "2", "--write")
    assert (result.exit_code, result.stdout, Path("calc.py").read_text()) == (1, "", WRONG)
    assert "Try 2 of 2" in result.stderr and "== 'four'" in result.stderr.partition("still fail after 2 edits")[2]


def test_an_edit_that_makes_the_failing_test_vanish_is_no_repair(project, run):
    tests = "import calc, pytest\n@pytest.mark.parametrize('n', calc.SIZES)\ndef test_even(n): assert n in (2, 4)\n"
    project({"calc.py": "SIZES = [2, 4, 777]\n", "test_calc.py": tests})
    result = run("--tries", "60", "--write")
    assert "2 of 3 pass. Line 1: SIZES = [2, 4]\n" in result.stderr
    assert Path("calc.py").read_text().count(",") == 2


def test_the_diff_of_a_file_above_the_working_folder_applies_where_the_command_says(project, run, monkeypatch):
    project({"docs/index.md": ""})
    root = Path.cwd()
    monkeypatch.chdir("docs")
    result = run("--tries", "60", file="../calc.py", tests="../test_calc.py")
    assert f"The diff applies in {root}." in result.stderr
    monkeypatch.chdir(root)
    applied(result.stdout_bytes, ["git", "apply"])
    assert "already passes" in run().stderr


PACKAGE = {
    "pyproject.toml": "[tool.pytest.ini_options]\npython_functions = 'check_*'\n",
    "conftest.py": "import pytest\n@pytest.fixture\ndef two():\n    return 2\n",
    "src/shop/__init__.py": "",
    "src/shop/rates.py": "RATE = 2\n",
    "src/shop/calc.py": "from .rates import RATE\ndef double(x):\n    return RATE * x\n",
    "src/shop/api.py": "from shop.calc import double\n",
    "src/tests/checks.py": "from shop.api import double\ndef check_two(two):\n    assert double(two) == 4\n",
}


@pytest.mark.parametrize(
    ("files", "file", "tests"),
    [
        (PACKAGE, "src/shop/calc.py", "src/tests/checks.py"),
        ({"setup.py": "", "test/calc.py": RIGHT, "test/t.py": TESTS}, "test/calc.py", "test/t.py"),
        ({"setup.py": "", ".mine/calc.py": RIGHT, ".mine/t.py": TESTS}, ".mine/calc.py", ".mine/t.py"),
        ({"calc.py": "# coding: latin-1\n# é\n".encode("latin-1") + RIGHT.encode()}, "calc.py", "test_calc.py"),
        ({}, "calc.py", "test_calc.py::test_zero"),
    ],
)
def test_tests_that_pass_already_load_no_weights(project, run, backbone, no_weights, files, file, tests):
    project(files)
    result = run(file=file, tests=tests)
    assert (result.exit_code, result.stdout) == (0, "") and "already passes" in result.stderr


def test_a_file_that_does_not_compile_keeps_its_imports(project, run):
    project({"calc.py": "from rates import RATE\ndef double(x):\n    return RATE * x *\n", "rates.py": "RATE = 2\n"})
    result = run("--tries", "60")
    assert result.exit_code == 0 and "calc.py doesn't compile: invalid syntax (line 3)" in result.stderr


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ({}, {"file": "gone.py"}, "There is no file gone.py"),
        ({}, {"tests": "."}, "is a folder"),
        ({"calc.js": "1"}, {"file": "calc.js"}, "isn't a Python file"),
        ({}, {"file": "test_calc.py"}, "its own tests"),
        ({}, {"tests": "test_calc.py::test_three"}, "finds no test"),
        ({"calc.py": "\n"}, {}, "is empty"),
        ({"calc.py": WRONG.encode("utf-16")}, {}, "Save it as UTF-8"),
        ({"calc.py": "#" * (MAX_BYTES + 1)}, {}, "limit of 150,000 bytes"),
        ({"calc.py": "#<|endoftext|>\n" + WRONG}, {}, "line 1, has a model's end token"),
        ({"conftest.py": "raise ValueError('broken')"}, {}, "conftest.py.*broken"),
        ({"test_calc.py": "import calc\n"}, {}, "finds no test"),
        ({"test_calc.py": "def test_one():\n    assert 0\n"}, {}, "doesn't import calc.py"),
        ({"test_calc.py": TESTS + "def"}, {}, "test_calc.py doesn't compile"),
        ({"test_calc.py": "import not_installed\n" + TESTS}, {}, "No module named 'not_installed'"),
        ({"test_calc.py": TESTS.replace("two()", "two(absent)")}, {}, "can't run"),
    ],
)
def test_bad_input_is_refused_before_weights_load(project, run, backbone, no_weights, files, given, message):
    project(files)
    with pytest.raises(InputError, match=message):
        run(**given)


def test_a_policy_must_be_a_reviser(project, run, backbone, model_folder, request):
    project()
    Policy.from_model(model_folder("llama"), backbone, Decoding(length=4)).save("writer")
    request.getfixturevalue("no_weights")
    with pytest.raises(InputError, match="writer is a writer, and no reviser"):
        run("--policy", "writer")


@pytest.mark.parametrize("program", [["git", "apply"], ["patch", "-p1"]])
def test_a_diff_gives_the_saved_bytes_and_other_lines_stay(project, program):
    rng = random.Random(0)
    for number in range(12):
        encoding = rng.choice(["utf-8", "utf-8-sig", "latin-1"])
        lines = [f"# coding: {encoding.removesuffix('-sig')}", *(f"x{row} = 'é\f'" for row in range(9))]
        ends = [*(rng.choice(["\n", "\r\n"]) for _ in lines[1:]), rng.choice(["", "\n"])]
        project({(name := f"my file {number}.py"): "".join(map(str.__add__, lines, ends)).encode(encoding)})
        file, row = SourceFile.read(Path(name)), rng.choice([1, 5, 9])
        assert file.revised(file.text) == file
        revised = file.revised(file.text.replace(f"x{row - 1} =", "y ="))
        assert revised.content == file.content.replace(f"x{row - 1} =".encode(), b"y =")
        applied(file.diff(revised), program)
        assert Path(name).read_bytes() == revised.content


def test_saving_follows_a_link_and_refuses_a_file_that_has_changed(project):
    project()
    Path("link.py").symlink_to("calc.py")
    file = SourceFile.read(Path("link.py"))
    file.save(file.revised(RIGHT))
    assert Path("link.py").is_symlink() and Path("calc.py").read_text() == RIGHT
    with pytest.raises(InputError, match="has changed since it was read"):
        file.save(file.revised("pass\n"))
    assert Path("calc.py").read_text() == RIGHT and len(list(Path().iterdir())) == 3


def test_revise_reports_each_edit_and_only_to_its_own_caller(backbone):
    task, seen = Task("t", "", draft=WRONG, examples=["assert double(2) == 'four'"]), []
    revise(backbone, [task], tries=3, on_edit=lambda revision, is_kept: seen.append((revision.draft, is_kept)))
    revise(backbone, [task])
    assert seen == [(WRONG, False)] * 3
