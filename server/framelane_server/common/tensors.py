"""The names, types and shapes of tensors."""

from __future__ import annotations

from typing import NamedTuple

from framelane_server.common.errors import InvalidInputError, quote_text

Shape = tuple[int, ...]

_MAX_DIMENSION = 2**31 - 1


class TensorSpec(NamedTuple):
    """An input or output of a network or task."""

    name: str
    dtype: str  # NumPy's name for it.
    shape: Shape  # With the batch dimension, if there is one. A dynamic dimension is -1.

    def validate_input(self, dtype: str, shape: Shape) -> None:
        """Raises `InvalidInputError` unless a caller's tensor matches this spec."""
        if dtype != self.dtype:
            raise InvalidInputError(
                f"the input {self.name} is {self.dtype}, not {quote_text(dtype)}"
            )
        if len(shape) != len(self.shape) or not all(
            0 <= size <= _MAX_DIMENSION and expected in (-1, size)
            for size, expected in zip(shape, self.shape, strict=True)
        ):
            raise InvalidInputError(
                f"the input {self.name} has the shape {list(self.shape)}, not {list(shape[:16])}"
            )


class Signature(NamedTuple):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


def format_tensor_specs(*specs: TensorSpec) -> str:
    """Formats `specs` for a message, as in `image (float32[?, 3, 224, 224])`."""
    formatted = (
        f"{name} ({dtype}[{', '.join('?' if size < 0 else str(size) for size in shape)}])"
        for name, dtype, shape in specs
    )
    return ", ".join(formatted) or "none"
