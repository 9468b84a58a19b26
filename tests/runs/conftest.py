import pytest


@pytest.fixture
def hold(tmp_path, monkeypatch):
    """A fresh cache and step log. While the returned file exists, toy jobs wait at step 2."""
    monkeypatch.setenv("FEDLIB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TOY_LOG", str(tmp_path / "steps.log"))
    monkeypatch.setenv("TOY_HOLD", str(tmp_path / "hold"))
    (tmp_path / "steps.log").touch()
    yield tmp_path / "hold"
    (tmp_path / "hold").unlink(missing_ok=True)
