"""Computing what lies below the first adapted layer only once for each sample."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ...tasks.batch import Batch
from ..process_state import generator_state
from ..trials import leaves_of
from .weights import Pass

# Modules that hold less of the model's matrices than this are cheaper to run again.
_LEAST_SHARE = 0.1

# By the name of each module that can be skipped, in the order of their calls: which of its outputs
# are read by anything else than another of them.
Prefix = Mapping[str, Sequence[bool]]


class PrefixFinder:
    """Watches one forward pass of one sample."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device, self._calls = model, device, Counter[str]()
        self._outputs: dict[str, list[Tensor | None]] = {}

    @contextmanager
    def watching(self, during: Pass) -> Iterator[None]:
        """Cuts the graph behind each module of the prefix, so that it shows which are read."""
        start = generator_state(self._device)

        def cut(name: str, module: nn.Module, inputs: Any, outputs: Any) -> Any:
            self._calls[name] += 1
            during.has_varied |= not torch.equal(start, generator_state(self._device))
            if during.has_varied or not all(map(_is_one_sample, tree_leaves(outputs))):
                return None
            outputs = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(), outputs)
            self._outputs[name] = tree_leaves(outputs)
            return tree_map_only(Tensor, torch.clone, outputs)  # the next layer may work in place

        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                # PEFT's base_layer is the first adapted layer itself, and its output is wide.
                if name and _matrix_entries(module) and not name.endswith(".base_layer"):
                    hooks.enter_context(module.register_forward_hook(partial(cut, name)))
            yield

    def found(self, loss: Tensor) -> Prefix:
        names = [name for name in self._outputs if self._calls[name] == 1]
        names = [name for name in names if not any(name.startswith(f"{n}.") for n in names)]
        entries = sum(_matrix_entries(self._model.get_submodule(name)) for name in names)
        if entries < _LEAST_SHARE * _matrix_entries(self._model):
            return {}
        read = leaves_of(loss)
        return {name: [x in read for x in self._outputs[name]] for name in names}


def _is_one_sample(output: Any) -> bool:
    is_real = isinstance(output, Tensor) and output.is_floating_point()
    return output is None or (is_real and output.shape[:1] == (1,))


def _matrix_entries(module: nn.Module) -> int:
    layers = (part for part in module.modules() if not isinstance(part, nn.Embedding))
    return sum(p.numel() for part in layers for p in part.parameters(recurse=False) if p.ndim > 1)


class _Sample(NamedTuple):
    outputs: dict[str, list[Tensor | None]]  # those that nothing reads lie on the meta device
    trees: dict[str, Any]
    nbytes: int


class _Recorded(Exception):
    """Ends a forward pass behind the prefix."""


class PrefixCache:
    """Knows a sample by its values, so minibatches and runs at other rates find it too.

    Beyond `most_bytes` it forgets the samples that were used longest ago.
    """

    def __init__(self, prefix: Prefix, most_bytes: int) -> None:
        self.prefix, self.most_bytes, self._bytes = prefix, most_bytes, 0
        self._samples = OrderedDict[Hashable, _Sample]()

    @property
    def bytes_per_sample(self) -> float:
        return self._bytes / max(len(self._samples), 1)

    @contextmanager
    def replaying(
        self, model: nn.Module, samples: Batch, forward: Callable[[Batch], Any]
    ) -> Iterator[None]:
        """Within the block, the prefix of `model` returns its outputs for `samples` at once."""
        modules = {name: model.get_submodule(name) for name in self.prefix}
        training = any(part.training for module in modules.values() for part in module.modules())
        keys = [(training, key) for key in _keys(samples)]
        if missing := {key: row for row, key in enumerate(keys) if key not in self._samples}:
            rows = torch.tensor(list(missing.values()), device="cpu")
            recorded = self._record(modules, lambda: forward(samples[rows]), len(rows))
            self._samples.update(zip(missing, recorded, strict=True))
            self._bytes += sum(sample.nbytes for sample in recorded)
        found = [self._samples[key] for key in keys]
        for key in keys:
            self._samples.move_to_end(key)
        while self._bytes > self.most_bytes:
            self._bytes -= self._samples.popitem(last=False)[1].nbytes

        own_forwards = {module: vars(module).get("forward") for module in modules.values()}
        try:
            for name, module in modules.items():
                module.forward = partial(_replay, name, found, samples.fields[0].device)
            yield
        finally:
            for module, own in own_forwards.items():
                delattr(module, "forward") if own is None else setattr(module, "forward", own)

    @torch.no_grad()
    def _record(
        self, modules: Mapping[str, nn.Module], run: Callable[[], Any], count: int
    ) -> list[_Sample]:
        outputs, trees = [dict[str, Any]() for _ in range(count)], {}

        def keep(name: str, module: nn.Module, inputs: Any, result: Any) -> None:
            leaves, trees[name] = tree_flatten(result)
            pairs = list(zip(leaves, self.prefix[name], strict=True))
            for row, own in enumerate(outputs):
                own[name] = [
                    x if x is None else x[row].clone() if read else x[row].to("meta")
                    for x, read in pairs
                ]
            if len(trees) == len(modules):
                raise _Recorded

        with ExitStack() as hooks, suppress(_Recorded):
            for name, module in modules.items():
                hooks.enter_context(module.register_forward_hook(partial(keep, name), prepend=True))
            run()
        held = (x for x in tree_leaves(outputs[0]) if x is not None and not x.is_meta)
        nbytes = sum(x.nbytes for x in held)
        return [_Sample(own, trees, nbytes) for own in outputs]


def _replay(name: str, found: list[_Sample], device: torch.device, /, *_: Any, **__: Any) -> Any:
    def joined(rows: Sequence[Any]) -> Tensor | None:
        if (first := rows[0]) is None or not first.is_meta:
            return None if first is None else torch.stack(list(rows))
        return torch.zeros((len(rows), *first.shape), dtype=first.dtype, device=device)

    by_leaf = zip(*(sample.outputs[name] for sample in found), strict=True)
    return tree_unflatten(list(map(joined, by_leaf)), found[0].trees[name])


def _keys(samples: Batch) -> list[Hashable]:
    kind = samples.form.paths, *((x.shape[1:], x.dtype) for x in samples.input_fields)
    rows = [x.detach().cpu().reshape(len(x), -1).contiguous() for x in samples.input_fields]
    as_bytes = torch.cat([x.flatten().view(torch.uint8).view(len(x), -1) for x in rows], dim=1)
    return [(kind, hashlib.sha256(row).digest()) for row in as_bytes.numpy()]
