"""How PEFT can hold each changed parameter: as LoRA, in a saved module, or in the base's place."""

from collections import Counter
from collections.abc import Collection, Iterator

from torch import Tensor, nn

from ..errors import InputError
from .peft_model import is_conv1d
from .plain_view import PlainView, Site

_CONTAINERS = nn.ModuleDict | nn.ModuleList | nn.ParameterDict | nn.ParameterList
_NAMES_THAT_PEFT_TIES = ("embed_tokens", "lm_head")
_REMEDY = "Save the whole model instead, or keep that parameter frozen."


class AdapterPlan:
    """Where an adapter holds each changed parameter. The values play no part in that."""

    def __init__(self, view: PlainView, changed: Collection[Tensor]) -> None:
        self._view = view
        self.targets: set[str] = set()  # paths of the layers that get LoRA
        self.saved = set(view.own_saved)  # paths of the modules that PEFT copies
        self.in_place: set[Tensor] = set()  # loaded over the base's own, as trained biases are
        self._tied_paths: set[str] = set()
        self._paths_per_module = Counter(view.modules.values())
        for param, sites in view.sites.items():
            if param in changed or param in view.own_whole:
                self._place(param, sites)
        for site in view.own_layers:
            self._place_untied(site)
        self._keep_one_kind_of_linear()
        self._add_namesakes()
        self.targets = {path for path in self.targets if not self.is_saved(path)}
        self.ties_copies = bool(self._tied_paths) and self._tied_paths <= self.saved

    def is_saved(self, path: str) -> bool:
        return path in self.saved or not self.saved.isdisjoint(_ancestors(path))

    def layer_of(self, path: str) -> str:
        """nn.MultiheadAttention never calls its out_proj, so PEFT takes the two as one layer."""
        in_attention = isinstance(self._view.parent(path), nn.MultiheadAttention)
        return path.rpartition(".")[0] if in_attention else path

    def matrices_of(self, layer: str) -> list[Site]:
        if isinstance(self._view.modules[layer], nn.MultiheadAttention):
            return [Site(layer, "in_proj_weight"), Site(f"{layer}.out_proj", "weight")]
        return [Site(layer, "weight")]

    def _place(self, param: Tensor, sites: list[Site]) -> None:
        if all(site.leaf == "bias" for site in sites):
            self.in_place.add(param)
        elif len(sites) == 1:
            self._place_untied(sites[0])
        elif self._is_tied_embedding(param) and not self._can_tie_copies(sites):
            self.in_place.add(param)  # as under PEFT's save_embedding_layers
        else:  # LoRA on each side would be merged into the one weight twice
            if self._is_tied_embedding(param):
                self._tied_paths.update(site.path for site in sites)
            self.saved.update(map(self._holder, sites))

    def _place_untied(self, site: Site) -> None:
        layer = self.layer_of(site.path)
        if site in self.matrices_of(layer) and self._takes_lora(layer, site):
            self.targets.add(layer)
        else:
            self.saved.add(self._holder(site))

    def _takes_lora(self, path: str, site: Site) -> bool:
        """Whether LoRA on this layer acts as a change of its weight does."""
        layer, parent = self._view.modules[path], self._view.parent(path)
        # The encoder's fast path reads its layers' weights without calling them.
        if parent is None or isinstance(parent, nn.TransformerEncoderLayer):
            return False
        if site in self._view.own_layers:
            return True
        if type(layer) is nn.MultiheadAttention:
            return bool(layer._qkv_same_embed_dim)
        if type(layer) in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
            return bool(layer.groups == 1)
        forward = type(layer).forward  # a subclass with its own may not be linear in the weight
        if forward is nn.Embedding.forward:
            return layer.max_norm is None
        return forward is nn.Linear.forward or is_conv1d(layer)

    def _is_tied_embedding(self, param: Tensor) -> bool:
        config = getattr(self._view.root, "config", None)
        owners = (self._view.modules[site.path] for site in self._view.sites[param])
        has_embedding = any(isinstance(owner, nn.Embedding) for owner in owners)
        return has_embedding and bool(getattr(config, "tie_word_embeddings", False))

    def _can_tie_copies(self, sites: list[Site]) -> bool:
        """ensure_weight_tying knows two names, and makes the head a linear layer without a bias."""
        owners = [self._view.modules[site.path] for site in sites]
        return (
            len(sites) == 2
            and any(type(owner) is nn.Linear and owner.bias is None for owner in owners)
            and any(site.path.rpartition(".")[2] in _NAMES_THAT_PEFT_TIES for site in sites)
            and self._view.own_layers.keys().isdisjoint(sites)
        )

    def _holder(self, site: Site) -> str:
        """The smallest module around a parameter that PEFT can save."""
        for path in (self.layer_of(site.path), *_ancestors(site.path)):
            if path and not isinstance(self._view.modules[path], _CONTAINERS):
                if self._paths_per_module[self._view.modules[path.rpartition(".")[0]]] > 1:
                    raise InputError(
                        f"An adapter cannot hold {site.name!r}, which lies within a module that "
                        f"the model has under several names. {_REMEDY}"
                    )
                return path
        raise InputError(
            f"An adapter cannot hold {site.name!r}, since PEFT saves only whole submodules, and "
            f"it belongs to the model itself. {_REMEDY}"
        )

    def _keep_one_kind_of_linear(self) -> None:
        """The config has one fan_in_fan_out, so the smaller of Conv1D and Linear is saved whole."""
        layers = {
            path: self._view.modules[path] for path in self.targets if not self.is_saved(path)
        }
        conv1d = [path for path, layer in layers.items() if is_conv1d(layer)]
        linear = [p for p, x in layers.items() if isinstance(x, nn.Linear | nn.MultiheadAttention)]

        def size(paths: list[str]) -> int:
            sites = (site for path in paths for site in self.matrices_of(path))
            return sum(self._view.originals[site].numel() for site in sites)

        self.saved.update(min(linear, conv1d, key=size))

    def _add_namesakes(self) -> None:
        """PEFT saves every module whose path ends in a listed one: with `fc` also `block.fc`."""
        while True:
            self.saved = {p for p in self.saved if self.saved.isdisjoint(_ancestors(p))}
            endings = tuple(f".{path}" for path in self.saved)
            namesakes = {path for path in self._view.modules if path.endswith(endings)} - self.saved
            for path in sorted(namesakes):
                is_container = isinstance(self._view.modules[path], _CONTAINERS)
                if is_container or self.is_saved(path) or self.layer_of(path) != path:
                    wanted = next(name for name in self.saved if path.endswith(f".{name}"))
                    raise InputError(
                        f"An adapter cannot hold the module {wanted!r}: PEFT would take {path!r} "
                        "for it too, which cannot be saved by itself. Rename one of them, or save "
                        "the whole model instead."
                    )
            if not namesakes:
                return
            self.saved.add(min(namesakes, key=len))  # which may hold others of them


def _ancestors(path: str) -> Iterator[str]:
    """The paths above a module, the nearest first, without the model itself."""
    while path := path.rpartition(".")[0]:
        yield path
