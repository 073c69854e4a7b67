"""Attention of one new token over a cache whose place and length are in device memory."""

from typing import Annotated

import torch
from torch import Tensor
from typing_extensions import Self

from fusenorm._base import checks
from fusenorm._dispatch.op import operation
from fusenorm._dispatch.operators import kernel
from fusenorm._dispatch.record import Call, Named, Result, Role

MOST_WIDTH = 256

_Strided = Annotated[Tensor, Role.WHOLE, "constant"]
_Dense = Annotated[_Strided, "contiguous"]


@kernel
class DecodeAttention(Call):
    name = "decode_attention"
    outputs = ("y",)

    q: _Strided
    k: _Strided | None
    v: _Strided | None
    table: _Dense
    position: _Dense
    starts: _Dense
    sinks: _Strided | None
    bias: _Dense | None
    cache_dtype: torch.dtype
    dtype: torch.dtype
    scale: float
    window: int  # 0 for none
    softcap: float | None

    @classmethod
    def of(cls, **arguments: object) -> Self:
        if arguments["window"] is not None:
            checks.size("window", arguments["window"])
        return super().of(**arguments | {"window": arguments["window"] or 0})

    def check(self) -> None:
        keys = self.q if self.k is None else self.k
        for name, heads in (("q", self.q), ("k", keys)):
            checks.tensor(name, heads)
            if heads.dim() != 3:
                raise checks.wrong_value(name, "shape [batch, heads, width]", list(heads.shape))
        (batch, query_heads, width), key_heads = self.q.shape, keys.shape[1]
        if width % 8 or not 0 < width <= MOST_WIDTH:
            expected = f"a width that is a multiple of 8 up to {MOST_WIDTH}"
            raise checks.wrong_value("q", expected, width)
        if not 0 < key_heads <= query_heads or query_heads % key_heads:
            raise checks.wrong_value("k", "a number of heads that divides q's", key_heads)
        device, int64 = self.q.device, (torch.int64,)
        if self.k is not None or self.v is not None:
            checks.tensor("k", self.k, shape=(batch, key_heads, width), device=device)
            checks.tensor("v", self.v, shape=(batch, key_heads, width), device=device)
        checks.tensor("table", self.table, dtypes=int64, shape=(4,), device=device)
        one = (1,) * self.position.dim() if isinstance(self.position, Tensor) else ()
        each = (batch,) if self.k is None else one
        checks.tensor("position", self.position, dtypes=int64, shape=each, device=device)
        checks.tensor("starts", self.starts, dtypes=int64, shape=(batch,), device=device)
        if self.sinks is not None:
            checks.tensor("sinks", self.sinks, shape=(query_heads,), device=device)
        if self.bias is not None:
            checks.tensor("bias", self.bias, dtypes=(torch.float32,), device=device)
            if self.bias.dim() != 2 or self.bias.shape[0] != query_heads or not self.bias.shape[1]:
                expected = "shape [query heads, distances]"
                raise checks.wrong_value("bias", expected, list(self.bias.shape))
        checks.float_dtype("cache_dtype", self.cache_dtype)
        checks.float_dtype("dtype", self.dtype)
        checks.number("scale", self.scale)
        if self.softcap is not None:
            checks.number("softcap", self.softcap, at_least=1e-30)

    def results(self) -> dict[str, Result]:
        return {"y": Result(Role.WHOLE, tuple(self.q.shape), self.dtype, differentiable=False)}

    def formula(self) -> Named:
        raise NotImplementedError(
            "decode_attention finds its cache by address, which plain PyTorch cannot do. It needs "
            "fusenorm's cuda or cpu back end."
        )


@operation(DecodeAttention)
def decode_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    table: Tensor,
    position: Tensor,
    starts: Tensor,
    *,
    cache_dtype: torch.dtype,
    dtype: torch.dtype,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Write the new token's key and value to the cache, and attend to the cache up to that token.

    The cache is no argument, so one CUDA graph serves it however it grows or moves. The caller must
    keep it alive. Only the slots that are attended to are read.

    Args:
        q: `[batch, query heads, width]`, in any float dtype and with any strides.
        k: `[batch, key heads, width]`, likewise. Consecutive query heads share a key head.
            With None the cache is only read, and has as many heads as q.
        v: Of k's shape, or None with it.
        table: Four int64: the keys' address, the values' address, the capacity, and the position
            that slot 0 holds. Keys and values are each contiguous
            `[batch, key heads, capacity, width]`, and start at a multiple of 16 bytes.
        position: One int64, the new token's position. Without k it is `[batch]`, each row's last
            position that is no padding.
        starts: `[batch]` in int64, each row's first position that is no padding.
        cache_dtype: The dtype of the cache.
        dtype: The dtype of the result. If it has 16 bits, a GPU may round q and the cached values
            to it, as autocast would.
        scale: The factor of each product of a query and a key.
        window: The most positions to attend to, the new one included.
        softcap: Each logit becomes `softcap * tanh(logit / softcap)`.
        sinks: `[query heads]`, one more logit in each softmax's denominator.
        bias: `[query heads, distances]` in float32, added to the logits after any cap. The last
            column is for `position`, the one before it for the position before, and the first for
            all that are further back too.

    Returns:
        A contiguous tensor of q's shape. A row that starts after `position` is zero. If the cache
        has no slot for `position`, or an address is null or misaligned, all rows are NaN and the
        cache is not touched.
    """
