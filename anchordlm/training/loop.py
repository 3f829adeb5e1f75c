"""What the training stages share: Trainer's arguments, the optimizer, logging, resuming, and next-token training."""

import json
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations import TensorBoardCallback

from anchordlm import migrations
from anchordlm.causal_lm.local import takes
from anchordlm.denoising.batch import pad
from anchordlm.training.checkpoints import Termination, mark_complete, newest_step
from anchordlm.training.settings import Logging, StageSettings
from anchordlm.utils import distributed
from anchordlm.utils.devices import pick_device, pick_dtype
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.logging import bar, log
from anchordlm.utils.storage import as_json, read_lines, write_lines

SettingsType = TypeVar("SettingsType", bound=StageSettings, covariant=True)
Arguments = TypeVar("Arguments", bound=TrainingArguments)
Example = dict[str, list[int]]  # input_ids and labels, of equal length; each label is predicted one position earlier
IGNORED = -100  # the label of a position that has no loss
TENSORBOARD = "tensorboard"  # the tracker, and the folder of its files among a stage's checkpoints
_BETAS = (0.9, 0.98)
_MUON_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the polynomial's coefficients
_FLAT_STEPS = 30  # warn after this many steps in which no group's rewards differed
_CURVE_POINTS = 14  # a short stage logs more often than logging.every, so that its curves have a shape
_SHORTEST_PERIOD = 5
# GRPO's metrics that the terminal shows, with their labels.
_SHOWN = {
    "anchors/valid": "valid",
    "anchors/distinct": "distinct",
    "entropy": "entropy",
    "frac_reward_zero_std": "flat",
}
_LEGEND = (
    "In these lines, reward should rise. valid is the share of proposals that can be pinned, distinct is the number "
    "of different proposals for a task, and flat is the share of tasks on which they all earn the same."
)


@dataclass(frozen=True)
class StageRun(Generic[SettingsType]):
    """One stage's settings, and where it runs. `name` labels its checkpoints and its lines in metrics.jsonl."""

    name: str
    settings: SettingsType
    folder: Path
    seed: int = 0
    device: str = "auto"
    logging: Logging = field(default_factory=Logging)
    callbacks: Sequence[TrainerCallback] = ()

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints" / self.name

    def optimizers(self, model: Any) -> tuple[Any, None]:
        """Return Trainer's `optimizers` argument. Where that holds None, Trainer makes its own AdamW or schedule."""
        if self.settings.optimizer != "muon":
            return None, None
        is_spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
        if not is_spread:
            model = model.to(pick_device(self.device))
        return Muon(model, self.settings.learning_rate, _BETAS), None

    def arguments(self, model: Any) -> dict[str, Any]:
        """Return keywords for TrainingArguments or a subclass. With no `model`, mixed precision is off."""
        stage, device = self.settings, pick_device(self.device)
        return {
            "output_dir": str(self.checkpoints),
            "run_name": f"{self.folder.resolve().name}/{self.name}",
            "seed": self.seed,
            "max_steps": stage.steps,
            "per_device_train_batch_size": stage.batch_size // stage.accumulation // distributed.size(),
            "gradient_accumulation_steps": stage.accumulation,
            "learning_rate": stage.learning_rate,
            "warmup_steps": round(stage.warmup_share * stage.steps),
            "adam_beta1": _BETAS[0],
            "adam_beta2": _BETAS[1],
            "save_steps": stage.save_every,
            "save_total_limit": 2,  # the older one stands in if a kill cuts the newer one short
            "logging_steps": min(
                self.logging.every, max(_SHORTEST_PERIOD, stage.steps // _CURVE_POINTS), stage.steps or 1
            ),
            "report_to": self.logging.report_to,
            "disable_tqdm": True,
            "use_cpu": device.type == "cpu",
            "bf16": model is not None and pick_dtype(device, "auto", model.config, training=True) == torch.bfloat16,
            "dataloader_pin_memory": device.type == "cuda",
            "ddp_find_unused_parameters": False,
            "remove_unused_columns": False,
        }

    def run(self, trainer: Trainer, period: int = 1) -> None:
        """Train, from the newest complete checkpoint if there is one.

        `period` is the number of optimizer steps that reuse one batch of rollouts.
        """
        step, metrics = distributed.on_main(self._rewind, share=True), self.folder / "metrics.jsonl"
        with bar(self.name, trainer.args.max_steps, step) as progress, _hide_harmless_missing_keys(trainer.model):
            trainer.remove_callback(PrinterCallback)
            for tracker in trainer.callback_handler.callbacks:
                if isinstance(tracker, TensorBoardCallback):  # by itself it would start a new run on each resumption
                    tracker.logging_dir = tracker.logging_dir or str(self.checkpoints / TENSORBOARD)
            termination = Termination(self.name, period)
            for callback in (_Recorder(self, metrics, progress), *self.callbacks, termination):
                trainer.add_callback(callback)
            with termination.listening():
                trainer.train(resume_from_checkpoint=str(self.checkpoints / f"checkpoint-{step}") if step else None)

    def _rewind(self) -> int:
        """Return the step to resume from, and drop the metrics after it, since those steps will be logged again."""
        step, metrics = newest_step(self.checkpoints), self.folder / "metrics.jsonl"
        if step:
            log.info("Resuming %s from step %d.", self.name, step)
        if metrics.exists():
            rows = read_lines(metrics)
            write_lines(metrics, [row for row in rows if row["stage"] != self.name or row["step"] <= step])
        return step


def on_one_device(arguments: Arguments) -> Arguments:
    """Keep Trainer from using DataParallel when one process sees several GPUs."""
    arguments._n_gpu = min(1, arguments.n_gpu)
    return arguments


@contextmanager
def _hide_harmless_missing_keys(model: Any) -> Iterator[None]:
    """Hide Trainer's warning, on resuming, of missing weights that are frozen or tied to a stored one."""
    trained = [f"'{name}'" for name, weight in model.named_parameters() if weight.requires_grad]

    def keep(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        return "missing keys in the checkpoint" not in message or any(name in message for name in trained)

    logger = logging.getLogger("transformers.trainer")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) on hidden weight matrices and AdamW on the rest, as one optimizer.

    torch.optim.Muon won't do here: it takes matrices only, and always works in bfloat16, which many CPUs only emulate.
    """

    def __init__(self, model: Any, lr: float, betas: tuple[float, float]) -> None:
        self._model = model
        super().__init__(self._groups(model.modules()), lr=lr, betas=betas, weight_decay=0.0)

    def _groups(self, layers: Iterable[torch.nn.Module]) -> list[dict[str, Any]]:
        """Return two groups: these layers' trained hidden matrices, or stacks of them, and all other weights."""
        tables = [module for module in self._model.modules() if isinstance(module, torch.nn.Embedding)]
        outer = {table.weight for table in (*tables, self._model.get_output_embeddings()) if table is not None}
        weights = dict.fromkeys(weight for layer in layers for weight in layer.parameters(recurse=False))
        hidden = {
            weight: None for weight in weights if weight.ndim > 1 and weight.requires_grad and weight not in outer
        }
        return [{"params": list(hidden)}, {"params": [each for each in self._model.parameters() if each not in hidden]}]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a checkpoint, and keep each weight with the method that the checkpoint used for it."""
        saved, present = len(state_dict["param_groups"][0]["params"]), len(self.param_groups[0]["params"])
        layers = migrations.muon_layers(self._model, saved, present)
        for group, as_saved in zip(self.param_groups, self._groups(layers), strict=True):
            group.update(as_saved)
        super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        for weight in group["params"]:
            if weight.grad is not None:
                state = self.state[weight]
                if not state:
                    state.update(momentum=torch.zeros_like(weight), step=torch.tensor(0.0))  # AdamW expects a step
                momentum = state["momentum"].lerp_(weight.grad, 1 - _MUON_MOMENTUM)
                # The scale gives an update the size of AdamW's (Liu et al., 2025), so one rate serves both.
                scale = 0.2 * max(weight.shape[-2:]) ** 0.5
                weight.sub_(orthogonalise(weight.grad.lerp(momentum, _MUON_MOMENTUM)), alpha=group["lr"] * scale)
                weight.grad = None  # so that AdamW skips it
        return super().step(closure)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values near 1."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalise(matrix.mT).mT
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / matrix.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = matrix @ matrix.mT
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix


class Examples(torch.utils.data.Dataset):
    """A data set whose example i is `make(i)`. If that is seeded by i, a resumed run sees the same examples."""

    def __init__(self, make: Callable[[int], dict[str, Any]], stage: StageSettings) -> None:
        self.make, self.count = make, stage.steps * stage.batch_size

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.make(index)


class MetricsTrainer(Trainer):
    """A trainer that adds its own metrics to the log."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._noted: dict[str, list[Tensor | float]] = defaultdict(list)

    def note(self, /, **values: Tensor | float | None) -> None:
        """Note metrics, whose means go in the next line that logs a loss. Tensors aren't read until then."""
        for name, value in values.items():
            if value is not None:
                self._noted[name].append(value.detach() if isinstance(value, Tensor) else value)

    def pop_means(self) -> dict[str, float]:
        """Return each noted metric's mean over the steps and the processes, and forget the notes."""
        means = {name: fmean(map(float, values)) for name, values in self._noted.items()}
        by_process = distributed.gather(means)
        self._noted.clear()
        return {name: fmean(each[name] for each in by_process if name in each) for name in means}

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self.pop_means() if "loss" in logs else logs, start_time)


class _Recorder(TrainerCallback):
    """Writes metrics.jsonl, shows progress, and marks checkpoints as complete."""

    def __init__(self, stage: StageRun[StageSettings], metrics: Path, progress: Any) -> None:
        self.stage, self.metrics, self.progress = stage, metrics, progress
        self.last_signal: float = progress.n  # the last logged step at which some group's rewards differed
        self.has_shown_legend = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Recompute the learning rate. A finished stage saved a rate of 0, which is wrong once it is extended."""
        schedule = getattr(kwargs["lr_scheduler"], "scheduler", kwargs["lr_scheduler"])
        if isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
            for group, rate, factor in zip(
                schedule.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True
            ):
                group["lr"] = rate * factor(schedule.last_epoch)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.progress.update()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        mark_complete(self.stage.checkpoints, state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if any(name.startswith("validation/") for name in logs):  # those have a file of their own
            return
        state.log_history[-1:] = json.loads(as_json(state.log_history[-1:]))  # checkpoints save it, so with no NaN
        if not distributed.is_main():
            return
        with self.metrics.open("a", encoding="utf-8") as lines:
            lines.write(as_json({**logs, "stage": self.stage.name, "step": state.global_step}) + "\n")
        if "anchors/valid" in logs and not self.has_shown_legend:
            log.info(_LEGEND)
            self.has_shown_legend = True
        if "loss" in logs:
            log.info("%s %d: %s", self.stage.name, state.global_step, _summary(logs))
        if logs.get("frac_reward_zero_std", 0) < 1:
            self.last_signal = state.global_step
        elif state.global_step - self.last_signal >= _FLAT_STEPS:
            log.warning(
                "Within every group the rewards have been equal for %d steps, at a mean of %.2f, so nothing is being "
                "learned. If the tasks always fail, try easier ones, a longer warm start or a graded reward such as "
                "share_passed. If they always succeed, try harder ones. If the samples are alike, raise the "
                "temperature.",
                state.global_step - self.last_signal,
                logs.get("reward") or 0,
            )
            self.last_signal = state.global_step


def _summary(logs: dict[str, Any]) -> str:
    """Return a line for the terminal about one step of supervised training, backbone GRPO or policy GRPO."""
    if "frac_reward_zero_std" not in logs:
        has_parts = "bound" in logs and logs.get("anchor_loss")
        parts = f" (bound {logs['bound']:.3f}, anchor {logs['anchor_loss']:.3f})" if has_parts else ""
        return f"loss {logs['loss']:.3f}{parts}"

    known = {name: value for name, value in json.loads(as_json(logs)).items() if value is not None}

    def group(prefix: str, unit: str = "") -> str:
        items = ((key.removeprefix(prefix), value) for key, value in known.items() if key.startswith(prefix))
        return ", ".join(f"{name} {value:.2f}{unit}" for name, value in items)

    reward = f"reward {known['reward']:.2f}" if "reward" in known else "no reward"
    rest = [f"{label} {known[key]:.2f}" for key, label in _SHOWN.items() if key in known]
    if "kl" in logs and "clipped" in logs:
        success = [f"success {logs['success_rate']:.2f}"] if "success_rate" in logs else []
        return f"{reward} | {', '.join([*success, *rest])}, kl {logs['kl']:.3g}"
    if logs["unscored"]:
        rest.append(f"unscored {logs['unscored']:.2f}")
    return f"{reward} ({group('reward/')}) | {', '.join(rest)} | {group('time/', 's')}".removesuffix(" | ")


def task_order(tasks: int, draws: int, seed: int) -> list[int]:
    """Return task indices in shuffled epochs. They are fixed in advance, as TRL repeats its first epoch on resuming."""
    rng = random.Random(derive_seed(seed, "grpo"))
    return [index for _ in range(-(-draws // tasks)) for index in rng.sample(range(tasks), tasks)][:draws]


def continuation(prompt: list[int], answer: list[int]) -> Example:
    """Return an example with a loss on the answer only."""
    return {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}


def supervise(stage: StageRun[StageSettings], model: Any, example: Callable[[int], Example], **arguments: Any) -> None:
    """Train a causal LM to predict the next token. The vocabulary head runs only from a batch's first label on."""
    can_skip_logits = takes(model, "logits_to_keep")

    def collate(examples: Sequence[Example]) -> dict[str, Any]:
        ids, labels = ([example[key] for example in examples] for key in ("input_ids", "labels"))
        tables = {
            "input_ids": pad(ids, 0),
            "attention_mask": pad([[1] * len(row) for row in ids], 0),
            "labels": pad(labels, IGNORED),
        }
        batch: dict[str, Any] = {key: torch.from_numpy(table) for key, table in tables.items()}
        if can_skip_logits:
            first = max(0, int((tables["labels"] != IGNORED).any(0).argmax()) - 1)
            batch |= {"labels": batch["labels"][:, first:], "logits_to_keep": batch["labels"].shape[1] - first}
        return batch

    trainer = Trainer(
        model,
        on_one_device(TrainingArguments(**stage.arguments(model), **arguments)),
        optimizers=stage.optimizers(model),
        data_collator=collate,
        train_dataset=Examples(example, stage.settings),
    )
    stage.run(trainer)
