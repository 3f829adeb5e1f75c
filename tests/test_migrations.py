"""Recipes that a release stored. tests/stored opens its whole folders."""

import shutil
from pathlib import Path

import pytest
import yaml

from anchordlm import InputError, load_recipe

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize(("run", "kind"), [("v9/writer", "writer"), ("v4", "writer"), ("v9/scorer", "scorer")])
def test_a_copy_of_a_stored_recipe_with_no_guesses_still_loads(tmp_path, run, kind):
    assert "guesses: 0" in (STORED / run / "recipe.yaml").read_text()
    assert load_recipe(shutil.copy(STORED / run / "recipe.yaml", tmp_path / "mine.yaml")).policy.kind == kind


def test_a_users_own_recipe_with_no_guesses_is_told_the_new_spelling(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: quickstart\npolicy: {guesses: 0}")
    with pytest.raises(InputError, match=r"kind.*writer"):
        load_recipe(tmp_path / "mine.yaml")


def test_a_dump_of_a_loaded_recipe_still_leaves_the_kind_to_its_tasks(tmp_path):
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(load_recipe("quickstart").model_dump()))
    assert load_recipe(tmp_path / "mine.yaml") == load_recipe("quickstart")
