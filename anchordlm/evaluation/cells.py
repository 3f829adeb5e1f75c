from anchordlm.evaluation.records import GRADED_BY as GRADED_BY  # noqa  # MOVED
from anchordlm.evaluation.evaluator import Cell
from anchordlm.evaluation.tasks import EnvSpec
from anchordlm.rewards.grader import Grader


def graded_by(env: EnvSpec, grader: Grader) -> str:
    return env.graded_by(grader)  # TEMPORARY: use EnvSpec.graded_by


def grade_again(cell: Cell, seed: int, grader: Grader) -> bool:
    return cell.refresh(grader, seed)  # TEMPORARY: use evaluate_policy
