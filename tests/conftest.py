import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch is imported: the suite runs several tests at a time
for name in [name for name in os.environ if name.startswith(("ONWARD_", "SLURM_")) and name != "ONWARD_TEST_DATA"]:
    del os.environ[name]

import fnmatch  # noqa: E402
import multiprocessing  # noqa: E402
import subprocess  # noqa: E402
from concurrent.futures import ProcessPoolExecutor  # noqa: E402
from pathlib import Path  # noqa: E402

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

pytest.register_assert_rewrite("loops")

# The tests' datasets hold lambdas. test_start_methods.py covers the other methods.
multiprocessing.set_start_method("fork", force=True)
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
_HUB_HOME = os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        quick = item.get_closest_marker("quick")
        if quick and not any(fnmatch.fnmatchcase(item.callspec.id, one) for one in quick.args):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def real_data():
    if not os.path.isdir(root := os.environ.get("ONWARD_TEST_DATA", "")):
        pytest.skip("ONWARD_TEST_DATA does not name a folder of real corpora")
    return Path(root)


@pytest.fixture
def small_disk(tmp_path):
    """Mounts a real filesystem of the given size."""
    mounted = []

    def mount(size, name="disk"):
        path = tmp_path / name
        path.mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path]
        if subprocess.run(command, capture_output=True).returncode:
            pytest.skip("this user may not mount a tmpfs")
        mounted.append(path)
        return path

    yield mount
    for path in mounted:
        subprocess.run(["umount", "-l", path], check=True)


@pytest.fixture(scope="session")
def _s3_port():
    from bucket import s3_server

    with s3_server() as port:
        yield port


@pytest.fixture
def s3(_s3_port, monkeypatch):
    """A new bucket, behind a proxy. The SDK has made-up credentials, and knows no other address."""
    from bucket import Proxy

    with Proxy(_s3_port) as proxy:
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        yield proxy
        proxy.shutdown()


@pytest.fixture
def hub(monkeypatch):
    """Fetches a model, or skips."""
    monkeypatch.setenv("HF_HOME", _HUB_HOME)

    def fetch(name):
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(name, "model.safetensors", cache_dir=os.environ.get("HF_HUB_CACHE", f"{_HUB_HOME}/hub"))
        except Exception as error:
            pytest.skip(f"{name} cannot be fetched: {type(error).__name__}")

    return fetch


@pytest.fixture(scope="session")
def scripts():
    import framework_scripts
    import processes

    with ProcessPoolExecutor(1, processes._context, framework_scripts.warm_up) as pool:
        yield framework_scripts.Scripts(pool)
