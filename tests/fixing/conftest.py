from contextlib import ExitStack

import pytest
from PIL import Image

import dlprof
from dlprof.datasets.sample_data import synthetic_photo
from dlprof.fixes import apply as applying
from dlprof.fixes import notices, parse_fixes, plan
from dlprof.fixes.state.fingerprint import PipelineWalker


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for number in range(16):
        (root / str(number % 2)).mkdir(exist_ok=True)
        pixels = synthetic_photo(*((200, 150), (131, 177))[number % 2], seed=number)
        Image.fromarray(pixels).save(root / str(number % 2) / f"{number:02}.jpg", quality=90)
    return root


@pytest.fixture
def unhooked(monkeypatch):
    """What `dlprof.apply` sets up in this process lasts for one test."""
    monkeypatch.setattr(applying, "for_good", undo := ExitStack())
    monkeypatch.setattr(applying, "_found", set())
    monkeypatch.setattr(notices, "_said", set())
    monkeypatch.setattr(notices, "_given_up", {})
    for name, value in vars(notices.Ledger()).items():
        monkeypatch.setattr(notices.ledger, name, value)
    with undo:
        yield


@pytest.fixture
def applied(unhooked, tmp_path):
    """Gives a loader some fixes, as if they had been proven on it."""

    def apply(loader, *fixes):
        entry = plan.PlanEntry(
            "loader", parse_fixes(list(fixes)), PipelineWalker(loader).fingerprint()
        )
        (file := tmp_path / plan.FILE).write_text(plan.as_text([entry], ""))
        return dlprof.apply(loader, file)

    return apply
