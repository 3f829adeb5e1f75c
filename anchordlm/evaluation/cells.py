from anchordlm.evaluation.tasks import EnvSpec

graded_by = EnvSpec.graded_by  # TEMPORARY: use env.graded_by(grader), and delete this file
