"""Each `anchordlm` command in the docs has valid options, and each shipped recipe in one takes its overrides."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import typer

from anchordlm.cli import app
from anchordlm.recipes.loading import load_any, shipped_recipes

ROOT = Path(__file__).parents[2]
SCRIPTS = {
    page.name: "".join(re.findall(r"(?ms)^```bash\n(.*?)^```", page.read_text()))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
# No program is on the PATH, so bash hands each command line to this function, which prints its words.
PRINT_WORDS = r"""command_not_found_handle() { printf '%s\0' "$@" >> "$WORDS"; printf '\1' >> "$WORDS"; }"""


def commands_in(script, folder):
    """The arguments of each call of anchordlm, as bash expands them, whether or not a launcher starts it."""
    env = {"PATH": str(folder / "nothing"), "WORDS": str(folder / "words")}
    subprocess.run([shutil.which("bash"), "-c", f"{PRINT_WORDS}\n{script}"], cwd=folder, env=env, capture_output=True)
    for line in (folder / "words").read_text().split("\1"):
        words = line.split("\0")[:-1]
        if words[:1] == ["anchordlm"] or "-m anchordlm " in " ".join(words):
            yield words[words.index("anchordlm") + 1 :]


@pytest.mark.parametrize("page", [page for page in SCRIPTS if re.search(r"(?m)(^|-m )anchordlm ", SCRIPTS[page])])
def test_the_commands_of_a_page_are_valid(page, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    calls = list(commands_in(SCRIPTS[page], tmp_path))
    assert calls
    for words in calls:
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            name = words.pop(0)
            command = command.commands[name]
        given = command.make_context(name, words).params
        recipe = "quickstart" if name == "quickstart" else given.get("recipe")
        if recipe in shipped_recipes() or str(recipe).startswith("examples/"):
            load_any(recipe, given["overrides"] or [])
