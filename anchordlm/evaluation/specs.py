from anchordlm.evaluation.evaluator import Cell as Cell  # noqa  # MOVED
from anchordlm.evaluation.evaluator import ModelSpec as ModelSpec  # noqa  # MOVED
from anchordlm.evaluation.evaluator import prompt_template as prompt_template  # noqa  # MOVED
from anchordlm.evaluation.runner import PolicySpec as PolicySpec  # noqa  # MOVED
from anchordlm.evaluation.tasks import EnvSpec as EnvSpec  # noqa  # MOVED
from anchordlm.evaluation.tasks import sample as sample  # noqa  # MOVED
from anchordlm.evaluation.arm import runnable_arms as runnable_arms  # noqa  # MOVED
