"""Run a reference's replicas with the framework's own interpreter, which may be another venv's."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from minitrain.comm.supervision.spawn import kill_tree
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
    probe = subprocess.run(
        [found, "-c", _PROBE, *FRAMEWORKS[framework].modules],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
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
    # A copy, since putting this package's home on the path would put its NumPy there too.
    shutil.copytree(Path(__file__).with_name("references"), scratch / "references")
    environment = {**os.environ, **_ENVIRONMENT}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")]))
    if case.framework == "mlx":  # What mlx.launch would do, but that exits with 0 even when its ranks fail.
        (scratch / "ring.json").write_text(json.dumps([[f"127.0.0.1:{port}"] for port in _free_ports(2)]))
        environment["MLX_HOSTFILE"] = str(scratch / "ring.json")
    replicas: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(framework.processes):
            with (scratch / f"{rank}.log").open("wb") as log:
                replica = subprocess.Popen(
                    [python, "-m", f"references.{framework.scripts[case.recipe]}"],
                    cwd=scratch,
                    env=environment | {"RANK": str(rank), "MLX_RANK": str(rank)},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            replicas.append(replica)
        while (statuses := [replica.poll() for replica in replicas]) != [0] * len(replicas):
            for rank, status in enumerate(statuses):
                if status:
                    output = (scratch / f"{rank}.log").read_text(errors="replace")
                    raise failure(f"the {case.framework} reference", status, output)
            time.sleep(0.05)
    finally:
        for replica in replicas:
            if replica.poll() is None:
                kill_tree(replica.pid)
                replica.wait()


def failure(who: str, status: int, output: str) -> RunError:
    ending = "\n".join(output.strip().splitlines()[-20:])
    return RunError(f"{who} failed with status {status}. Its output ends:\n{ending}")


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]
