"""`verify`'s own two anchors, on a canvas that is too short for a reply's first and last words."""

import pytest

from anchordlm import Decoding
from anchordlm.workflows import verify


@pytest.mark.parametrize(("length", "verdict"), [(8, "ok"), (1, "unclear")])
def test_the_anchors_shrink_to_fit_or_the_check_is_unclear(conformance, monkeypatch, length, verdict):
    monkeypatch.setattr(verify, "_recovery_checks", lambda *_: [])
    findings = verify.verify(conformance("llada"), verify.GENERAL[:1], Decoding(length=length))
    assert {check.name: check.verdict for check in findings.checks}["anchors"] == verdict
