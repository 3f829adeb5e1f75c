import pytest

from anchordlm.policy.menu import FAULTS, faults

PROGRAM = "import math\n\ndef area(r):\n{}\n"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("    return round(math.pi * r)", {}),
        ("    return [math.pi * x for x in r]", {}),
        ("    yield math.pi * r", {}),
        ("    return math.pi * r +", {"syntax_error": 1}),
        ("return math.pi * r", {"syntax_error": 1}),
        ("    return math.pi * r * width * height", {"undefined_name": 2}),
        ("    size = 1\n    return 3", {"unused_name": 3}),
        ("    r = r\n    math.pi\n    return r\n    return r", {"idle_statement": 3}),
        ("    print(math.pi * r)", {"missing_return": 1}),
    ],
)
def test_each_fault_is_counted(body, expected):
    counts = faults(PROGRAM.format(body))
    assert {fault: count for fault, count in counts.items() if count} == expected
    assert counts.keys() <= set(FAULTS)


def test_a_deep_program_is_no_crash():
    assert faults("x = " + "-" * 50_000 + "1") == {"syntax_error": 1}
    assert faults("x = " + "1 + " * 500 + "y")["undefined_name"] == 1
