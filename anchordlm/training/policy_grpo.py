from anchordlm.training.trl_grpo import grpo_config as grpo_config  # MOVED
from anchordlm.training.trl_grpo import one_vllm_engine as one_vllm_engine  # MOVED
from anchordlm.training.trl_grpo import run_trl_grpo as train_grpo  # noqa  # MOVED
