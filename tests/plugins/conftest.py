"""The plugins are installed apart, so that no other test sees their backends."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

ROOT = Path(__file__).parents[2]


def _succeed(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder with both plugins installed, which the workers of one run share."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    target = shared / "plugin_site"
    with FileLock(shared / "plugin_site.lock"):
        if not target.exists():
            # A copy, since a build leaves files beside its source.
            sources = shutil.copytree(ROOT / "plugins", tmp_path_factory.mktemp("build") / "source")
            offline = "--no-index", "--no-deps", "--no-build-isolation"
            folders = sources / "tutorial", sources / "triton"
            _succeed("-m", "pip", "install", *offline, "--target", target, *folders)
    return target


@pytest.fixture
def python(site):
    """Runs Python with the plugins installed. It must succeed, and its output is returned."""

    def run(*arguments, **environment):
        paths = [str(site), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        usual = {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": "0"}
        return _succeed(*arguments, cwd=ROOT, env=os.environ | usual | environment)

    return run
