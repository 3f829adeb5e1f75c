from anchordlm.training.policy_trainer import FITTED_TASKS as FITTED_TASKS  # noqa  # MOVED
from typing import Any

from anchordlm.policy.settings import PolicySettings
from anchordlm.training.policy_trainer import ScorerTrainer


def start_scorer(stage: Any, engine: Any, policy: Any, tasks: Any) -> None:  # TEMPORARY: use PolicyTrainer.make_start
    ScorerTrainer(PolicySettings(kind="scorer", scorer=policy.card.scorer)).calibrate(policy, engine, tasks, stage.seed)


train_scorer: Any = ScorerTrainer(PolicySettings()).run_grpo  # TEMPORARY: use PolicyTrainer.train
