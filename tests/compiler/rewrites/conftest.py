import pytest


@pytest.fixture
def fresh_programs():
    """Keeps JAX's caches, which saves tracing. No option matters to a single rewrite."""
