"""The cache on a bad disk, among rival processes, and after a kill."""

import os
import stat
import sys
import textwrap
import time

import platformdirs
import pytest

from opsdispatch.backends.cuda.ops import plans
from opsdispatch.backends.cuda.runtime import compiler
from opsdispatch.plugin import DiskCache, cache_dir

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC and fork")

PRELUDE = """
import ctypes, hashlib, multiprocessing, os, resource, signal, threading
from opsdispatch.backends.cuda.runtime import compiler
from opsdispatch.backends.cuda.ops import plans

fork = multiprocessing.get_context("fork")

def compile_for(architecture):
    code = compiler.compile_variant(plans.VARIANT, architecture)
    assert code.startswith(b"\\x7fELF")
    return code

def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
"""

OBSTACLES = {
    # Without its capabilities, root obeys a folder's mode as anyone does.
    "Permission denied": """
        os.chmod(os.environ["OPSDISPATCH_CACHE_DIR"] + "/cuda", 0o500)
        header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, nothing) == 0
    """,
    # As on a full disk, a write fails when part of it is done.
    "File too large": "limit_files_to(1000)",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSDISPATCH_CACHE_DIR", str(tmp_path))
    return tmp_path / "cuda"


@pytest.fixture
def run(run_python, folder):
    def run(*parts):
        program = "\n".join(map(textwrap.dedent, (PRELUDE, *parts)))
        return run_python(program, CUDA_CACHE_DISABLE="1")

    return run


def suffixes(folder):
    return sorted(path.suffix for path in folder.iterdir())


def cached(monkeypatch, architecture):
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *_: pytest.fail("compiled again"))
    return compiler.compile_variant(plans.VARIANT, architecture)


@pytest.mark.parametrize("cause", OBSTACLES, ids=["read-only", "full"])
def test_folder_that_takes_no_more_is_still_read_and_warned_of_once(run, folder, cause):
    compiler.compile_variant(plans.VARIANT, "sm_80")
    finished = run(
        OBSTACLES[cause],
        """
        import warnings
        warnings.simplefilter("always")
        compile_for("sm_86"), compile_for("sm_90")
        compiler._run_nvrtc = None
        compile_for("sm_80")
        """,
    )
    assert finished.stderr.count(f"cannot be kept in {folder.parent} ({cause})") == 1
    assert "set OPSDISPATCH_CACHE_DIR" in finished.stderr
    assert suffixes(folder) == [".cubin"]


def test_eight_processes_fill_an_empty_cache_at_once(run, folder, monkeypatch):
    finished = run("""
        barrier, run_nvrtc = fork.Barrier(8), compiler._run_nvrtc

        def finish_together(*arguments):
            code = run_nvrtc(*arguments)
            barrier.wait(300)
            return code

        compiler._run_nvrtc = finish_together
        with fork.Pool(8) as pool:
            print(*map(len, pool.map(compile_for, ["sm_80"] * 8, chunksize=1)))
    """)
    assert "cannot be kept" not in finished.stderr
    assert finished.stdout.split() == [str(len(cached(monkeypatch, "sm_80")))] * 8
    assert suffixes(folder) == [".cubin"]


def test_killed_processes_leave_nothing_that_lasts(run, folder, monkeypatch):
    finished = run("""
        def die_compiling():
            nvrtc = compiler.toolchain().nvrtc
            nvrtc.nvrtcGetCUBINSize = lambda program: os.kill(os.getpid(), signal.SIGKILL)
            compile_for("sm_80")

        def die_writing():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            limit_files_to(1000)
            compile_for("sm_80")

        for death in die_compiling, die_writing:
            process = fork.Process(target=death)
            process.start()
            process.join()
            print(signal.Signals(-process.exitcode).name)
    """)
    assert finished.stdout.split() == ["SIGKILL", "SIGXFSZ"]
    (draft,) = folder.iterdir()

    code = compiler.compile_variant(plans.VARIANT, "sm_80")
    assert draft.exists(), "a draft so young may still have its writer"
    an_hour_ago = time.time() - 3600
    for path in folder.iterdir():
        os.utime(path, (an_hour_ago, an_hour_ago))
    compiler.compile_variant(plans.VARIANT, "sm_90")
    assert suffixes(folder) == [".cubin", ".cubin"]
    assert cached(monkeypatch, "sm_80") == code


def test_entries_are_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        DiskCache("cuda").store("key", b"code")
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "key")]
    assert modes == [0o700, 0o600]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry: entry.chmod(0o666),
        lambda entry: entry.write_bytes(b""),
        lambda entry: entry.write_bytes(entry.read_bytes()[:-1] + b"!"),
        lambda entry: entry.with_name("other").replace(entry),
    ],
    ids=["open to others", "empty", "altered", "misplaced"],
)
def test_doubtful_entry_is_ignored_and_can_be_replaced(folder, spoil):
    cache = DiskCache("cuda")
    cache.store("key", b"code")
    cache.store("other", b"other code")
    spoil(folder / "key")
    assert cache.load("key") is None
    cache.store("key", b"code")
    assert cache.load("key") == b"code"


def test_another_users_folder_is_neither_read_nor_written(folder, monkeypatch):
    cache, somebody_else = DiskCache("cuda"), os.geteuid() + 1
    cache.store("key", b"code")
    monkeypatch.setattr(os, "geteuid", lambda: somebody_else)
    assert cache.load("key") is None
    with pytest.raises(PermissionError, match="other users can write"):
        cache.store("key", b"code")


def test_user_without_a_home_has_a_cache_all_the_same(monkeypatch):
    def no_such_user(uid):
        raise KeyError(uid)

    for name in "HOME", "XDG_CACHE_HOME", "OPSDISPATCH_CACHE_DIR":
        monkeypatch.delenv(name, raising=False)
    assert cache_dir() == platformdirs.user_cache_path("opsdispatch")
    monkeypatch.setattr("pwd.getpwuid", no_such_user)
    assert cache_dir().is_absolute()
    assert cache_dir().name == f"opsdispatch-{os.geteuid()}"
