"""What torch's operators do on the device: each gets memory for its results at once, and is queued to run later."""

from collections.abc import Hashable, Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_cuda.device import Device, allocation_of, is_pinned, pointer_to
from simulated_cuda.streams import is_arriving

aten = torch.ops.aten

_ALLOCATORS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_UNMARKED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
_INDEXERS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten._scaled_mm, aten._int_mm}
_BOOKKEEPING = torch.bool, torch.int32, torch.int64
_MOST_BOOKKEEPING = 2**18

_known_forms: dict[Hashable, Any] = {}


class _Form(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Form":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def _mapped(change: Any, value: Any, kind: type = Tensor) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {name: _mapped(change, one, kind) for name, one in value.items()}
    return tuple(_mapped(change, one, kind) for one in value) if isinstance(value, (list, tuple)) else value


class Operators(TorchDispatchMode):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, device = kwargs or {}, self._device
        with torch._C.DisableTorchFunction():
            if _is_view(func):
                return func(*args, **kwargs)
            tensors = list(tensors_in((*args, *kwargs.values())))
            on_host = [tensor for tensor in tensors if not allocation_of(tensor)]
            makes = "device" in kwargs or not tensors
            if len(on_host) == len(tensors) and not (makes and device.thread.makes_on_device):
                if func.overloadpacket not in _ALLOCATORS and any(map(is_arriving, on_host)):
                    raise device.fault("a download is used before the host has waited for it")
                return func(*args, **kwargs)
            if _is_composite(func):
                with self:
                    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            with device.lock:
                if func is aten.copy_.default and on_host:
                    return self._copy_across(*args, **kwargs)
                if func.overloadpacket in _ALLOCATORS and not device.thread.makes_on_device:
                    return func(*args, **kwargs)
                self._check_placement(func, args, on_host)
                if _needs_values(func, args, kwargs):
                    return self._run_now(func, args, kwargs)
                return self._queue(func, args, kwargs, tensors)

    def _check_placement(self, func: OpOverload, args: Any, on_host: list[Tensor]) -> None:
        """Only a single number, or an index, may come from the host. An index is uploaded first, with a wait."""
        strays = [tensor for tensor in on_host if tensor.dim() and func.overloadpacket not in _ALLOCATORS]
        indices = args[1] if func.overloadpacket in _INDEXERS else ()
        if any(all(stray is not index for index in indices) for stray in strays):
            raise self._device.fault(f"{func.overloadpacket.__name__} has tensors on the host and on the device")
        if strays:
            self._device.wait("an index from the host")

    def _queue(self, func: OpOverload, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        device = self._device
        if device.values and not torch._C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), "CPU"):
            raise NotImplementedError(f"{func} exists only for CUDA, so it cannot be simulated with values")
        if func.overloadpacket in _PRODUCTS:
            device.prepare_blas()
        if generator := kwargs.get("generator"):
            kwargs = kwargs | {"generator": None}
        forms = _result_forms(func, args, kwargs)
        if changed := _changed(func, args, kwargs):
            results = changed[0] if len(changed) == 1 else tuple(changed)
        else:
            results = _mapped(lambda form: device.empty(*form), forms, _Form)
        if func.overloadpacket in _ALLOCATORS:
            return results
        outputs, run = list(tensors_in([results])), None
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if (device.values or not is_random) and self._computes(tensors, outputs):
            operands = _mapped(_operand, (args, kwargs))
            run = partial(_run, func, *operands, () if changed else _mapped(pointer_to, outputs))
            if is_random:
                run = partial(_seeded, run, int(torch.randint(2**62, (), generator=generator)))
        elif func.overloadpacket is aten.all and self._computes([], outputs):
            run = partial(pointer_to(results).fill_, True)  # What was skipped passes any test.
        device.submit(func.overloadpacket.__name__, run, tensors if changed else tensors + outputs)
        return results

    def _computes(self, inputs: list[Tensor], outputs: list[Tensor], *, always: bool = False) -> bool:
        """Without values, small tensors of integers are still computed, because they steer the program."""
        if not (self._device.values or always) and (
            any(tensor.dtype not in _BOOKKEEPING for tensor in outputs)
            or any(tensor.numel() > _MOST_BOOKKEEPING for tensor in inputs + outputs)
        ):
            return False
        for allocation in filter(None, map(allocation_of, outputs)):
            allocation.is_written = True
        return True

    def _run_now(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """The host needs the result, or at least its size."""
        self._device.wait(func.overloadpacket.__name__)
        results = func(*args, **kwargs)
        if _changed(func, args, kwargs):
            return results

        def on_device(result: Tensor) -> Tensor:
            copy = self._device.empty(*_Form.of(result))
            self._queue(aten.copy_.default, (copy, result), {}, [copy])
            return copy

        return _mapped(on_device, results)

    def _copy_across(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        """Between the host and the device. It is asynchronous only if it needs no new memory on the host."""
        device, is_upload = self._device, bool(allocation_of(target))
        host, own = (source, target) if is_upload else (target, source)
        if not own.is_contiguous() or host.dtype != own.dtype:
            # A kernel gathers or scatters it, by way of a contiguous tensor.
            device.submit("copy_", None, [own, device.empty([own.numel()], [1], own.dtype)])
        is_async = non_blocking and is_pinned(host) and host.is_contiguous() and host.numel() == own.numel()
        run, touched = None, {}
        is_packet = is_upload and own.dtype is torch.uint8 and own.dim() == 1  # Several arrays, sent together.
        if self._computes([source], [target], always=is_packet):
            run = partial(pointer_to(target).copy_, pointer_to(source))
            touched = {"uploads" if is_upload else "downloads": host} if is_async else {}
        elif not is_upload and not is_pinned(host):
            run = host.zero_
        device.submit("upload" if is_upload else "download", run, [own], **touched)
        if not is_async:
            device.wait("a blocking copy" if not non_blocking else "a copy with unpinned or scattered host memory")
        return target


@cache
def _is_view(func: OpOverload) -> bool:
    changes_form_alone = torch.Tag.inplace_view in func.tags or func.overloadpacket in _UNMARKED_VIEWS
    return changes_form_alone or (func.is_view and not _is_composite(func))


@cache
def _is_composite(func: OpOverload) -> bool:
    """Whether torch builds it from other operators, each of which is then an operation of its own."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def _needs_values(func: OpOverload, args: Any, kwargs: Any) -> bool:
    if func.overloadpacket in _INDEXERS:
        is_fill = len(args) > 2 and not args[2].dim() and not allocation_of(args[2])
        return not is_fill and any(index.dtype == torch.bool for index in tensors_in(args[1]))
    has_no_size = torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None
    return has_no_size or torch.Tag.data_dependent_output in func.tags


def _changed(func: OpOverload, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that it writes to."""
    return [args[place] if place < len(args) else kwargs[name] for place, name in _written_arguments(func)]


@cache
def _written_arguments(func: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(func._schema.arguments)
    return [(place, one.name) for place, one in arguments if one.alias_info and one.alias_info.is_write]


def _result_forms(func: OpOverload, args: Any, kwargs: Any) -> Any:
    """From torch's meta device, which also raises for arguments that do not fit. It is slow, so it is asked once."""
    key = func, _outline(args), *kwargs, _outline(kwargs.values()), torch.get_default_dtype()
    if (forms := _known_forms.get(key)) is None:
        args, kwargs = _mapped(_on_meta, (args, kwargs))
        if any(argument.name == "device" for argument in func._schema.arguments):
            kwargs["device"] = torch.device("meta")
        forms = _known_forms[key] = _mapped(_Form.of, func(*args, **kwargs))
    return forms


def _outline(values: Iterable[Any]) -> Hashable:
    """All that the form of a result can depend on."""
    outline: list[Hashable] = []
    for value in values:
        if isinstance(value, Tensor):
            outline += value.shape, value.stride(), value.dtype
        else:
            outline += type(value), _outline(value) if isinstance(value, (list, tuple)) else value
    return tuple(outline)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _operand(tensor: Tensor) -> Tensor:
    """What comes from the host is read at the launch."""
    return pointer_to(tensor) if allocation_of(tensor) else tensor.clone()


def _run(func: OpOverload, args: Any, kwargs: Any, outputs: tuple[Tensor, ...]) -> None:
    results = func(*args, **kwargs)
    for output, result in zip(outputs, tensors_in([results]), strict=False):
        output.copy_(result)


def _seeded(run: Any, seed: int) -> None:
    """The seed was drawn at the launch, so the numbers do not depend on when the operation runs."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        run()
