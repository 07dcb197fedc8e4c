"""Public names never break, and the reference shows all of them as they are."""

import pytest

pytest.importorskip("onnx", reason="the public names include those of gorgo.onnx")

import public_api

COMMAND = "python tests/public_api.py"


def test_no_name_is_removed_or_changed():
    broken = sorted(public_api.pinned() - public_api.lines())
    assert not broken, (
        "Released names and signatures must keep working. If a signature has only gained an "
        f"optional argument, edit its line in {public_api.PINNED.name} by hand."
    )


def test_every_name_is_pinned():
    new = sorted(public_api.lines() - public_api.pinned())
    assert not new, f"If these are to be public for good, record them with `{COMMAND}`."


def test_the_reference_is_current():
    assert public_api.REFERENCE.read_text("utf-8") == public_api.reference(), f"Run `{COMMAND}`."


def test_every_name_has_a_docstring():
    listed = [entry for *_, entries in public_api.entries() for entry in entries]
    assert [entry.names for entry in listed if not entry.doc] == []
