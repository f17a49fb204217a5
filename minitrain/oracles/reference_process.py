"""Run a reference's replicas with the framework's own interpreter, which may be another venv's."""

import json
import os
import shlex
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path
from subprocess import CompletedProcess

from minitrain.comm.supervision.spawn import finish, kill_tree, start_command
from minitrain.errors import RunError, UsageError
from minitrain.oracles.cases import FRAMEWORKS, Case

_PROBE = (
    "import importlib.util as u, sys; print('missing:', *(m for m in sys.argv[1:] if not u.find_spec(m)))"
)
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "PJRT_DEVICE": "CPU",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def find_python(framework: str, python: str | None) -> str:
    """The absolute path of an interpreter that has the framework: `python`, or by default this one."""
    found = shutil.which(os.path.expanduser(python or sys.executable))
    if found is None:
        raise UsageError(
            f"--python must be an interpreter, such as .venv-{framework}/bin/python, not {python}"
        )
    found = os.path.abspath(found)  # Not resolved: a venv's python is a link out of the venv.
    probe = finish(start_command([found, "-c", _PROBE, *FRAMEWORKS[framework].modules]), timeout=None)
    _, answered, missing = probe.stdout.rpartition("missing:")
    if not answered:
        raise UsageError(f"{found} does not run as a Python 3 interpreter")
    if missing.strip():
        raise UsageError(
            f"the {framework} oracle needs {', '.join(missing.split())}. In a clone of minitrain, install with: "
            f'{shlex.quote(found)} -m pip install ".[{framework}]". Or name another interpreter with --python, '
            "or use --recorded, which needs no framework"
        )
    return found


def run_reference(case: Case, python: str, scratch: Path) -> None:
    """Train on the problem in `scratch`. A replica that fails ends the other, which would wait for ever."""
    framework = FRAMEWORKS[case.framework]
    script = framework.scripts[case.recipe]
    # A copy, since putting this package's home on the path would put its NumPy there too.
    shutil.copytree(Path(__file__).with_name("references"), scratch / "references")
    path = os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")]))
    environment = _ENVIRONMENT | {"PYTHONPATH": path}
    if case.framework == "mlx":  # What mlx.launch would do, but that exits with 0 even when its ranks fail.
        (scratch / "ring.json").write_text(json.dumps([[f"127.0.0.1:{port}"] for port in _free_ports(2)]))
        environment["MLX_HOSTFILE"] = str(scratch / "ring.json")
    replicas = []
    with ThreadPoolExecutor() as pool:
        try:
            for rank in range(framework.processes):
                own = environment | {"RANK": str(rank), "MLX_RANK": str(rank)}
                replicas.append(start_command([python, "-m", f"references.{script}"], own, folder=scratch))
            for ended in as_completed([pool.submit(finish, replica, None) for replica in replicas]):
                require_success(f"the {case.framework} reference", ended.result())
        finally:
            for replica in replicas:
                if replica.poll() is None:
                    kill_tree(replica.pid)


def require_success(who: str, job: CompletedProcess[str]) -> None:
    if job.returncode:
        ending = "\n".join((job.stdout + job.stderr).strip().splitlines()[-20:])
        raise RunError(f"{who} failed with status {job.returncode}. Its output ends:\n{ending}")


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]
