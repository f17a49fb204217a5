"""Time and peak memory of loading MNIST, and ten copies of it, in each format.

Usage: python data/measure.py. It needs MNIST and 3 GB in the temporary folder.
"""

import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

from minitrain.data import load

# The peak comes from /proc, because getrusage would report the parent's.
PROBE = """
import re, sys, time
from minitrain.data import load
start = time.perf_counter()
load(sys.argv[1])
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(f"{time.perf_counter() - start:.2f} s, {peak * 1024 / 1e6:.0f} MB")
"""


def save(folder, kind, copies, splits):
    for name, split in splits.items():
        images, labels = np.tile(split.images[..., 0], (copies, 1, 1)), np.tile(split.labels, copies)
        if kind == "IDX":
            for role, array in (("images", images), ("labels", labels.astype(np.uint8))):
                header = struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape)
                (folder / f"{name}-{role}-ubyte").write_bytes(header + array.tobytes())
        elif kind == "HDF5, float32":
            with h5py.File(folder / "data.h5", "a") as file:
                file[f"x_{name}"], file[f"y_{name}"] = images / np.float32(255), labels
        else:
            rows = np.column_stack([split.labels, split.images.reshape(len(split), -1)])
            numerals = np.array([str(value) for value in range(256)], object)
            text = "".join(",".join(numerals[row]) + "\n" for row in rows)
            with open(folder / f"{name}.csv", "w") as file:
                file.write("label," + ",".join(f"pixel{i}" for i in range(784)) + "\n")
                file.writelines([text] * copies)


if __name__ == "__main__":
    mnist = load("mnist")
    print("format | copies | first load | next loads")
    for kind in ("IDX", "HDF5, float32", "CSV"):
        for copies in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                save(Path(folder), kind, copies, {"train": mnist.train, "test": mnist.test})
                environment = {**os.environ, "MINITRAIN_CACHE": f"{folder}/.cache"}
                command = [sys.executable, "-c", PROBE, folder]
                loads = [subprocess.check_output(command, env=environment, text=True).strip() for _ in "12"]
                print(kind, copies, *loads, sep=" | ", flush=True)
