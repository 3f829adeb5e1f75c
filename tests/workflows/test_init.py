"""`init` writes a whole project or nothing. tests/docs/test_templates.py trains each one."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from anchordlm import InputError, load_recipe
from anchordlm.cli import app
from anchordlm.workflows.init import KINDS

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*arguments):
    return CliRunner().invoke(app, ["init", *arguments], catch_exceptions=False).stdout


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def contents():
    return {str(path): path.is_file() and path.read_text() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("options", "env", "policy"),
    [
        ([], "text", "writer"),
        (["--for", "code"], "infill", "scorer"),
        (["--for", "Maths"], "math", "writer"),
        (["--for", "MATH"], "math", "writer"),
        (["--for", "repair"], "repair", "reviser"),
        (["--for", "pytest"], "python_project", "scorer"),
    ],
)
def test_the_kind_of_task_decides_the_policy_and_every_file_is_listed(options, env, policy):
    printed = init("new/project", *options)
    recipe = load_recipe("new/project/recipe.yaml")
    assert (recipe.env.name, recipe.policy.kind) == (env, policy) and f"trains a {policy}" in printed
    listed = {line.strip() for line in printed.splitlines() if line.startswith("  ")}
    assert listed == {name for name, text in contents().items() if text is not False}
    assert "new/project/rewards.py" in listed and not any("__pycache__" in name for name in listed)
    assert printed.endswith("\nanchordlm train new/project/recipe.yaml --out new/project/run\n")


@pytest.mark.parametrize(
    ("typed", "place"), [("it's [b]my $HOME", "it's [b]my $HOME"), (".", "."), ("a/", "a"), ("./-x", "./-x")]
)
def test_a_shell_reads_the_command_as_it_is_meant(typed, place):
    command = init(typed).splitlines()[-1]
    assert shlex.split(command) == ["anchordlm", "train", f"{place}/recipe.yaml", "--out", f"{place}/run"]
    assert Path(place, "recipe.yaml").is_file()


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({"p/tasks.jsonl": "mine"}, ["p"], "p already has tasks.jsonl. Nothing was written"),
        ({"p/rewards.py/a": "", "p/recipe.yaml": ""}, ["p"], "has recipe.yaml, rewards.py"),
        ({"p": "a file"}, ["p"], "p exists and is not a folder"),
        ({"p": "a file"}, ["p/inner"], "p exists and is not a folder"),
        ({"p/helpers/text.py": "x = 1"}, ["p", "--for", "pytest"], "has Python files but no tests"),
        ({"p/tests": "a file"}, ["p", "--for", "pytest"], "p/tests exists and is not a folder"),
        ({}, ["p", "--for", "repiar"], "Did you mean 'repair'"),
        ({}, ["p", "--for", "../own_tasks"], "no kind of task"),
    ],
)
def test_a_refusal_changes_nothing(files, arguments, message):
    write(files)
    before = contents()
    with pytest.raises(InputError, match=message):
        init(*arguments)
    assert contents() == before


def test_a_tilde_that_names_no_user_is_a_folders_name():
    assert "./~no such user/recipe.yaml" in init("~no such user") and Path("~no such user/recipe.yaml").exists()


def test_a_broken_link_is_not_written_through():
    Path("recipe.yaml").symlink_to("elsewhere")
    with pytest.raises(InputError, match=r"already has recipe\.yaml"):
        init(".")
    assert list(contents()) == ["recipe.yaml"]


def test_a_failure_halfway_leaves_nothing(monkeypatch):
    read_bytes = Path.read_bytes

    def fail_on_a_test(path):
        if path.name == "test_money.py":
            raise OSError("No space left on device")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", fail_on_a_test)
    with pytest.raises(OSError, match="No space"):
        init("new/project", "--for", "pytest")
    assert contents() == {}


@pytest.mark.parametrize(
    "tests",
    [
        {"p/tests/test_calc.py": "def test_it(): pass"},
        {"p/check_calc.py": "def test_it(): pass", "p/pytest.ini": "[pytest]\npython_files = check_*.py"},
    ],
)
def test_a_pytest_project_gets_only_a_recipe_and_a_reward(tests):
    write({"p/calc.py": "x = 1", **tests})
    before = contents()
    init("p", "--for", "pytest")
    assert {name for name, _ in contents().items() - before.items()} == {"p/recipe.yaml", "p/rewards.py"}
    assert load_recipe("p/recipe.yaml").env.model_dump()["data"] == str(Path("p").resolve())


def test_the_tests_in_a_virtual_environment_make_no_pytest_project():
    write({"p/env/pyvenv.cfg": "", "p/env/lib/test_other.py": "def test_it(): pass"})
    init("p", "--for", "pytest")
    assert Path("p/helpers/money.py").read_text() == (EXAMPLES / "small_project/helpers/money.py").read_text()


def test_init_and_recipes_need_no_torch():
    write({"pytest/test_it.py": "def test_it(): pass"})
    code = f"""
import sys
from anchordlm.cli import app
for kind in {list(KINDS)}:
    app(["init", kind, "--for", kind], standalone_mode=False)
app(["recipes"], standalone_mode=False)
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
