from anchordlm.evaluation.anchor_probes import graded_map as graded_map  # noqa  # MOVED
