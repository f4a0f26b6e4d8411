"""A GPU that is only a label on CPU memory. It computes as the CPU does, and rejects what CUDA rejects."""

import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import Mock, patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fedtemper.models import fusion

GPU = torch.device("cuda", 0)
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
labelled = weakref.WeakSet()  # storages, so that views are where their base is


def tensors_in(*values):
    actual = []
    for value in values:
        if isinstance(value, torch.Tensor):
            actual.append(value)
        elif isinstance(value, list | tuple | dict):
            actual += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return actual


def is_on_gpu(tensor):
    return tensor.untyped_storage() in labelled


def place(values, on_gpu):
    for tensor in tensors_in(values):
        (labelled.add if on_gpu else labelled.discard)(tensor.untyped_storage())
    return values


def names_gpu(device):
    return str(device).startswith("cuda")


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_on_gpu = names_gpu(device)


class Autocast(torch.autocast):
    def __init__(self, _device, *arguments, **keywords):
        super().__init__("cpu", *arguments, **keywords)


class Operators(TorchDispatchMode):
    """Below autograd, so that backward passes are checked too."""

    makes_on_gpu = False  # where a tensor goes that is made from no other
    graph = None  # that is being recorded

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        run = partial(self.run, operator, args, kwargs)
        return self.graph.record(run, operator, args, kwargs or {}) if self.graph else run()

    def run(self, operator, args, kwargs):
        name, inputs = operator.overloadpacket.__name__, tensors_in(args, kwargs)
        if name == "lift_fresh" or not inputs:
            return place(operator(*args, **kwargs or {}), self.makes_on_gpu)
        if name in ("copy_", "set_") or not any(map(is_on_gpu, inputs)):
            return operator(*args, **kwargs or {})
        if name in INDEXING:  # indices may be on the CPU
            inputs = tensors_in(args[0], args[2:])
        is_written_on_cpu = (name.endswith("_") or name in INDEXING) and not is_on_gpu(inputs[0])
        if is_written_on_cpu or any(tensor.dim() and not is_on_gpu(tensor) for tensor in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}")
        return place(operator(*args, **kwargs or {}), True)


def waits_for_the_gpu(operator, args):
    if operator is torch.ops.aten.index.Tensor:  # only to count what a mask selects
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operator.tags)


class Graph:
    """Recording changes nothing. A replay repeats the operators, on the same memory, without their Python."""

    def __init__(self, operators):
        self.operators, self.recorded, self.undo = operators, [], []

    def register_generator_state(self, generator):
        pass

    def pool(self):
        return None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.operators.graph = self

    def record(self, run, operator, args, kwargs):
        if waits_for_the_gpu(operator, args):
            raise RuntimeError(f"{operator} waits for the GPU, which a graph cannot")
        inputs = tensors_in(args, kwargs)
        if any(tensor.dim() and not is_on_gpu(tensor) for tensor in inputs):
            raise RuntimeError(f"{operator} reads the CPU's memory, which a graph on the GPU cannot")
        if torch.Tag.inplace_view in operator.tags or operator.is_view:
            return run()
        if generator := kwargs.get("generator"):
            self.undo.append(partial(generator.set_state, generator.get_state()))
        memories = [torch.empty(0, dtype=torch.uint8).set_(item.untyped_storage()) for item in inputs]
        self.undo += [partial(memory.copy_, memory.clone()) for memory in memories]
        self.recorded.append((run, tensors_in(result := run())))
        return result

    def capture_end(self):
        self.operators.graph = None
        with torch._C._DisableTorchDispatch():
            for undo in reversed(self.undo):
                undo()

    def replay(self):
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for run, outputs in self.recorded:
                for output, value in zip(outputs, tensors_in(run()), strict=True):
                    output.data.copy_(value)


class Calls(TorchFunctionMode):
    """What Python code asks and says about devices."""

    def __init__(self, operators):
        super().__init__()
        self.operators = operators

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            results = {"device": GPU, "is_cuda": True, "is_cpu": False}
            attribute = function.__self__.__name__
            return results[attribute] if attribute in results and is_on_gpu(args[0]) else function(*args)
        if name in ("__set__", "_parse_to", "device", "untyped_storage"):
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and is_on_gpu(args[0]):
            raise TypeError("Cannot convert a tensor on the GPU to NumPy")
        if name in ("cpu", "cuda"):
            return self.move(args[0], name)
        if name == "to":
            return self.move(*args, **kwargs)
        return self.call(function, name, args, kwargs)

    def move(self, tensor, *arguments, device=None, dtype=None, **keywords):
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                device, dtype = GPU if is_on_gpu(argument) else "cpu", argument.dtype
            elif isinstance(argument, str | torch.device):
                device = argument
            elif isinstance(argument, torch.dtype):
                dtype = argument
        converted = tensor.to(dtype=dtype, **keywords)
        if device is None or names_gpu(device) == is_on_gpu(tensor):
            return converted
        return Transfer.apply(converted, names_gpu(device))

    def call(self, function, name, args, kwargs):
        device = kwargs.get("device")
        deciding = args[0] if name in ("__getitem__", "__setitem__") else (args, kwargs)
        on_gpu = any(map(is_on_gpu, tensors_in(deciding))) if device is None else names_gpu(device)
        if kwargs.get("generator") and getattr(kwargs["generator"], "is_on_gpu", False) != on_gpu:
            raise RuntimeError("Expected the generator to be on the tensor's device")
        if names_gpu(device):
            kwargs["device"] = "cpu"
        before, self.operators.makes_on_gpu = self.operators.makes_on_gpu, on_gpu
        try:
            result = function(*args, **kwargs)
        finally:
            self.operators.makes_on_gpu = before
        is_placed_here = device is not None or name in ("__deepcopy__", "new_tensor")
        return place(result, True) if on_gpu and is_placed_here else result


class Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, to_gpu):
        context.to_gpu = to_gpu
        return place(tensor.clone(), to_gpu)

    @staticmethod
    def backward(context, gradient):
        return place(gradient.clone(), not context.to_gpu), None


@contextmanager
def mock_cuda(has_bfloat16=False):
    results = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        # Free memory for one client at a time, since modes are a thread's own.
        "mem_get_info": lambda device=None: (2**21, 2**33),
        "Stream": lambda device: Mock(),
        "current_stream": lambda device: Mock(),
        "stream": nullcontext,
        "CUDAGraph": lambda: Graph(operators),
        "is_bf16_supported": lambda including_emulation=True: has_bfloat16,
    }
    with (
        patch.multiple(torch.cuda, **results),
        patch.multiple(torch, Generator=Generator, autocast=Autocast),
        patch.object(torch.accelerator, "current_accelerator", lambda check_available=False: None),
        patch.object(fusion, "_can_run_triton", lambda _: False),
        Operators() as operators,
        Calls(operators),
    ):
        yield
