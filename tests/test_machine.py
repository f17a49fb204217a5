"""What differs by platform. Where the platform cannot be had, it is faked; docs/platforms.md says which."""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from minitrain import machine
from tests.jobs import PATIENCE

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these limits")
MAC = ("VECLIB_MAXIMUM_THREADS", "FI_PROVIDER")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("platform", "before", "after"),
    [
        ("darwin", {}, ["1", "tcp"]),
        ("darwin", {"FI_PROVIDER": "shm"}, ["1", "shm"]),
        ("linux", {}, [None, None]),
    ],
)
def test_only_a_mac_gets_its_variables_and_the_users_own_stay(monkeypatch, platform, before, after):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(os, "environ", dict(before))
    machine.prepare_environment()
    assert list(map(os.environ.get, MAC)) == after


def test_an_engine_holds_blas_to_one_thread():
    program = """
import minitrain.nn, threadpoolctl
threadpoolctl.threadpool_limits(2)
for _ in range(2):
    print(*{pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"})
    minitrain.Engine(minitrain.nn.Linear(2, 2))
"""
    threads = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    if not threads:
        pytest.skip("this BLAS does not say how many threads it has")
    assert threads == ["2", "1"]


def test_accelerate_is_limited_before_numpy_loads():
    program = """import os, sys
sys.platform = "darwin"
def look(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        os._exit(10 + int(os.environ.get("VECLIB_MAXIMUM_THREADS", 0)))
sys.addaudithook(look)
import minitrain.nn"""
    env = {name: value for name, value in os.environ.items() if name not in MAC}
    assert subprocess.run([sys.executable, "-c", program], env=env).returncode == 11


@pytest.mark.parametrize("false_alarms", [True, False])
def test_warnings_about_products_are_dropped_only_where_they_are_false(monkeypatch, false_alarms):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(np, "matmul", np.divide if false_alarms else np.multiply)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        machine.prepare_environment()
        for operation in ("matmul", "log"):
            warnings.warn(f"divide by zero encountered in {operation}", RuntimeWarning, stacklevel=1)
    assert [str(each.message).split()[-1] for each in shown] == (
        ["log"] if false_alarms else ["matmul", "log"]
    )


@pytest.mark.parametrize("library", ["libmpi.so.12", "libmpi.12.dylib"])
def test_the_wheel_is_found_wherever_pip_put_it(monkeypatch, library):
    site = "local/lib/python3/dist-packages"
    record = f"../../libmpi.so,,\n../../{library},,\n../../libmpi_abi.so.1,,\n../../../bin/mpirun,,\n"
    write({f"{site}/mpich-5.dist-info/RECORD": record, f"{site}/mpich-5.dist-info/METADATA": "Name: mpich"})
    write(dict.fromkeys([f"local/lib/{library}", "local/lib/libmpi.so", "local/bin/mpirun"], ""))
    monkeypatch.delenv("MPI4PY_LIBMPI", raising=False)
    monkeypatch.syspath_prepend(Path(site).absolute())
    assert machine.bundled_libmpi().split(os.pathsep)[0] == str(Path("local/lib", library).absolute())
    assert machine.bundled_mpirun() == str(Path("local/bin/mpirun").absolute())
    monkeypatch.setenv("MPI4PY_LIBMPI", "/cluster/libmpi.so")
    assert not machine.bundled_libmpi() and not machine.bundled_mpirun()


SHELL = {"SLURM_PTY_PORT": "1", "SLURM_PROCID": "0"}


@pytest.mark.parametrize(
    ("env", "parents", "terminal", "kept"),
    [
        (SHELL, ["bash", "slurmstepd"], "/dev/pts/1", []),
        (
            SHELL | {"MPI_LOCALNRANKS": "2"},
            ["hydra_pmi_proxy", "bash", "slurmstepd"],
            "/dev/pts/1",
            ["PMI_FD"],
        ),
        (SHELL | {"OMPI_COMM_WORLD_SIZE": "2"}, ["prterun", "bash"], "/dev/pts/1", ["PMI_FD", "PMIX_RANK"]),
        (SHELL, ["slurmstepd"], None, ["PMI_FD", "PMIX_RANK"]),
        (SHELL, ["wrapper.sh", "slurmstepd"], None, ["PMI_FD", "PMIX_RANK"]),
        (SHELL | {"SLURM_PROCID": "2"}, ["bash"], None, ["PMI_FD", "PMIX_RANK"]),
        ({"SLURM_PROCID": "0"}, ["bash"], None, ["PMI_FD", "PMIX_RANK"]),
    ],
)
def test_only_a_slurm_shells_own_launcher_variables_are_dropped(monkeypatch, env, parents, terminal, kept):
    def process(name):
        return SimpleNamespace(
            name=lambda: name, terminal=lambda: terminal, parents=lambda: map(process, parents)
        )

    monkeypatch.setattr(os, "environ", env | {"PMI_FD": "9", "PMIX_RANK": "0"})
    monkeypatch.setattr(psutil, "Process", lambda: process("python"))
    machine.prepare_environment()
    assert [name for name in os.environ if name.startswith("PMI")] == kept


def test_the_limits_of_a_cgroup_and_its_parents_count_in_both_versions():
    write(
        {
            "proc/self/cgroup": "5:cpu:/other\n4:memory:/slurm/job\n0::/user/shell\n",
            "sys/fs/cgroup/user/shell/memory.max": "max\n",
            "sys/fs/cgroup/user/memory.max": "1000\n",
            "sys/fs/cgroup/user/memory.stat": "anon 300\nfile 600\nshmem 50\n",
            "sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes": "500\n",
            "sys/fs/cgroup/memory/slurm/job/memory.stat": "total_cache 300\ntotal_rss 100\n",
        }
    )
    assert list(machine._left_in_cgroups(Path())) == [650, 400]


@on_linux
@pytest.mark.parametrize(("limit", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_what_a_ulimit_leaves_can_be_taken_and_no_more(limit, used):
    program = f"""import psutil, resource
from minitrain.machine import available_memory
resource.setrlimit(resource.{limit}, (psutil.Process().memory_info().{used} + 50_000_000,) * 2)
room = available_memory()
assert 2.9 * room < available_memory(3) < 3.1 * room
bytes(int(0.9 * room))
print("taken", flush=True)
bytes(int(1.1 * room))"""
    job = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert job.stdout == "taken\n" and "MemoryError" in job.stderr, job.stderr


@pytest.mark.multihost
@pytest.mark.parametrize(("platform", "ends_well"), [("linux", False), ("darwin", True)])
def test_a_job_that_cannot_reach_its_own_address_ends_well_with_a_macs_settings(platform, ends_well):
    """As behind a VPN. In a new network namespace the loopback is down, which has that effect."""
    network = "ip link add v0 type veth peer v1; ip addr add 10.9.0.1/24 dev v0; ip link set v0 up; ip link set v1 up"
    program = f"""import signal, sys
from minitrain import Communicator, machine
sys.platform = "{platform}"
machine.prepare_environment()
sys.platform = "linux"
print(Communicator().size, flush=True)
signal.alarm(10)  # MPI_Finalize goes on trying for long."""
    command = ["unshare", "--net", "sh", "-ec", f'{network}; exec "$@"', "sh", sys.executable, "-c", program]
    env = os.environ | {"MPIR_CVAR_CH4_NETMOD": "ofi"}
    job = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert (job.stdout, job.returncode == 0) == ("1\n", ends_well), job.stderr
