"""What reaches the terminal."""

from anchordlm.utils.logging import log


def test_escape_codes_reach_no_log(caplog):
    log.warning("%s: 0 cells to run.", "a\x1b]0;title\x07")
    assert caplog.messages == ["a\\x1b]0;title\\x07: 0 cells to run."]
