"""An accelerator with two devices, whose tensors are CPU tensors in a wrapper. A process cannot take it out again.

Like a GPU, it refuses to mix devices, has a generator for each, counts the host's reads, and can fail for good. With
`noise`, the sums of a backward pass differ from call to call, unless deterministic kernels are asked for.
"""

import os
import types
from contextlib import contextmanager

import torch
from torch.utils import _pytree, backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

import onward
from onward.state import serialization
from onward.state.graph import encoding

aten = torch.ops.aten
state = types.SimpleNamespace(
    reads=0, waits=0, ruined=False, busy=False, generators=[torch.Generator(), torch.Generator()], noise=0.0,
    stalls=0, queued=0, done=0, bytes_to_host=0, launch=None,
)  # fmt: skip
"""A stall is a wait that lets the device run out of products to compute."""
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
onward.ignore(state)  # a real device is out of Python's sight too
_libraries = []


def _placed(device):
    device = torch.device(device)
    return torch.device("sim", device.index or 0) if device.type == "sim" else device


@contextmanager
def _drawing_on(device):
    host, own = torch.get_rng_state(), state.generators[device.index]
    torch.set_rng_state(own.get_state())
    yield
    own.set_state(torch.get_rng_state())
    torch.set_rng_state(host)


def check():
    if state.ruined:
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def wait_for(queued):
    state.stalls += queued == state.queued > state.done
    state.done = max(state.done, queued)


class _Event:
    def __init__(self, device):
        self._queued = 0

    def record(self, stream):
        self._queued = state.queued

    def synchronize(self):
        wait_for(self._queued)


def _rounded(result):
    if not state.noise or torch._C._current_graph_task_id() == -1 or torch.are_deterministic_algorithms_enabled():
        return result
    coins = torch.frombuffer(bytearray(os.urandom(result.numel())), dtype=torch.uint8).view(result.shape) % 3
    return result * (1 + (coins.to(result.dtype) - 1) * state.noise)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        made = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=device, **layout)
        made.host = values
        return made

    def __repr__(self):
        return f"{self.host} on {self.device}"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def set_(self, *given):
        return OnDevice(self.host.set_(*given), self.device)

    @classmethod
    def __torch_dispatch__(cls, operation, _, given=(), named=None):
        check()
        named = named or {}
        tensors = [one for one in _pytree.tree_leaves((given, named)) if isinstance(one, torch.Tensor)]
        used = {one.device for one in tensors if one.ndim or not one.is_cpu}
        if operation is aten.copy_.default:
            used = {given[0].device}
        if len(used) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} found {used}")
        device = _placed(named.get("device") or used.pop())
        state.reads += device.type == "cpu" or operation in (aten._local_scalar_dense.default, aten.equal.default)
        is_queued = named.get("non_blocking") and operation is aten._to_copy.default
        if state.launch is not None and state.launch(operation, given, named):
            return given[0]
        if not is_queued and (
            device.type == "cpu" or operation in (aten._local_scalar_dense.default, aten.equal.default)
        ):
            state.waits += 1
            wait_for(state.queued)
        state.queued += operation in _PRODUCTS
        plain, options = _pytree.tree_map_only(cls, lambda one: one.host, (given, named))
        options |= {"device": "cpu"} if options.get("device") else {}
        if torch.Tag.nondeterministic_seeded in operation.tags:
            with _drawing_on(device):
                result = operation(*plain, **options)
        else:
            result = operation(*plain, **options)
        result = _rounded(result) if operation in _PRODUCTS else result
        if device.type == "cpu":
            state.bytes_to_host += result.nbytes
            return given[0] if operation is aten.copy_.default else result
        result = _pytree.tree_map_only(torch.Tensor, lambda one: cls(one, device), result)
        return return_and_correct_aliasing(operation, given, named, result)


def _empty(operation):
    def make(*given, device, **named):
        return OnDevice(operation(*given, **named | {"device": "cpu", "pin_memory": False}), _placed(device))

    return make


def _copy(source, target):
    """`torch.tensor` gets here, since it turns dispatch to subclasses off."""
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


def install(noise=0.0):
    state.noise = noise
    module = types.SimpleNamespace(
        is_initialized=lambda: True, is_available=lambda: True, current_device=lambda: 0, device_count=lambda: 2,
        _is_in_bad_fork=lambda: False, empty_cache=lambda: None,
        manual_seed_all=lambda seed: [one.manual_seed(seed + 1) for one in state.generators],
        get_rng_state=lambda device: state.generators[device.index].get_state(),
        set_rng_state=lambda value, device: state.generators[device.index].set_state(value),
        synchronize=lambda _=None: wait_for(state.queued), get_amp_supported_dtype=lambda: [torch.float16],
    )  # fmt: skip
    backend_registration._setup_privateuseone_for_python_backend("sim", module)
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("empty.memory_format", _empty(torch.empty), "PrivateUse1")
    library.impl("empty_strided", _empty(torch.empty_strided), "PrivateUse1")
    library.impl("_copy_from", lambda source, target, _=False: _copy(source, target), "PrivateUse1")
    # The stand-in for the device guard knows of one device, and of no streams.
    torch.accelerator.device_count = module.device_count
    torch.accelerator.current_stream = lambda _=None: types.SimpleNamespace(query=lambda: not state.busy)
    torch.Event, torch.accelerator.empty_cache = _Event, module.empty_cache
    serialization._is_opaque = lambda tensor: type(tensor) not in (torch.Tensor, torch.nn.Parameter, OnDevice)
    encoding._PLAIN_ARRAYS.add(OnDevice)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)


def lightning_options(library):
    class Simulated(library.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    class Staying(library.strategies.DDPStrategy if "RANK" in os.environ else library.strategies.SingleDeviceStrategy):
        root_device = torch.device("sim:0")

        def determine_ddp_device_ids(self):
            return None

        def teardown(self):
            """A wrapper cannot always be moved back to the host."""

    if "RANK" in os.environ:  # Lightning would bind the group to the device
        torch.distributed.init_process_group("gloo")
    options = {"process_group_backend": "gloo"} if "RANK" in os.environ else {"device": "sim:0"}
    return {"strategy": Staying(accelerator=Simulated(), **options), "accelerator": "auto"}
