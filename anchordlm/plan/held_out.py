"""Keep held-out tasks out of what a model learns, in this run and in the runs that made it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from anchordlm.backbones.settings import SCRATCH, BackboneSettings
from anchordlm.backbones.spec import BackboneSpec, base_model
from anchordlm.backbones.training_record import Digests, make_record, trained_on
from anchordlm.core.task import Splits
from anchordlm.envs.decontamination import report_learned
from anchordlm.evaluation.tasks import EvalSplit
from anchordlm.policy import loading as policy_loading
from anchordlm.policy.card import TrainingTasks
from anchordlm.recipes.schema import Recipe
from anchordlm.training.backbone_sft import SHUFFLED_ROWS
from anchordlm.training.documents import Corpus
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import HAS_TRAINING_RECORD, HubBusyError, ModelFiles
from anchordlm.utils.storage import CARD

# These two overestimate how much of a stream a run reads, without tokenizing it again.
_CHARACTERS_PER_TOKEN = 8
_PAIRS_PER_ROW = 4  # a response that is too long makes no row


def left_out_for(backbone: BackboneSettings, splits: Splits, settings: EvalSplit, env: str) -> set[str]:
    """Refuse held-out tasks that a backbone was trained on, or return their ids if `settings.overlap` drops them."""
    tasks = trained_on(_parts(backbone), splits, settings.split) if getattr(splits, settings.split) else []
    return report_learned(tasks, settings.split, settings.overlap, f"the backbone {backbone.model}", env)


def unchecked(backbones: Iterable[BackboneSettings], policies: Iterable[Path]) -> dict[str, list[str]]:
    """Return the field of the results that names the trained models with no record of what they were trained on."""
    names = [
        files.name
        for backbone in backbones
        for files in _parts(backbone)
        if (card := files.read_json(CARD)) and HAS_TRAINING_RECORD not in card
    ]
    names += [str(folder) for folder in policies if not TrainingTasks.is_recorded_in(folder)]
    return {"overlap_unchecked": list(dict.fromkeys(names))} if names else {}


def _parts(backbone: BackboneSettings) -> list[ModelFiles]:
    """Return the files of a backbone's model and of any adapter. One that can't be read has none."""
    if backbone.model == SCRATCH:
        return []
    try:
        parts = [ModelFiles.open(name) for name in (backbone.model, backbone.adapter) if name]
        cards = [files.read_json(CARD) for files in parts]
        if not cards[0] and (base := base_model(parts[0])):  # an adapter of ours holds its base model's record too
            parts.append(ModelFiles.open(base))
    except HubBusyError:
        raise
    except InputError:  # the checks of a model will say what is wrong with it
        return []
    return parts


def without_learned(recipe: Recipe, splits: Splits) -> Splits:
    """Apply `evaluation.overlap` to the held-out tasks that the recipe's policy or backbone has already learned."""
    split, overlap = recipe.evaluation.split, recipe.evaluation.overlap
    if recipe.policy:
        splits = policy_loading.without_learned(recipe.policy, splits, split, overlap)
    return splits.without(split, left_out_for(recipe.backbone, splits, recipe.evaluation, "this recipe"))


def open_corpus(recipe: Recipe, splits: Splits, trains: bool) -> Corpus | None:
    """Open `finetune.data`. If it is to be trained on, apply `evaluation.overlap` to what holds held-out tasks."""
    if recipe.data is None:
        return None
    corpus = Corpus(recipe.data)
    if trains and _finetune_rows(recipe) and (splits.test or splits.validation):
        corpus.hold_out(splits, recipe.evaluation.overlap)
    if trains and recipe.measures and recipe.evaluation.overlap != "keep":
        corpus.keep_apart(recipe.evaluation.split)
    return corpus


def with_record(recipe: Recipe, splits: Splits, corpus: Corpus | None, checkpoint: BackboneSpec) -> BackboneSpec:
    """Have a backbone that this recipe trains from `checkpoint` saved with a record of what it was trained on."""
    rows = _finetune_rows(recipe)
    learns_tasks = recipe.reinforce or (recipe.alongside and recipe.alongside.steps) or (rows and not corpus)

    def record() -> Digests:
        documents = _read_in_training(corpus, rows, recipe.decoding.length) if corpus and rows else ()
        return make_record(splits.train if learns_tasks else (), documents)

    return replace(checkpoint, make_record=record)


def _finetune_rows(recipe: Recipe) -> int:
    if recipe.finetune is None:
        return 0
    later_steps = recipe.alongside.rounds * recipe.alongside.steps if recipe.alongside else 0
    return (recipe.finetune.steps + later_steps) * recipe.finetune.batch_size


def _read_in_training(corpus: Corpus, rows: int, length: int) -> Iterator[tuple[str | None, str]]:
    """Yield every training document or, of a stream, as many as could go into `rows` rows of `length` tokens."""
    rows_left = float(rows + SHUFFLED_ROWS)
    for document in corpus.documents("train"):
        yield document.prompt, document.text
        yield from ((None, message["content"]) for message in document.history)
        is_raw = document.prompt is None
        rows_left -= len(document.text) / (_CHARACTERS_PER_TOKEN * length) if is_raw else 1 / _PAIRS_PER_ROW
        if corpus.streams and rows_left < 0:
            return
