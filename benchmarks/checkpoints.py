"""The peak memory of reading a checkpoint, and how the time grows with its tensors and groups. Linux only.

python -m benchmarks.checkpoints
"""

import ctypes
import gc
import re
import tempfile
import time
from pathlib import Path

import torch

from functional_optim import interop


def save_run(path: Path, tensors: int, size: int, groups: int, dtype: torch.dtype = torch.float32) -> None:
    """Saves AdamW after one step, with a rate for each group and a scheduler."""
    model = torch.nn.ParameterList(torch.ones(size, dtype=dtype) for _ in range(tensors))
    named = list(model.named_parameters())
    optimizer = torch.optim.AdamW({"params": named[i::groups], "lr": 1e-3 / (i + 1)} for i in range(groups))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    sum(param.sum() for param in model).backward()
    optimizer.step()
    scheduler.step()
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    torch.save({name: part.state_dict() for name, part in parts.items()}, path)


def peak_of_reading(path: Path) -> float:
    """How far the resident memory rises during `from_checkpoint`, as a multiple of the file's size."""

    def status(name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or reading would reuse what saving has freed, unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    interop.from_checkpoint(path)
    return (status("VmHWM") - before) / path.stat().st_size


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.pt")
        save_run(path, 2, 2, 2)
        interop.from_checkpoint(path)  # starts JAX
        print("dtype     tensors  file (MB)  peak / file")
        for dtype, tensors in ((torch.float32, 4), (torch.float32, 100), (torch.bfloat16, 4)):
            save_run(path, tensors, 2**26 // tensors, 1, dtype)
            name, megabytes = str(dtype).removeprefix("torch."), path.stat().st_size / 1e6
            print(f"{name:8}  {tensors:7}  {megabytes:9.0f}  {peak_of_reading(path):11.2f}", flush=True)
        print("tensors  groups  read (CPU s)  write (CPU s)")
        for tensors, groups in ((200, 1), (2000, 1), (200, 200), (2000, 2000)):
            save_run(path, tensors, 4, groups)
            start = time.process_time()
            run = interop.from_checkpoint(path)
            middle = time.process_time()
            interop.save_checkpoint(path, *run, like=path)
            print(
                f"{tensors:7}  {groups:6}  {middle - start:12.2f}  {time.process_time() - middle:13.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
