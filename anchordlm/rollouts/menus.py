from anchordlm.policy.scorer import menu_code as menu_code  # MOVED
