"""One run of a suite: its seed, its data, and the stages that it has finished."""

import copy
import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import subgd_fast as sg

from ..files import atomic_write

Tensors = dict[str, Tensor]


class Study:
    """A stage is kept in `out`/stages, under a digest of the code, the seed and its inputs."""

    def __init__(
        self,
        out: Path,
        seed: int,
        quick: bool,
        data: Sequence[Path],
        announce: Callable[[str], None],
    ) -> None:
        self.out, self.seed, self.quick, self.data, self.announce = out, seed, quick, data, announce
        self._digest = hashlib.sha256(repr((seed, quick, torch.__version__)).encode())
        for source in sorted(Path(sg.__file__).parent.rglob("*.py")):
            self._digest.update(source.read_bytes())

    def depends_on(self, *things: object) -> None:
        """Adds `things` to the digest, so that later stages are computed again if they change."""
        for thing in things:
            plain = thing.contiguous().numpy() if isinstance(thing, Tensor) else thing
            self._digest.update(
                plain.tobytes() if isinstance(plain, np.ndarray) else repr(plain).encode()
            )

    def seed_for(self, purpose: str) -> int:
        """Derives a seed from `purpose`, so that no stage depends on which stages ran before it."""
        return int(np.random.default_rng([self.seed, zlib.crc32(purpose.encode())]).integers(2**62))

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed_for(purpose))

    @contextmanager
    def seeded(self, purpose: str) -> Iterator[None]:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.seed_for(purpose))
            yield

    def find(self, name: str) -> Path | None:
        """Looks for a file of this name at any depth of the data folders."""
        return next((file for folder in self.data for file in sorted(folder.rglob(name))), None)

    def refuse_data(self, suite: str) -> None:
        if self.data:
            raise sg.InputError(f"The {suite} suite generates its tasks. Leave --data out.")

    def only_folder(self, suite: str) -> Path | None:
        if len(self.data) > 1:
            raise sg.InputError(f"The {suite} suite reads one folder. Give --data once.")
        return self.data[0] if self.data else None

    def stage(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        digest = self._digest.copy()
        digest.update(name.encode())
        file = self.out / "stages" / f"{digest.hexdigest()[:24]}.safetensors"
        if file.exists():
            with suppress(SafetensorError):
                tensors = {key: value.clone() for key, value in load_file(file).items()}
                self.announce(f"{name}: finished earlier")
                return tensors
            self.announce(f"{name}: its saved result is damaged")
        self.announce(name)
        tensors = {key: value.detach().contiguous().clone() for key, value in compute().items()}
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as temporary:
            save_file(tensors, temporary, {"stage": name})
        return tensors

    def differences(self, name: str, fit: Callable[[], sg.TaskModels]) -> Tensor:
        """A stage that keeps a fleet's `deltas`."""
        return self.stage(name, lambda: {"deltas": fit().deltas})["deltas"]

    def trained(self, name: str, model: nn.Module, train: Callable[[], nn.Module]) -> nn.Module:
        """Runs `train` as a stage, and returns a copy of `model` with its weights, in eval mode."""
        trained = copy.deepcopy(model).eval()
        trained.load_state_dict(self.stage(name, lambda: train().state_dict()))
        return trained

    def meta_learned(
        self, name: str, learn: Callable[..., sg.MetaLearned]
    ) -> tuple[nn.Module, sg.Preconditioner | None]:
        """`learn` is a meta-learning method with all its arguments, as a `partial`."""

        def parts(result: sg.MetaLearned) -> nn.Module:
            return nn.ModuleList([result.model, result.preconditioner or nn.Identity()])

        blank = learn(iterations=0)
        parts(blank).load_state_dict(self.stage(name, lambda: parts(learn()).state_dict()))
        return blank.model, blank.preconditioner
