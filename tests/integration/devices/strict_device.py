"""A simulated GPU: a second torch device that stores its values on the CPU and raises where CUDA does.

`install` can't be undone, so it belongs in a process of its own. The device has none of CUDA's kernels,
streams or autocast rules. It checks tensor placement, and counts host synchronizations.
"""

import sys
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils import backend_registration

NAME = "strict"
CPU = torch.device("cpu")
CHECKOUT = Path(__file__).resolve().parents[3]

syncs = Counter()
"""The host synchronizations that CUDA would make, by operation and source line."""
operations = Counter()
"""The calls on the device, by operation name."""
all_reduce_sizes = []
"""The number of values in each all-reduce."""

COPY_OPERATIONS = {"copy_", "_to_copy", "_copy_from"}
INDEX_OPERATIONS = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs their result, its size, or a solver's status.
SYNCHRONIZING_OPERATIONS = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "_ctc_loss"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"),
}
FLOAT_ONLY_OPERATIONS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "convolution"}
_libraries = []


class StrictTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        layout = cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset()
        with torch.inference_mode(cpu_tensor.is_inference()):
            self = Tensor._make_wrapper_subclass(cls, *layout, dtype=cpu_tensor.dtype, device=f"{NAME}:0")
        self.cpu_tensor = cpu_tensor
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run_operation(operation, *args, **kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        Tensor.data.__set__(self, other)
        self.cpu_tensor = other.cpu_tensor

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {NAME}:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def data_ptr(self):
        return self.cpu_tensor.data_ptr()

    def untyped_storage(self):
        return self.cpu_tensor.untyped_storage()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __repr__(self):
        return f"StrictTensor({self.cpu_tensor})"


def _record_sync(reason):
    frame = sys._getframe()
    while frame.f_back and not _is_project_file(frame.f_code.co_filename):
        frame = frame.f_back
    syncs[f"{reason} at {frame.f_code.co_filename.removeprefix(f'{CHECKOUT}/')}:{frame.f_lineno}"] += 1


def _is_project_file(path):
    return path.startswith(str(CHECKOUT)) and "site-packages" not in path and path != __file__


def _check_operation(operation, args, kwargs, cpu_tensors):
    """Raise where CUDA or NCCL would, and count where they would make the host wait."""
    name = operation._opname
    operations[name] += 1
    if operation.namespace == "c10d":
        all_reduce_sizes.extend(tensor.numel() for tensor in args[0] if name == "allreduce_")
    elif name in COPY_OPERATIONS:
        to_host = kwargs.get("device") == CPU
        is_blocking = not (kwargs.get("non_blocking") or (len(args) > 2 and args[2]))
        if (cpu_tensors or to_host) and is_blocking:
            _record_sync("a copy")
        elif to_host or (name == "copy_" and args[0].is_cpu):
            raise RuntimeError("A copy to the host that doesn't block may be read before it has arrived.")
        return
    elif name in INDEX_OPERATIONS and not args[0].is_cpu:
        indices = [index for index in args[1] if index is not None]
        filled = len(args) > 2 and args[2].is_cpu and len(indices) == 1  # torch turns it into masked_fill_.
        if any(index.is_cpu or (index.dtype == torch.bool and not filled) for index in indices):
            _record_sync("an index")
        cpu_tensors = [tensor for tensor in cpu_tensors if not any(tensor is index for index in indices)]
    elif name in SYNCHRONIZING_OPERATIONS or (
        name == "repeat_interleave" and kwargs.get("output_size") is None
    ):
        _record_sync(name)
    elif name in FLOAT_ONLY_OPERATIONS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise RuntimeError(f"{name} is not implemented for {args[0].dtype} on this device.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    # A CPU scalar may be read beside device tensors, but not written to or joined with them.
    written = [kwargs.get("out"), args[0] if name.endswith("_") else None]
    if any(t.ndim or name in ("cat", "stack") or any(t is w for w in written) for t in cpu_tensors):
        raise RuntimeError(f"{operation}: expected all tensors on one device, but found {NAME}:0 and cpu.")


def _run_operation(operation, *args, **kwargs):
    wrappers, cpu_tensors = {}, []

    def unwrap(value):
        if isinstance(value, StrictTensor):
            wrappers[id(value.cpu_tensor)] = value
            return value.cpu_tensor
        if isinstance(value, Tensor):
            cpu_tensors.append(value)
        elif isinstance(value, list | tuple):
            return [unwrap(item) for item in value]
        return CPU if isinstance(value, torch.device) else value

    def wrap(value):
        if isinstance(value, list | tuple):
            return type(value)(map(wrap, value))
        if not isinstance(value, Tensor) or any(value is tensor for tensor in cpu_tensors):
            return value
        if (wrapper := wrappers.get(id(value))) is None:
            return StrictTensor(value)
        if wrapper.shape != value.shape or wrapper.stride() != value.stride():
            wrapper.data = StrictTensor(value)
        return wrapper

    cpu_args, options = unwrap(args), {key: unwrap(value) for key, value in kwargs.items()}
    if operation._opname.endswith("_like") or operation._opname.startswith("new_"):
        cpu_tensors.clear()  # Only their shape and type are read.
    _check_operation(operation, args, kwargs, cpu_tensors)
    if operation._opname == "_copy_from":
        cpu_args[1].copy_(cpu_args[0])
        return args[1]
    result = operation(*cpu_args, **options)
    return result if kwargs.get("device") == CPU else wrap(result)


def _swap_tensors(first, second):
    """Replace `torch.utils.swap_tensors`, which rejects a parameter that an old graph still references."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


def _reject_cpu_tensors(collective):
    def run_checked(*args, **kwargs):
        values = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
        for_objects = sys._getframe(1).f_globals["__name__"].startswith("torch.distributed")
        if not for_objects and any(isinstance(item, Tensor) and item.is_cpu for item in values):
            raise RuntimeError("No backend type associated with device type cpu")
        return collective(*args, **kwargs)

    return run_checked


def _count_as_sync(collective):
    def run_counted(*args, **kwargs):
        _record_sync(collective.__name__)
        return collective(*args, **kwargs)

    return run_counted


def _average_gradients(state, bucket):
    """Replace DDP's reduction, whose result gloo would return without its `StrictTensor` wrapper."""
    gradients = bucket.buffer().div_(torch.distributed.get_world_size())
    torch.distributed.all_reduce(gradients)
    future = torch.futures.Future()
    future.set_result(gradients)
    return future


def _wrap_in_ddp(strategy, model):
    wrapped = DistributedDataParallel(model, **strategy._ddp_kwargs)
    wrapped.register_comm_hook(None, _average_gradients)
    return wrapped


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


class StrictAccelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device.type == NAME

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, 0)] * devices

    @staticmethod
    def name():
        return NAME


def install():
    """Make "strict" a device of torch and an accelerator of Lightning."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.__future__.set_swap_module_params_on_conversion(True)  # Parameters keep their identity, as on CUDA.
    torch.utils.swap_tensors = _swap_tensors
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)  # Its registrations last only while it is referenced.
    aten = torch.ops.aten
    for operation in (aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default):
        library.impl(
            operation, partial(_run_operation, operation), "PrivateUse1"
        )  # Other factories build on these.

    AcceleratorRegistry.register(NAME, StrictAccelerator)
    choose_default_strategy = _AcceleratorConnector._choose_strategy

    def choose_strategy(self):
        strategy = choose_default_strategy(self)
        is_single_device = isinstance(strategy, SingleDeviceStrategy)
        return SingleDeviceStrategy(self._parallel_devices[0]) if is_single_device else strategy

    _AcceleratorConnector._choose_strategy = choose_strategy


def install_collectives():
    """Run collectives over gloo with NCCL's restrictions. No CPU run can follow in this process."""
    distributed = torch.distributed
    for name in ("all_reduce", "all_gather", "broadcast", "reduce", "gather", "scatter"):
        setattr(distributed, name, _reject_cpu_tensors(getattr(distributed, name)))
    for name in ("barrier", "all_gather_object", "broadcast_object_list"):
        setattr(distributed, name, _count_as_sync(getattr(distributed, name)))
    init_process_group = distributed.init_process_group
    distributed.init_process_group = lambda _, device_id=None, **options: init_process_group(
        "gloo", **options
    )
    DDPStrategy._setup_model = _wrap_in_ddp
