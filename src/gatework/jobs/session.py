"""What all stages of one `fit` share: the device, the other processes, the clock, Ctrl-C and the checkpoint."""

import atexit
import math
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gatework._files import atomic_path


def pick_device(name: str) -> torch.device:
    """The device that `name` means for this process: under torchrun, plain "cuda" is the process's own GPU."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"{name!r} is not a device; try cpu, cuda or cuda:1") from None
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if index >= count:
        raise ValueError(f"device {name!r} is not available: PyTorch sees {count} of that kind here; use cpu")
    return torch.device(device.type, index)


def is_leader() -> bool:
    """Whether this is the only process or, under torchrun, the first."""
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


class Session:
    """One call of `fit`. Under torchrun every process has one, and only the first, the leader, prints or writes."""

    def __init__(
        self,
        *,
        seed: int = 0,
        device: str = "cpu",
        max_seconds: float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
        verbose: bool = False,
        fingerprint: str = "",
    ) -> None:
        self.deadline = time.monotonic() + (math.inf if max_seconds is None else max_seconds)
        self.seed = seed
        self.device = pick_device(device)
        self.rank, self.processes = _join_processes(self.device)
        self.verbose = verbose and self.rank == 0
        self.interrupted = False
        self.checkpoint = None if checkpoint is None else Path(checkpoint)
        self._fingerprint = fingerprint
        self.stages: dict[str, dict[str, Any]] = self._read_checkpoint() if resume else {}

    def say(self, message: str) -> None:
        if self.verbose:
            print(message, file=sys.stderr)

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def total(self, values: Sequence[float]) -> list[float]:
        """Each value summed over the processes, so that all of them take the same decisions."""
        if self.processes == 1:
            return list(values)
        summed = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(summed)
        return summed.tolist()

    def seed_torch(self, seed: int) -> None:
        # torch.manual_seed would reach devices that are not ours, and is too slow to call at every step.
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    @contextmanager
    def running(self) -> Iterator["Session"]:
        """Seed torch and turn the first Ctrl-C into a request to stop, leaving both as they were afterwards."""

        def request_stop(*_: object) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        ours = threading.current_thread() is threading.main_thread()
        ours = ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        indices = [] if self.device.type == "cpu" else [self.device.index]
        with (
            torch.random.fork_rng(indices, device_type=self.device.type),
            torch.accelerator.device_index(indices[0] if indices else None),
        ):
            self.seed_torch(self.seed)
            if ours:
                signal.signal(signal.SIGINT, request_stop)
            try:
                yield self
            finally:
                if ours:
                    signal.signal(signal.SIGINT, signal.default_int_handler)

    def write_checkpoint(self, stage: str, state: dict[str, Any]) -> None:
        if self.checkpoint is not None and self.rank == 0:
            self.stages[stage] = state
            with atomic_path(self.checkpoint) as draft, draft.open("wb") as file:
                torch.save({"fingerprint": self._fingerprint, "stages": self.stages}, file)

    def _read_checkpoint(self) -> dict[str, dict[str, Any]]:
        if self.checkpoint is None:
            raise ValueError("resume needs the checkpoint's path: pass checkpoint=")
        if not self.checkpoint.exists():
            self.say(f"There is no checkpoint at {self.checkpoint}, so training starts from the beginning.")
            return {}
        try:
            saved = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
            fingerprint, stages = saved["fingerprint"], dict(saved["stages"])
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, OSError):
            raise ValueError(f"{self.checkpoint} is not a readable checkpoint; delete it to start again") from None
        if fingerprint != self._fingerprint:
            raise ValueError(
                f"{self.checkpoint} comes from other data or settings; repeat the first run's, or do not resume"
            )
        return stages


def _join_processes(device: torch.device) -> tuple[int, int]:
    """This process's rank and the number of processes, joining torchrun's group if the caller has not."""
    if not dist.is_available() or not (dist.is_initialized() or dist.is_torchelastic_launched()):
        return 0, 1
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.get_rank(), dist.get_world_size()
