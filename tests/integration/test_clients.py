"""A broken client library skips its own tests, and hides no fault of ours."""

import clients
import pytest
from clients import client


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Writes a client with this source."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(clients, "CLIENTS", ("some_client",))
    monkeypatch.setattr(clients, "MAY_SKIP", True)
    yield (tmp_path / "some_client.py").write_text
    client.cache_clear()


def test_only_a_test_that_uses_a_broken_client_skips(library):
    library("raise ImportError('no such name in jax')")
    broken = client("some_client")
    with pytest.raises(pytest.skip.Exception, match="some_client.*no such name in jax"):
        broken.Linear()


def test_nothing_skips_where_the_versions_are_held(library, monkeypatch):
    library("raise ImportError")
    monkeypatch.setattr(clients, "MAY_SKIP", False)
    with pytest.raises(ImportError):
        client("some_client")


def test_a_client_that_minopt_breaks_is_a_failure(library):
    library("import sys\nif 'minopt' in sys.modules: raise ImportError")
    import minopt  # noqa: F401

    with pytest.raises(ImportError):
        client("some_client")
