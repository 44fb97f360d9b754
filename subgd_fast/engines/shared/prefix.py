"""Computing what lies below the first adapted layer only once for each sample."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ...tasks.batch import Batch
from ..randomness import generator_state
from ..trials import leaves_of
from .ring import Ring
from .weights import Pass

# Modules that hold less of the model's matrices than this are cheaper to run again.
_LEAST_SHARE = 0.1

# By the name of each module that can be skipped, in the order of their calls: which of its outputs
# are read by anything else than another of them.
Prefix = Mapping[str, Sequence[bool]]


class _Recorded(Exception):
    """Ends a forward pass behind the prefix."""


class PrefixFinder:
    """Watches one forward pass of one sample."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device, self._calls = model, device, Counter[str]()
        self._entries = {name: _matrix_entries(part) for name, part in model.named_modules()}
        self._outputs: dict[str, list[Tensor | None]] = {}

    @contextmanager
    def watching(self, during: Pass) -> Iterator[None]:
        """Cuts the graph behind each module of the prefix, so that it shows which are read.

        It leaves the block early if the prefix turns out too short.
        """
        start = generator_state(self._device)

        def cut(name: str, module: nn.Module, inputs: Any, outputs: Any) -> Any:
            self._calls[name] += 1
            during.has_varied |= not torch.equal(start, generator_state(self._device))
            if during.has_varied and not self._is_long_enough(self._outputs):
                raise _Recorded
            if during.has_varied or not all(map(_is_one_sample, tree_leaves(outputs))):
                return None
            outputs = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(), outputs)
            self._outputs[name] = tree_leaves(outputs)
            return tree_map_only(Tensor, torch.clone, outputs)  # the next layer may work in place

        with ExitStack() as hooks, suppress(_Recorded):
            for name, module in self._model.named_modules():
                # PEFT's base_layer is the first adapted layer itself, and its output is wide.
                if name and self._entries[name] and not name.endswith(".base_layer"):
                    hooks.enter_context(module.register_forward_hook(partial(cut, name)))
            yield

    def found(self, loss: Tensor) -> Prefix:
        names = _outermost([name for name in self._outputs if self._calls[name] == 1])
        read = leaves_of(loss)
        prefix = {name: [x in read for x in self._outputs[name]] for name in names}
        return prefix if self._is_long_enough(names) else {}

    def _is_long_enough(self, names: Collection[str]) -> bool:
        entries = sum(map(self._entries.__getitem__, _outermost(names)))
        return entries >= _LEAST_SHARE * self._entries[""]


def _outermost(names: Collection[str]) -> list[str]:
    def parents(name: str) -> Iterator[str]:
        while name := name.rpartition(".")[0]:
            yield name

    known = set(names)
    return [name for name in names if known.isdisjoint(parents(name))]


def _is_one_sample(output: Any) -> bool:
    is_real = isinstance(output, Tensor) and output.is_floating_point()
    return output is None or (is_real and output.shape[:1] == (1,))


def _matrix_entries(module: nn.Module) -> int:
    layers = (part for part in module.modules() if not isinstance(part, nn.Embedding))
    return sum(p.numel() for part in layers for p in part.parameters(recurse=False) if p.ndim > 1)


class _Output(NamedTuple):
    """The form of one module's outputs for one sample."""

    tree: Any
    leaves: list[tuple[torch.Size, torch.dtype] | None]


class PrefixCache:
    """Knows a sample by its values, so minibatches and runs at other rates find it too.

    Beyond `most_bytes` it forgets the oldest. A sample is a row: the bytes of its outputs.
    """

    def __init__(self, prefix: Prefix, most_bytes: int, device: torch.device) -> None:
        self.prefix, self.most_bytes = prefix, most_bytes
        self.bytes_per_sample = 0  # of the last that was recorded
        self._rows = Ring(most_bytes, device)
        self._outputs: dict[Hashable, dict[str, _Output]] = {}  # by the kind of sample

    @contextmanager
    def replaying(
        self, model: nn.Module, samples: Batch, forward: Callable[[Batch], Any]
    ) -> Iterator[None]:
        """Within the block, the prefix of `model` returns its outputs for `samples` at once."""
        modules = {name: model.get_submodule(name) for name in self.prefix}
        training = any(part.training for module in modules.values() for part in module.modules())
        shapes = ((x.shape[1:], x.dtype) for x in samples.input_fields)
        kind = training, samples.form.paths, *shapes
        keys, fresh = [(kind, digest) for digest in _digests(samples)], {}
        if missing := {key: row for row, key in enumerate(keys) if key not in self._rows}:
            some = samples[torch.tensor(list(missing.values()), device="cpu")]
            self._outputs[kind], recorded = self._record(modules, partial(forward, some))
            fresh = dict(zip(missing, recorded, strict=True))
        rows = torch.stack([fresh[key] if key in fresh else self._rows[key] for key in keys])
        for key, row in fresh.items():
            self._rows.put(key, row)

        own_forwards = {module: vars(module).get("forward") for module in modules.values()}
        try:
            for name, module in modules.items():
                module.forward = partial(self._replay, name, self._outputs[kind], rows)
            yield
        finally:
            for module, own in own_forwards.items():
                del module.forward
                vars(module).update({} if own is None else {"forward": own})

    @torch.no_grad()
    def _record(
        self, modules: Mapping[str, nn.Module], run: Callable[[], Any]
    ) -> tuple[dict[str, _Output], Tensor]:
        outputs, parts = dict[str, _Output](), list[Tensor]()

        def keep(name: str, module: nn.Module, inputs: Any, result: Any) -> None:
            leaves, tree = tree_flatten(result)
            specs = [None if x is None else (x.shape[1:], x.dtype) for x in leaves]
            outputs[name], pairs = _Output(tree, specs), zip(leaves, self.prefix[name], strict=True)
            parts.extend(_as_bytes(x).clone() for x, read in pairs if read)
            if len(outputs) == len(modules):
                raise _Recorded

        with ExitStack() as hooks, suppress(_Recorded):
            for name, module in modules.items():
                hooks.enter_context(module.register_forward_hook(partial(keep, name), prepend=True))
            run()
        rows = torch.cat(parts, dim=1)
        self.bytes_per_sample = rows.shape[1]
        return outputs, rows

    def _replay(
        self, wanted: str, outputs: Mapping[str, _Output], rows: Tensor, /, *_: Any, **__: Any
    ) -> Any:
        """What nothing reads is zeros."""
        leaves, start = list[Tensor | None](), 0
        for name, output in outputs.items():
            for spec, read in zip(output.leaves, self.prefix[name], strict=True):
                stop = start + (spec[0].numel() * spec[1].itemsize if spec and read else 0)
                if name == wanted:
                    leaves.append(spec and rows.new_zeros((len(rows), *spec[0]), dtype=spec[1]))
                    if (leaf := leaves[-1]) is not None and read:
                        _as_bytes(leaf).copy_(rows[:, start:stop])
                start = stop
        return tree_unflatten(leaves, outputs[wanted].tree)


def _as_bytes(samples: Tensor) -> Tensor:
    """[samples, bytes]. It is a view if the tensor is contiguous."""
    flat = samples.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).view(len(samples), -1)


def _digests(samples: Batch) -> list[bytes]:
    rows = torch.cat([_as_bytes(field.detach()) for field in samples.input_fields], dim=1)
    return [hashlib.sha256(row).digest() for row in rows.cpu().numpy()]
