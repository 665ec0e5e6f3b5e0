"""`InputSpec`: what a product does to the input of a weight."""

from __future__ import annotations

from typing import Any, NamedTuple

from jaxquant._types.formats import Codebook, FloatFormat
from jaxquant._types.scheme import Scheme

# As `activations=` takes it. A name is kept as a name, since its groups depend on the product.
ActivationSetting = Scheme | str | FloatFormat | Codebook


class InputSpec(NamedTuple):
    """The steps between a weight's input and its stored codes, whose last axis is the columns.

    A weight is permuted or rotated, never both. The arrays have the rank of the codes and are
    leaves of the `QArray`, so tree utilities may put anything in them, None included. Only the
    static fields say which steps there are.
    """

    # How the input is quantized, after any rotation.
    activations: ActivationSetting | None = None
    # Unless this is 0, the codes hold `(W * smoothing) @ H`, to multiply `(x / smoothing) @ H`.
    # H is orthonormal, with Hadamard matrices of this size on its diagonal.
    rotation_block: int = 0
    # Whether stored column j is the weight's column `sources[..., j]`, as in GPTQ's act-order.
    permuted: bool = False

    sources: Any = None
    # The static range of the input. Without it, each call calibrates its own.
    low: Any = None
    high: Any = None
    smoothing: Any = None

    @property
    def is_plain(self) -> bool:
        """Whether the input is left alone."""
        return self.activations is None and not self.transform

    @property
    def rotated(self) -> bool:
        return self.rotation_block > 0

    @property
    def transform(self) -> str:
        """How the stored columns differ from the weight's, for messages. Empty if they do not."""
        if self.permuted:
            return "stored in another order"
        return "smoothed and rotated" if self.rotated else ""

    @property
    def per_column(self) -> Any:
        """The leaf of the transform."""
        return self.sources if self.permuted else self.smoothing

    @property
    def static(self) -> tuple[Any, ...]:
        """The fields that belong to the pytree's type."""
        return self[:3]

    def leaves(self) -> dict[str, Any]:
        """The arrays of the steps that there are, under the keys that checkpoints store."""
        leaves = {"sources": self.sources} if self.permuted else {}
        if self.activations is not None:
            leaves |= {"input_low": self.low, "input_high": self.high}
        if self.rotated:
            leaves["smoothing"] = self.smoothing
        return leaves

    @classmethod
    def from_leaves(cls, static: tuple[Any, ...], leaves: dict[str, Any]) -> InputSpec:
        keys = "sources", "input_low", "input_high", "smoothing"
        return cls(*static, *map(leaves.get, keys))

    def described(self) -> list[str]:
        """The steps, as a `QArray`'s repr lists them."""
        kind = "activations" if self.low is None else "static activations"
        steps = {
            "permuted": self.permuted,
            f"{kind}={self.activations!r}": self.activations is not None,
            "rotated": self.rotated,
        }
        return [step for step, is_taken in steps.items() if is_taken]
