import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch is imported: the suite runs on two cores, two tests at a time
for name in [name for name in os.environ if name.startswith(("ONWARD_", "SLURM_")) and name != "ONWARD_TEST_DATA"]:
    del os.environ[name]

import subprocess  # noqa: E402
from pathlib import Path  # noqa: E402

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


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
