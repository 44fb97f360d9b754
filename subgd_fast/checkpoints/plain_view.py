"""A model under the names that it has without wrappers, and what its own adapter adds to it."""

from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor, nn

from .lora import LiveLayer
from .names import joined, saved_copy_of, without_peft_segments
from .peft_model import active_lora, has_adapters, is_saved_module, plain_modules


class Site(NamedTuple):
    """One place of a parameter. A tied one has several."""

    path: str  # of its module
    leaf: str

    @property
    def name(self) -> str:
        return joined(self.path, self.leaf)


class OwnLayer(NamedTuple):
    a: Tensor
    b: Tensor
    described: LiveLayer


class PlainView:
    """Of a saved module, `modules` has the copy that runs, and `originals` the base's values."""

    def __init__(self, model: nn.Module) -> None:
        self.root, self.is_peft_model = _innermost(model)
        self._has_adapters = self.is_peft_model or has_adapters(self.root)
        self.modules = self._modules(running=True)
        self.sites: dict[Tensor, list[Site]] = defaultdict(list)
        for site, param in _parameters(self.modules):
            self.sites[param].append(site)
        self.originals = dict(_parameters(self._modules(running=False)))

        self.own_config: dict[str, Any] = {}
        self.own_layers: dict[Site, OwnLayer] = {}
        self.own_saved: set[str] = set()
        self.own_whole: set[Tensor] = set()  # trained biases, and the copies of saved modules
        if self._has_adapters:
            self._read_adapter()

    def _read_adapter(self) -> None:
        adapter = active_lora(self.root, "The model")
        self.own_config = adapter.config
        for path, (a, b) in adapter.factors.items():
            described = adapter.layers[path]
            self.own_layers[Site(self._plain(path), described.parameter)] = OwnLayer(
                a, b, described
            )
        self.own_whole = set(adapter.whole.values())
        self.own_saved = {
            self._plain(path)
            for path, module in self.root.named_modules()
            if is_saved_module(module)
            and not saved_copy_of(f"{path}.")
            and self.modules.get(self._plain(path)) is not module.original_module
        }

    def _modules(self, *, running: bool) -> dict[str, nn.Module]:
        return {self._plain(p): m for p, m in plain_modules(self.root, running=running)}

    def _plain(self, path: str) -> str:
        return without_peft_segments(f"{path}.")[:-1] if self._has_adapters else path

    def parent(self, path: str) -> nn.Module | None:
        return self.modules[path.rpartition(".")[0]] if path else None


def _parameters(modules: dict[str, nn.Module]) -> list[tuple[Site, Tensor]]:
    return [
        (Site(path, leaf), param)
        for path, module in modules.items()
        for leaf, param in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


def _innermost(model: Any) -> tuple[nn.Module, bool]:
    """The model within PeftModel, torch.compile and data parallelism, and whether the first was."""
    if hasattr(type(model), "get_base_model"):
        return _innermost(model.get_base_model())[0], True
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _innermost(model.module)
    return _innermost(model._orig_mod) if "_orig_mod" in model._modules else (model, False)
