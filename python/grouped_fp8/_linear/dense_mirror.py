"""A padded buffer as a module's state shows it: contiguous, as safetensors needs, yet in step with the buffer."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .frozen_weight import FrozenWeight

_READ_NO_VALUES = {"__get__", "__len__", "dim", "element_size", "is_contiguous", "nelement", "numel", "size", "stride"}


class DenseMirror(FrozenWeight):
    """Each call on it, or on a view of it, first copies the buffer, and then writes back any change that it made.

    So it acts as the module's own memory, which is what loaders that fill `state_dict()` in place rely on.
    """

    _buffer: Tensor
    _whole: Tensor  # the buffer's contiguous copy
    _part: Tensor  # the ordinary view of `_whole` that this stands for

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        mirrors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, DenseMirror)]
        for mirror in () if function.__name__ in _READ_NO_VALUES else mirrors:
            mirror._whole.copy_(mirror._buffer)
        versions = [mirror._part._version for mirror in mirrors]
        args, kwargs = tree_map_only(DenseMirror, lambda mirror: mirror._part, (args, kwargs or {}))
        result = function(*args, **kwargs)
        for mirror, version in zip(mirrors, versions, strict=True):
            if mirror._part._version != version:
                with torch.inference_mode(mirror._buffer.is_inference()):
                    mirror._buffer.copy_(mirror._whole)
        if function is Tensor.numpy:
            result.flags.writeable = False  # we would not see such a write

        def mirrored(tensor: Tensor) -> Tensor:
            for mirror in mirrors:
                if tensor is mirror._part:
                    return mirror
                if torch._C._is_alias_of(tensor, mirror._whole):  # type: ignore[attr-defined]
                    return _mirror(mirror._buffer, mirror._whole, tensor)
            return tensor

        return tree_map_only(Tensor, mirrored, result) if isinstance(result, Tensor | tuple | list) else result

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For calls from C++, such as collectives, whose writes come too late or unseen."""
        if operator.namespace == "c10d" or operator._schema.is_mutable:
            raise RuntimeError(
                f"grouped_fp8: {operator} cannot take this entry of a frozen GroupedLinear's state, which mirrors a "
                "padded buffer; give it a clone(), and pass any result to load_state_dict"
            )
        return cls.__torch_function__(operator, types, args, kwargs)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """An ordinary copy, as the buffer itself would give."""
        return self.clone(memory_format=memory_format)

    def _ordinary(self) -> Tensor:
        return self.clone()


def _mirror(buffer: Tensor, whole: Tensor, part: Tensor) -> Tensor:
    with torch.inference_mode(False):
        if part.is_inference():  # it would not count its writes
            part = torch.empty(0, dtype=part.dtype, device=part.device).set_(
                part.untyped_storage(), part.storage_offset(), part.shape, part.stride()
            )
        mirror: Any = Tensor._make_subclass(DenseMirror, part)
    mirror._buffer, mirror._whole, mirror._part = buffer, whole, part
    return mirror


def as_contiguous(buffer: Tensor) -> Tensor:
    """The buffer itself, unless its rows are padded."""
    if buffer.is_contiguous() or buffer.is_meta or type(buffer) not in (FrozenWeight, Tensor):
        return buffer
    with torch.inference_mode(False):
        whole = buffer.clone(memory_format=torch.contiguous_format)
    return _mirror(torch.detach(buffer), whole, whole)
