import pytest

from keras_opt._step import buckets


@pytest.fixture
def tiny_buckets(monkeypatch):
    """So that a model of a few dozen values takes several."""
    monkeypatch.setattr(buckets, "VALUES_ON_CPU", 8)
