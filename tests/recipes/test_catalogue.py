import pytest
from typer.testing import CliRunner

from anchordlm.cli import app
from anchordlm.recipes import loading
from anchordlm.recipes.catalogue import shipped_recipes
from anchordlm.recipes.comparison import Comparison


def test_every_recipe_is_listed_with_the_command_and_the_device_that_its_settings_need():
    recipes = shipped_recipes()
    assert sorted(recipe.name for recipe in recipes) == sorted(loading.shipped_paths())
    assert recipes[0].name == "quickstart"
    for recipe in recipes:
        settings = loading.load_any(recipe.name, [])
        command = "compare" if isinstance(settings, Comparison) else "train" if settings.policy else "train-backbone"
        assert (recipe.command, "GPU" in recipe.hardware) == (command, settings.device == "cuda"), recipe.name


@pytest.mark.parametrize("width", [80, 120])
def test_the_listing_fits_the_terminal_and_cuts_nothing(width):
    printed = CliRunner().invoke(app, ["recipes"], env={"COLUMNS": str(width)}).stdout
    assert max(map(len, printed.splitlines())) <= width
    groups = " ".join(printed.split()).split(": anchordlm ")
    for recipe in shipped_recipes():
        (group,) = [group for group in groups if group.startswith(f"{recipe.command} NAME")]
        assert f"{recipe.name} {recipe.hardware} {recipe.time} {recipe.purpose}" in group


def test_a_file_with_no_head_is_named(tmp_path, monkeypatch):
    (tmp_path / "new.yaml").write_text("# Purpose: Nothing else is said.\nseed: 0\n")
    monkeypatch.setattr(loading, "shipped_paths", lambda: {"new": tmp_path / "new.yaml"})
    with pytest.raises(ValueError, match=r"new\.yaml must begin with four comment lines"):
        shipped_recipes()
