"""Hypothesis settings, per-test isolation, and fixtures for the optional real data."""

import os
import signal
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run in parallel processes

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    """Give each test an empty frame cache and datasets root."""
    monkeypatch.setenv("RAWDET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path / "datasets"))


@pytest.fixture(autouse=True)
def restore_dataset_catalog():
    """Unregister the datasets that a test registers, so that they cannot shadow a later test's.

    This uses the catalog's private state, since it has no public way to unregister a source.
    """

    def get_registered_names():
        catalog = sys.modules.get("rawdet.d2.data.catalog")
        return catalog._SOURCES.keys() - catalog._DISCOVERED_NAMES if catalog else set()

    initial_names = get_registered_names()
    yield
    for name in get_registered_names() - initial_names:
        catalog = sys.modules["rawdet.d2.data.catalog"]
        catalog.DatasetCatalog.pop(name, None)
        del catalog._SOURCES[name]


@pytest.fixture(autouse=True, scope="session")
def enable_keyboard_interrupt():
    """Install Python's SIGINT handler, since a background job of a shell ignores the signal."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seed_torch():
    """Make random numbers independent of test order, without importing torch for other tests."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The directory of real camera files and labels. Skips the test if it is not configured."""
    if not os.environ.get("RAWDET_TEST_DATA"):
        pytest.skip("RAWDET_TEST_DATA is not set")
    return Path(os.environ["RAWDET_TEST_DATA"])


@pytest.fixture(params=["nikon_d2h_compressed.nef", "panasonic_lx7.rw2", "canon_kiss_x4.dng"])
def real_file(request, real_data):
    return real_data / "raw" / request.param


@pytest.fixture(scope="session")
def pascalraw_labels(real_data, tmp_path_factory):
    """A datasets root that contains PASCALRAW's real labels and no frames."""
    root = tmp_path_factory.mktemp("pascalraw")
    with tarfile.open(real_data / "pascalraw-labels.tar.gz") as archive:
        archive.extractall(root, filter="data")
    return root


@pytest.fixture(scope="session")
def ram_labels(real_data):
    """The optional directory of LOD's and ROD's real COCO labels. Skips the test without it."""
    if not (real_data / "ram").is_dir():
        pytest.skip("RAWDET_TEST_DATA has no ram/ directory")
    return real_data / "ram"
