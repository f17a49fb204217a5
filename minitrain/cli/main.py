"""`minitrain COMMAND`. A command is a module here with `add_arguments(parser)` and `run(args) -> status`."""

import importlib
import signal
import sys
from collections.abc import Sequence

from minitrain import __version__
from minitrain.cli.common.messages import command_output, print_failure
from minitrain.cli.common.parser import Parser
from minitrain.errors import RunError, UsageError

COMMANDS = {
    "tour": "train with DDP and ZeRO-1/2/3, and show memory, traffic, time and hash side by side",
    "report": "write one HTML page about one or more runs",
    "compare": "compare the loss curves of runs",
    "check": "train a few steps on N ranks and on one, and name the first tensor that differs",
    "plan": "predict memory, traffic and step time for any model size and rank count",
    "oracle": "check a recipe against JAX, MLX, torch-xla or PyTorch",
    "predict": "write a trained run's predictions as CSV",
    "sample": "continue a text with a trained or a published language model",
    "export": "write a run's weights as safetensors in PyTorch's layouts, or as a Hugging Face folder",
    "data": "download or inspect a data set, or turn a text into tokens",
    "course": "make starter code and grade the assignments",
    "doctor": "check the MPI installation and say how to mend it",
}


def main(argv: Sequence[str] | None = None) -> int:
    with command_output() as stdout:
        status = _run(sys.argv[1:] if argv is None else argv)
    return status or (128 + signal.SIGPIPE if stdout.reader_left else 0)


def _run(argv: Sequence[str]) -> int:
    parser = Parser(
        prog="minitrain", epilog="To train: [mpirun -n N] python -m minitrain.{ddp,zero1,zero2,zero3} --help"
    )
    parser.add_argument("--version", action="version", version=f"minitrain {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:  # Import only the command that runs: some are slow to load.
            module = importlib.import_module(f"minitrain.cli.{name}")
            module.add_arguments(command)
    try:
        args = parser.parse_args(argv)
        if args.command is None:
            parser.print_help()
            return 0
        status = int(module.run(args))
        sys.stdout.flush()
        return status
    except (UsageError, RunError, OSError) as error:
        return print_failure(error)
    except MemoryError as error:
        return print_failure(RunError(f"out of memory: {error}"))
    except KeyboardInterrupt:
        return 130
