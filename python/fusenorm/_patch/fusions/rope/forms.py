"""The ways in which model code spells RoPE, and the probe that tells which one a function is."""

import contextlib
import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._ops.rope.functions import qk_norm_rope, rope, rope_into
from fusenorm._patch.analysis.mismatch import Mismatch
from fusenorm._patch.probing import samples
from fusenorm._patch.probing.watch import Probe

_RANKS = ((4, 3), (3, 2), (4, 2), (4, 4))  # of the heads, and of the tables
_WIDTH = 16
OPERATORS = "complex conj _conj roll repeat_interleave"


@dataclasses.dataclass(frozen=True)
class Form:
    """How a function's arguments map to the kernel's."""

    heads_first: bool  # [batch, heads, tokens, width]
    # "whole"; or each angle once: "half", "complex", or of a whole one the "first half" or
    # "alternate" columns.
    tables: str
    sin_first: bool
    interleaved: bool
    regroups: bool  # reads neighbours as pairs, and writes halves
    clockwise: bool
    partial: bool = False  # whether the heads may be wider than the tables
    cuts: bool = False  # whether it takes the first rows of a longer table
    dtypes: Any = None  # of the result, by those of the heads and the tables

    def cos_and_sin(self, tables: Any) -> tuple[Tensor, Tensor]:
        if self.tables == "complex":
            tables = torch.view_as_real(tables[0]).unbind(-1)
        cos, sin = tables[::-1] if self.sin_first else tables
        if self.tables == "alternate":
            cos, sin = cos[..., ::2], sin[..., 1::2]
        if self.tables != "whole" or cos.dim() == 4:
            cos, sin = self._whole(cos), self._whole(sin)
        return cos, -sin if self.clockwise else sin

    def _whole(self, table: Tensor) -> Tensor:
        table = table.squeeze(1 if self.heads_first else 2) if table.dim() == 4 else table
        if self.tables == "whole":
            return table
        half = table[..., : table.shape[-1] // 2] if self.tables == "first half" else table
        return torch.stack([half, half], -1 if self.interleaved else -2).flatten(-2)

    def apply(
        self, q: Tensor, k: Any, cos: Tensor, sin: Tensor, norms: Any = None, out: Any = None
    ) -> Any:
        """For heads that are [..., heads, width]. Without k, there is one result, maybe `out`."""
        alone = k is None
        if alone:
            k = q[..., :0, :].detach()
        if self.regroups:
            q, k = (x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in (q, k))
        if out is not None and not self.heads_first:
            weight, formula = (
                (norms[0].weight, norms[0].formula[1:]) if norms else (None, (0.0, 0.0, False))
            )
            q, k = rope_into(
                q, k, weight, cos, sin, int(bool(norms)), self.interleaved, *formula, out
            )  # type: ignore[call-arg]
        elif norms is None:
            q, k = rope(q, k, cos, sin, interleaved=self.interleaved)
        else:
            _, eps, offset, early = norms[0].formula
            q, k = qk_norm_rope(
                q,
                k,
                norms[0].weight,
                None if alone else norms[1].weight,
                cos,
                sin,
                eps,
                interleaved=self.interleaved,
                weight_offset=offset,
                round_before_weight=early,
            )
        if self.heads_first:
            return (q.transpose(1, 2),) if alone else (q.transpose(1, 2), k.transpose(1, 2))
        return (q,) if alone else (q, k)


def forms_of(probe: Probe, function: Any, heads: int, tables: int) -> dict[tuple[int, int], Form]:
    """For a function of so many tensors of heads and then of tables: by their ranks."""
    prober = _Prober(probe, function, heads, tables)
    return {ranks: form for ranks in _RANKS if (form := prober.form(*ranks))}


@dataclasses.dataclass(frozen=True)
class _Prober:
    probe: Probe
    function: Any
    heads: int
    tables: int

    def form(self, rank: int, table_rank: int) -> Form | None:
        kinds = {1: ["complex"], 2: ["whole", "first half", "half", "alternate"]}.get(
            self.tables, []
        )
        both = (False, True)
        for heads_first, kind in itertools.product(both[: rank - 2], kinds):
            pairings = ((False, False), (True, False), (False, True))
            forms = [
                Form(heads_first, kind, sin_first, *pairing, clockwise)
                for sin_first, pairing, clockwise in itertools.product(both, pairings, both)
            ]
            if found := self._agreeing(forms, *self._arguments(forms[0], rank, table_rank)):
                return self._completed(found[0], rank, table_rank)
        return None

    def _completed(self, form: Form, rank: int, table_rank: int) -> Form | None:
        wider = self._arguments(form, rank, table_rank, width=_WIDTH + 8)
        partial = self._agreeing([form], *wider) is not None
        if not partial and self._result(form, *wider) is not None:
            return None  # it rotates another part of a wider head
        heads, tables = self._arguments(form, rank, table_rank)
        given = [x.transpose(1, 2) if form.heads_first else x for x in heads]

        def ours(*tensors: Tensor) -> Any:
            own = [x.transpose(1, 2) if form.heads_first else x for x in tensors[: self.heads]]
            k = own[1] if self.heads == 2 else None
            return form.apply(own[0], k, *form.cos_and_sin(tensors[self.heads :]))

        if not self.probe.has_gradients_of(ours, self.function, *given, *tables):
            return None
        dtypes = {}
        for x, table in itertools.product(FLOAT_DTYPES, repeat=2):
            if found := self._agreeing([form], *self._arguments(form, rank, table_rank, x, table)):
                dtypes[x, torch.complex64 if form.tables == "complex" else table] = found[1]
        longer = self._result(form, heads, [torch.cat([table, -table]) for table in tables])
        cuts = table_rank == 2 and samples.agree(longer, self._result(form, heads, tables))
        return dataclasses.replace(form, partial=partial, cuts=cuts, dtypes=dtypes)

    def _arguments(
        self,
        form: Form,
        rank: int,
        table_rank: int,
        dtype: torch.dtype = torch.float32,
        table_dtype: torch.dtype = torch.float32,
        width: int = _WIDTH,
    ) -> tuple[list[Tensor], list[Tensor]]:
        heads = [samples.rows(n, (size, width), dtype) for n, size in (("q", 6), ("k", 2))]
        shape = (*samples.TOKENS, _WIDTH // 2 if form.tables in ("half", "complex") else _WIDTH)
        tables = [samples.random(name, shape).sin().to(table_dtype) for name in ("cos", "sin")]
        if form.tables == "complex":
            tables = [torch.complex(*(table.float() for table in tables))]
        axis = 1 if form.heads_first else 2
        tables = [{2: t[0], 3: t, 4: t.unsqueeze(axis)}[table_rank] for t in tables]
        return [x if rank == 4 else x[0] for x in heads[: self.heads]], tables

    def _result(self, form: Form, heads: list[Tensor], tables: list[Tensor]) -> Any:
        given = [x.transpose(1, 2) if form.heads_first else x for x in heads]
        with contextlib.suppress(Mismatch):
            result = self.probe.run(self.function, *[x.clone() for x in (*given, *tables)])
            return result if self.heads == 2 else (result,)
        return None

    def _agreeing(
        self, forms: list[Form], heads: list[Tensor], tables: list[Tensor]
    ) -> tuple[Form, torch.dtype] | None:
        """The first of these forms, which take the same arguments, and the result's dtype."""
        expected = self._result(forms[0], heads, tables)
        dtype: Any = getattr(expected[0], "dtype", None) if type(expected) is tuple else None
        for form in forms if dtype in FLOAT_DTYPES else ():
            q, k = (*(x.to(dtype) for x in heads), None)[:2]
            got = form.apply(q, k, *form.cos_and_sin(tables))  # type: ignore[arg-type]
            if samples.agree(got, expected, heads[0].dtype, tables[0].real.dtype):
                return form, dtype
        return None
