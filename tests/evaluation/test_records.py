from anchordlm.evaluation.records import best_trial


def test_a_candidate_with_no_value_on_a_hard_task_does_not_win_by_it():
    search = [
        {"successes": 0, "reward": sum(filter(None, rewards)), "by_task": {"successes": [0, 0], "reward": rewards}}
        for rewards in ([-1, -5], [-2, None])
    ]
    assert best_trial(search) == 0
