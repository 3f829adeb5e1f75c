"""A left-to-right baseline on a task with a draft: it is shown the draft and its failure, and writes it again."""

from collections.abc import Sequence
from typing import NamedTuple

from anchordlm import rewards
from anchordlm.causal_lm.baseline import Completion, LeftToRightModel, NoReply
from anchordlm.core.canvas import Prompt
from anchordlm.core.chat import append_line
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task
from anchordlm.rewards.parsing import global_names, is_valid
from anchordlm.rewards.tries import Try, try_examples
from anchordlm.utils.digests import derive_seed

FAILURE_BYTES = 240  # of the sentence on a failed example, which therefore has no more tokens than this
_TEMPERATURE = 0.8  # of the samples after the first, unless the decoding has one


class Answer(NamedTuple):
    """A model's answer, with the cost of all its samples."""

    prompt: Prompt
    output: Completion | NoReply
    passes: int | None  # unknown for an endpoint, as its FLOPs are
    flops: int | None
    tries: int = 0


def answer(model: LeftToRightModel, tasks: Sequence[Task], decoding: Decoding, seeds: Sequence[int]) -> list[Answer]:
    """Have the model answer each task once, or rewrite its draft within `decoding.tries`."""
    blank = {task: seed for task, seed in zip(tasks, seeds, strict=True) if task.draft is None}
    drafted = {task: seed for task, seed in zip(tasks, seeds, strict=True) if task.draft is not None}
    answers = _rewrite(model, drafted, decoding) if drafted else {}
    outputs = model.write([task.shown for task in blank], decoding, list(blank.values())) if blank else []
    for task, output in zip(blank, outputs, strict=True):
        answers[task] = Answer(task.shown, output, output.flops and output.tokens, output.flops)
    return [answers[task] for task in tasks]


def request(task: Task, tried: Try | None = None) -> Prompt:
    """Return the prompt that shows a task's draft with its first failed example, and asks for the mended one."""
    if not task.is_code:
        return append_line(task.statement, f"Here is a draft:\n{task.draft}\nReply with the corrected text.")
    details = (result.detail for result in (tried.results if tried else ()) if result.status != rewards.Status.PASSED)
    failure = next((f"It fails this test: {detail}" for detail in details), "It may have a bug.")
    failure = failure.encode(errors="replace")[:FAILURE_BYTES].decode(errors="ignore")
    shown = f"Here is a draft:\n```{task.language}\n{(task.draft or '').rstrip()}\n```\n{failure}"
    return append_line(task.statement, f"{shown}\nFix the bug, and reply with the whole corrected function.")


def _rewrite(model: LeftToRightModel, seeds: dict[Task, int], decoding: Decoding) -> dict[Task, Answer]:
    """Spend the tries as a reviser does: the first on the draft, and none on the last sample, which is handed in."""
    tasks, drafts = list(seeds), [task.draft or "" for task in seeds]
    tries = try_examples(tasks, drafts) if decoding.tries else [Try(())] * len(tasks)
    answers = {
        task: Answer(request(task, tried), Completion(draft, 0, 0, []), 0, 0, int(bool(tried.results)))
        for task, draft, tried in zip(tasks, drafts, tries, strict=True)
    }
    live = [task for task, tried in zip(tasks, tries, strict=True) if not _is_right(task, task.draft or "", tried)]
    for sample in range(max(1, decoding.tries)):
        if not live:
            break
        settings = decoding.model_copy(update={"temperature": (decoding.temperature or _TEMPERATURE) if sample else 0})
        noise = [derive_seed(seeds[task], sample) for task in live]
        outputs = model.write([answers[task].prompt for task in live], settings, noise)
        texts = [_completed(task, output.text) for task, output in zip(live, outputs, strict=True)]
        tries = try_examples(live, texts) if sample + 1 < decoding.tries else [Try(())] * len(live)
        for task, output, text, tried in zip(live, outputs, texts, tries, strict=True):
            prompt, _, passes, flops, count = answers[task]
            if output.flops is None or passes is None or flops is None:
                passes = flops = None
            else:
                passes, flops = passes + (output.tokens or 0), flops + output.flops
            answers[task] = Answer(prompt, output._replace(text=text), passes, flops, count + bool(tried.results))
        judged = zip(live, texts, tries, strict=True)
        live = [task for task, text, tried in judged if tried.results and not _is_right(task, text, tried)]
    return answers


def _is_right(task: Task, text: str, tried: Try) -> bool:
    return tried.passed and rewards.constraints(task, (), text) == 1


def _completed(task: Task, reply: str) -> str:
    """Put the draft before a reply that leaves out its imports or helpers. The reply's own definitions win."""
    draft, code = task.draft or "", rewards.program(task, reply)
    if not (task.is_python and not task.hole and is_valid(draft) and is_valid(code)):
        return reply
    theirs, ours = global_names(draft), global_names(code)
    return f"{draft.rstrip()}\n\n\n{code}" if ours.bound & theirs.bound and theirs.bound - ours.bound else reply
