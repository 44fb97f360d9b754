"""A device that lives in the host's memory, and is as strict as a GPU.

It refuses operands on two devices, rounds products as TF32 would where that is allowed, notes each
wait and copy, and replays a captured graph without its Python. Installing it changes the whole
process. It shows neither speed nor a fault in the use of streams.
"""

import contextlib
from functools import cache, partial
from numbers import Number
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
CPU, aten = torch.device("cpu"), torch.ops.aten

events = []  # "wait", "copy" and "replay", and the names of decompositions that go one by one

_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = aten.set_.source_Storage_storage_offset.redispatch
_LOOK_UP = {"index", "index_put_", "_index_put_impl_", "index_put"}  # these take host indices
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_linalg_check_errors"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_eigh", "_linalg_svd"}
_PRODUCTS = {  # and their factors
    **dict.fromkeys(("mm", "bmm"), ("self", "mat2")),
    **dict.fromkeys(("addmm", "addmm_"), ("mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "baddbmm_"), ("batch1", "batch2")),
}
_generator = torch.Generator()
_graphs = []  # that which is being captured
_libraries = []


def _alias(tensor, empty, storage):
    _SET(_ON_CPU, empty, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return empty


def _host(x):
    """The same memory as a CPU tensor."""
    if isinstance(x, Tensor) and not x.is_cpu:
        return _alias(x, torch.empty(0, dtype=x.dtype, device=CPU), x.untyped_storage().host)
    if type(x) in (list, tuple):
        return [_host(part) for part in x]
    return CPU if isinstance(x, torch.device) else x


def _on_device(x):
    host, device = x.untyped_storage(), torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host
    return _alias(x, torch._C._acc.create_empty_tensor((0,), x.dtype), storage)


def _tensors(values):
    """Of an op's arguments or results, each of which may be a list."""
    flat = (x for value in values for x in (value if type(value) in (list, tuple) else [value]))
    return [x for x in flat if isinstance(x, Tensor)]


@cache
def _arguments_of(op):
    """The names of all, of those that are tensors, and of those that it writes."""
    arguments = op._schema.arguments
    return (
        [a.name for a in arguments],
        [a.name for a in arguments if str(a.type) == "Tensor"],
        [a.name for a in arguments if a.alias_info and a.alias_info.is_write],
    )


def _note(event):
    if _graphs and event in ("wait", "copy"):
        raise RuntimeError("operation not permitted when stream is capturing")
    events.append(event)


def _as_tf32(x):
    if x.dtype != torch.float32:
        return x
    return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def _check_devices(name, args, kwargs):
    operands = _tensors([*args, *kwargs.values()])
    if name in _LOOK_UP:
        indices = [x for x in args[1] if x is not None]
        if args[0].is_cpu:
            raise RuntimeError("indices should be on the same device as the indexed tensor (cpu)")
        fills = name != "index" and len(indices) == 1 and args[2].is_cpu and args[2].numel() == 1
        for index in indices:
            if index.is_cpu:
                _note("copy")
            elif index.dtype == torch.bool and not fills:
                _note("wait")
        operands = [x for x in operands if not any(x is index for index in indices)]
    if any(x.is_cpu and x.ndim for x in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")


def _run(op, *args, **kwargs):
    name = op._opname
    _check_devices(name, args, kwargs)
    if name in _WAITING or (name == "repeat_interleave" and not kwargs.get("output_size")):
        _note("wait")
    if name in ("_linalg_eigh", "_linalg_svd") and max(args[0].shape[-2:]) > 32:
        events.extend([name] * args[0].shape[:-2].numel())
    names, tensors, written = _arguments_of(op)
    own = dict(zip(names, args, strict=False)) | kwargs
    hosted = {key: _host(x) for key, x in own.items()}
    for key in tensors:  # a number that torch had wrapped in a tensor comes as a number
        if isinstance(x := hosted[key], Number):
            dtype = torch.result_type(_tensors(hosted.values())[0], x)
            hosted[key] = torch.tensor(x, dtype=dtype, device=CPU)
    if "generator" in names:
        hosted["generator"] = hosted.get("generator") or _generator
    targets, call = _tensors(map(hosted.get, written)), partial(_computed, op, hosted)
    results, given = _graphs[0].record(call, targets) if _graphs else call(), {}
    for tensor, on_host in zip(_tensors(map(own.get, written)), targets, strict=True):
        given[id(on_host)] = tensor
        if tensor.shape != on_host.shape:  # an `out` may be resized
            tensor.set_(_on_device(on_host))

    def returned(x):
        if isinstance(x, Tensor):
            return given[id(x)] if id(x) in given else _on_device(x)
        return type(x)(map(returned, x)) if type(x) in (list, tuple) else x

    return returned(results)


def _computed(op, arguments):
    if op._opname in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        arguments = arguments | {key: _as_tf32(arguments[key]) for key in _PRODUCTS[op._opname]}
    return op(**arguments)


def _copy(target, source, non_blocking=False):
    if source.is_cpu != target.is_cpu and source.numel():
        _note("wait" if target.is_cpu else "copy")
    call = partial(aten.copy_.default, _host(target), _host(source))
    _graphs[0].record(call, [_host(target)]) if _graphs else call()
    return target


def _resize(tensor, size, memory_format=None):
    return tensor.set_(_on_device(_host(tensor).clone().resize_(size, memory_format=memory_format)))


def _empty(op, *args, **kwargs):
    return _on_device(op(*args, **{**kwargs, "device": CPU, "pin_memory": False}))


class Graph:
    """As in a CUDA graph, capturing changes no tensor, and a replay uses the same memory."""

    def capture_begin(self, **options):
        self._calls, self._before = [], []
        _graphs.append(self)

    def record(self, call, targets):
        self._before += [(target, target.clone()) for target in targets if target.numel()]
        self._calls.append((call, results := call()))
        return results

    @torch.no_grad()
    def capture_end(self):
        _graphs.clear()
        for target, values in reversed(self._before):
            target.copy_(values)

    @torch.no_grad()
    def replay(self):
        events.append("replay")
        for call, results in self._calls:
            for old, new in zip(_tensors([results]), _tensors([call()]), strict=True):
                if old is not new:
                    old.copy_(new)


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class Event:
    def record(self, stream):
        pass

    def wait(self, stream):
        pass

    def synchronize(self):
        pass


class Generator(torch.Generator):
    """Torch makes none for a device that is written in Python, and the host's serves."""

    def __new__(cls, device=None):
        return super().__new__(cls, CPU)


def _cloned(storage, plain=torch.UntypedStorage.clone):
    """For deepcopy. Torch's own way needs an allocator in C++."""
    if not hasattr(storage, "host"):
        return plain(storage)
    values = torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage.host)
    return _on_device(values.clone()).untyped_storage()


def _has_its_own_cpu_kernel(name):
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")


@cache
def install():
    runtime = SimpleNamespace(
        **dict.fromkeys(("is_initialized", "is_available", "device_count"), lambda: 1),
        **dict.fromkeys(("current_device", "_is_in_bad_fork", "synchronize"), lambda *_: 0),
        manual_seed_all=_generator.manual_seed,
        get_rng_state=lambda device=None: _generator.get_state(),
        set_rng_state=lambda state, device=None: _generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        CUDAGraph=Graph,
        Stream=Stream,
        Event=Event,
        current_stream=Stream,
        stream=contextlib.nullcontext,
        device=contextlib.nullcontext,
    )
    _setup_privateuseone_for_python_backend(NAME, runtime)
    torch.Generator, torch.UntypedStorage.clone = Generator, _cloned
    library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    _libraries.append(library)
    kernels = {"copy_": _copy, "resize_": _resize}
    for op in (aten.empty.memory_format, aten.empty_strided.default):
        kernels[op.name()[6:]] = partial(_empty, op)
    for name in torch._C._dispatch_get_all_op_names():
        short = name.removeprefix("aten::")
        if short == name or short in kernels:
            continue
        packet, _, overload = short.partition(".")
        if _has_its_own_cpu_kernel(name) or packet in ("convolution", "convolution_backward"):
            op = getattr(getattr(aten, packet), overload or "default")
            moves_no_values = op.is_view or packet in ("set_", "is_set_to")
            kernels[short] = (
                partial(op.redispatch, _ON_CPU) if moves_no_values else partial(_run, op)
            )
    for name, kernel in kernels.items():
        library.impl(name, kernel)
    return torch.device(NAME, 0)
