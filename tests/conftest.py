import gc

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    # Numba allocates millions of long-lived objects, which frequent collections would rescan.
    gc.set_threshold(200_000)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory, request):
    """Give each run an empty cache of compiled models, which its workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    is_worker = hasattr(request.config, "workerinput")
    cache_directory = (base_directory.parent if is_worker else base_directory) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COSTTOGO_CACHE", str(cache_directory))
        patch.delenv("COSTTOGO_QUIET", raising=False)
        # The command line freezes its heap, which hides Hypothesis's objects from its own checks.
        patch.setattr(gc, "freeze", lambda: None)
        yield
