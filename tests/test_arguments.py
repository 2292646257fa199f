"""Bad arguments raise before any launch, and say what was wrong."""

import re

import pytest
import torch

import interfuse as fuse
from interfuse import RopeTable

x, vector, rows = torch.ones(2, 3, 8), torch.ones(8), torch.ones(4, 8)
q, table, index = torch.ones(2, 3, 4, 8), RopeTable.build(3, 8), torch.zeros(3, dtype=torch.long)
buffer = torch.ones(64)

CASES = {
    "x must be a tensor, got None": lambda: fuse.adaln(None),
    "x must be a tensor, got ndarray": lambda: fuse.adaln(x.numpy()),
    "scale must be a tensor, got float": lambda: fuse.adaln(x, 0.5),
    "x must be a dense tensor": lambda: fuse.adaln(x.to_sparse()),
    "x must have one of the dtypes bfloat16, float16, float32, got torch.float64": lambda: fuse.adaln(x.double()),
    "x must have at least one axis": lambda: fuse.adaln(torch.tensor(1.0)),
    "shift must be on cpu as x is, got meta": lambda: fuse.adaln(x, None, vector.to("meta")),
    "weight requires grad": lambda: fuse.adaln(x, weight=torch.nn.Parameter(vector)),
    "weight must have shape (8,) (the width of x), got (4, 8)": lambda: fuse.adaln(x, weight=rows),
    "norm must be one of 'layer', 'rms', None, got 'group'": lambda: fuse.adaln(x, norm="group"),
    "norm must be one of 'layer', 'rms', None, got []": lambda: fuse.adaln(x, norm=[]),
    "eps must be a number, got NoneType": lambda: fuse.adaln(x, eps=None),
    "eps must be zero or more, got -1": lambda: fuse.adaln(x, eps=-1),
    "scale must broadcast to (2, 3, 8) as rows is None, got (2, 8)": lambda: fuse.adaln(x, torch.ones(2, 8)),
    "branch must have shape (2, 3, 8) (that of x), got (8,)": lambda: fuse.gated_residual(x, vector),
    "branch must be a tensor, got None": lambda: fuse.residual_adaln(x, None),
    "there is no gate or scale or shift": lambda: fuse.adaln(x, rows=index),
    "with rows, x must be [S, D] or [B, S, D]": lambda: fuse.adaln(q, rows, rows=index),
    "with rows, scale must be [R, D] or [R, B, D]": lambda: fuse.adaln(x, torch.ones(4, 3, 8), rows=index),
    "shift must have 4 rows as scale does, got 2": lambda: fuse.adaln(x, rows, rows[:2], rows=index),
    "rows must have one of the dtypes int64": lambda: fuse.adaln(x, rows, rows=index.float()),
    "rows must have one entry per token, shape (3,) or (2, 3), got (2,)": lambda: fuse.adaln(x, rows, rows=index[:2]),
    "rows must be an integer tensor or a list of (start, stop, row)": lambda: fuse.adaln(x, rows, rows=[0, 1, 2]),
    "must hold integers, got float": lambda: fuse.adaln(x, rows, rows=[(0, 1.5, 0), (1.5, 3, 0)]),
    "expected one from 1, got 2:3": lambda: fuse.adaln(x, rows, rows=[(0, 1, 0), (2, 3, 0)]),
    "expected one from 2, got 1:3": lambda: fuse.adaln(x, rows, rows=[(0, 2, 0), (1, 3, 0)]),
    "must end at the last token, 3, got 4": lambda: fuse.adaln(x, rows, rows=[(0, 4, 0)]),
    "rows must lie in [0, 4), got -1 for tokens 0:3": lambda: fuse.adaln(x, rows, rows=[(0, 3, -1)]),
    "rows may hold 64 segments, got 65": lambda: fuse.adaln(x, rows, rows=[(0, 0, 0)] * 65),
    "out must be torch.float32 (2, 3, 8), got torch.float16 (2, 3, 8)": lambda: fuse.adaln(x, out=x.half()),
    "out must be a pair": lambda: fuse.residual_adaln(x, x, out=x),
    "out must not overlap itself": lambda: fuse.adaln(x, out=torch.ones(8).expand(2, 3, 8)),
    "out overlaps x; it must be separate memory, or exactly x": lambda: fuse.activation(buffer[:32], out=buffer[1:33]),
    "h_out overlaps scale": lambda: fuse.adaln(vector, buffer[:8], out=buffer[:8]),
    "h_out overlaps x_out": lambda: fuse.residual_adaln(vector, vector, out=(buffer[:8], buffer[:8])),
    "q_out overlaps k": lambda: fuse.rope(q.clone(), q, table, out=(q, None)),
    "out holds a tensor for k_out": lambda: fuse.rope(q, None, table, out=(None, q)),
    "table must be a RopeTable, got tuple": lambda: fuse.rope(q, q, (table.cos, table.sin)),
    "q must be [B, S, H, d], got (2, 3, 8)": lambda: fuse.rope(x, None, table),
    "k must have shape (2, 3, 4, 8) (the batch, length and head size of q)": lambda: fuse.rope(q, q[:1], table),
    "pairing must be one of": lambda: fuse.rope(q, q, table, pairing="neox"),
    "must have 1 to 4 pairs for heads of 8, got 8": lambda: fuse.rope(q, q, RopeTable(rows, rows)),
    "must have at least 3 rows, got 2": lambda: fuse.rope(q, q, RopeTable.build(2, 8)),
    "a [B, S, r/2] table needs a head axis": lambda: fuse.rope(q, q, RopeTable(*torch.ones(2, 2, 3, 4))),
    "could be [S, H, r/2] or [B, S, r/2]": lambda: fuse.rope(q[:, :, :3], None, RopeTable(*torch.ones(2, 1, 3, 4))),
    "(2, 3, 1) of k, got (1, 3, 4)": lambda: fuse.rope(q, q[:, :, :1], RopeTable(*torch.ones(2, 1, 3, 4, 4))),
    "positions must have one entry per token": lambda: fuse.rope(q, q, table, positions=index[:, None]),
    "there is no table": lambda: fuse.rms_rope(q, q, None, None, None, positions=index),
    "k_weight must have shape (32,) (all heads": lambda: fuse.rms_rope(q, q, table, None, vector, across_heads=True),
    "q may have 32768 channels in one head": lambda: fuse.rope(torch.ones(1, 1, 1, 40000), None, table),
    "cos must be [P, r/2] or broadcast": lambda: RopeTable(vector, vector),
    "sin must have shape (4, 8)": lambda: RopeTable(rows, rows[:2]),
    "cos_sin must have an even width, got 7": lambda: RopeTable.from_cache(rows[:, :7]),
    "table must have one of the dtypes complex64": lambda: RopeTable.from_complex(rows),
    "a 2x2 matrix per pair": lambda: RopeTable.from_matrices(q),
    "dim even": lambda: RopeTable.build(4, 7),
    "kind must be one of": lambda: fuse.activation(x, kind="relu"),
    "up must broadcast to x (2, 3, 8), or x to up, got (4, 8)": lambda: fuse.activation(x, rows),
    "weight must be [N, K] for x [..., K], got (8, 4) for (2, 3, 8)": lambda: fuse.linear(x, rows.T),
    "weight must have one of the dtypes float32, got torch.float16": lambda: fuse.linear(x, rows.half()),
    "even number of rows, got 3": lambda: fuse.linear(x, rows[:3], activation="swiglu"),
    "but residual is None": lambda: fuse.linear(x, rows, gate=vector[:4]),
    "the back end must be one of": lambda: fuse.use_backend("cuda").__enter__(),
}


@pytest.mark.parametrize("message", CASES)
def test_refused_by_name(message):
    for _ in range(2):
        with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=re.escape(message)):
            CASES[message]()
    assert (buffer == 1).all() and (q == 1).all()
