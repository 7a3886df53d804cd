"""What lets a server build and load a model on a machine with no GPU. Nothing here computes."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

CAPABILITIES = {"B200": (10, 0), "H100": (9, 0)}


class _Anything(type):
    """A class that has every attribute, so that it can be a base class, a decorator or a type."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_subclass = cls.__module__ != __name__  # one of the server's own classes
        return super().__call__(*args, **kwargs) if is_subclass else _Result(128)

    def __getitem__(cls, _: Any) -> Any:
        return cls

    def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
        return {"type": "any"}


class _Result(int):
    """What a missing function returns: a number, a function or an object, as its caller needs."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self

    __enter__ = __call__

    def __exit__(self, *_: Any) -> None:
        pass


class _EmptyModule(ModuleType):
    __version__ = "99.0"

    def __getattr__(self, name: str) -> Any:
        return _Anything.__getattr__(_Anything, name)


class MissingPackages:
    """The last import hook: gives the server an empty module for each one that is not installed."""

    def __init__(self, server: str) -> None:
        self.server, self.names = server, set[str]()
        sys.meta_path.append(self)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        frame, top = sys._getframe(1), name.partition(".")[0]
        while frame.f_globals.get("__name__") in ("importlib", "importlib._bootstrap"):
            frame = frame.f_back
        importer = frame.f_globals.get("__name__", "")
        is_theirs = importer.partition(".")[0] == self.server or ".image_processing_" in importer
        is_theirs |= ".video_processing_" in importer or top in self.names
        if not is_theirs or (top in sys.modules and top not in (self.server, *self.names)):
            return None
        self.names.add(name if top == self.server else top)
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _EmptyModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class OnTheHost(TorchFunctionMode):
    """Puts a GPU's tensors on the CPU, and fills new ones with NaN to show what is never loaded."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to:
            args = ["cpu" if isinstance(a, str | torch.device | int) else a for a in args]
        result = func(*args, **kwargs)
        return (
            result.fill_(torch.nan if result.is_floating_point() else 0)
            if func is torch.empty
            else result
        )


def pretend_gpu(gpu: str) -> None:
    major, minor = CAPABILITIES[gpu]
    properties = SimpleNamespace(major=major, minor=minor, name=f"NVIDIA {gpu}")
    vars(properties).update(total_memory=2**37, multi_processor_count=148, is_integrated=False)
    answers = {"is_available": True, "device_count": 8, "current_device": 0}
    answers |= {"get_device_capability": (major, minor), "get_device_name": properties.name}
    answers |= {"get_device_properties": properties, "mem_get_info": (2**37, 2**37)}
    answers |= {"is_current_stream_capturing": False, "is_bf16_supported": True}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name in ("Stream", "Event", "current_stream", "empty_cache", "synchronize", "set_device"):
        setattr(torch.cuda, name, _Anything(name, (), {}))
    torch.version.cuda = "13.0"


def pretend_kernels() -> None:
    """vLLM asks its compiled library which kernels there are. All are, and none can be called."""

    def operator(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return (lambda *_: True) if "support" in name else _Anything(name, (), {})

    torch.ops._C = ModuleType("_C")
    torch.ops._C.__getattr__ = operator
    register = torch.library.register_fake

    def register_fake(name: Any, *args: Any, **kwargs: Any) -> Any:
        return _Result() if str(name).startswith("_C::") else register(name, *args, **kwargs)

    torch.library.register_fake = register_fake


class Group:
    """A server's group of GPUs, seen from the first. It opens no connection."""

    rank = rank_in_group = local_rank = first_rank = 0
    cpu_group = device_communicator = None
    is_first_rank = is_last_rank = True
    device = torch.device("cpu")

    def __init__(self, group_ranks: list[list[int]], *_: Any, **__: Any) -> None:
        self.ranks, self.world_size = group_ranks[0], len(group_ranks[0])
        self.device_group = SimpleNamespace(size=lambda: self.world_size, rank=lambda: 0)

    def destroy(self) -> None:
        pass


def pretend_ranks(parallel_state: Any, count: int) -> None:
    torch.distributed.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    parallel_state.GroupCoordinator = Group
    parallel_state._WORLD = Group([list(range(count))])
