"""cattn_forward by ctypes, for what Python never asks of it: given outputs and workspace."""

import ctypes
import pathlib
from ctypes import byref, c_bool, c_double, c_int32, c_int64, c_size_t, c_void_p, sizeof

import torch

import cattn
from harness.cases import SEQUENCES
from harness.layouts import LAYOUTS, expect_untouched, poisoned, take

LIBRARY = ctypes.CDLL(str(next(pathlib.Path(cattn._native.__file__).parent.glob("libcattn.so*"))))
LIBRARY.cattn_last_error.restype = ctypes.c_char_p
DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}
STATUSES = ["ok", "invalid", "unsupported", "workspace too small", "device error", "out of memory"]


def fields(kind, names):
    return [(name, kind) for name in names.split()]


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *fields(c_int32, "dtype reserved"),
        *fields(c_int64 * 4, "shape stride"),
    )


class Problem(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *fields(Tensor, "q k v out lse"),
        ("sequences", c_int64),
        *fields(c_void_p, " ".join(SEQUENCES)),
        ("scale", c_double),
        *fields(c_int64, "query_position window_left window_right chunk"),
        *fields(c_bool, "causal has_scale has_query_position has_window_left has_window_right"),
    )


class Where(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *fields(c_int32, "backend device"),
        *fields(c_void_p, "stream workspace"),
        ("workspace_bytes", c_size_t),
    )


class Plan(ctypes.Structure):
    _fields_ = fields(c_size_t, "size workspace_bytes")


class Refused(RuntimeError):
    pass


def invoke(function, *structs):
    if status := function(*map(byref, structs)):
        raise Refused(f"{STATUSES[status]}: {LIBRARY.cattn_last_error().decode()}")


def view_of(tensor):
    return Tensor(tensor.data_ptr(), DTYPES[tensor.dtype], 0, tuple(tensor.shape), tensor.stride())


class Call:
    """A call whose outputs and workspace are full of NaN, between guard bands.

    `problem` and `where` may be changed before `forward`.
    """

    def __init__(self, case, inputs, layout=LAYOUTS["dense"]):
        batch, queries, heads, _ = case.out_shape
        self.device, self.inputs, self.sequences = case.device, inputs, case.sequences()
        self.out = poisoned(case.out_shape, case.out_dtype or case.dtype, case.device, layout)
        self.lse = poisoned((batch, heads, queries, 1), torch.float32, case.device, layout)
        self.problem = Problem(sizeof(Problem), *map(view_of, (*inputs, self.out, self.lse)))
        self.problem.sequences = len(case.q_offsets) - 1 if case.packed else batch
        self.problem.causal, self.problem.chunk = case.causal, case.chunk or 0
        for name, array in self.sequences.items():
            setattr(self.problem, name, array.data_ptr())
        left, right = case.window or (None, None)
        flagged = {"window_left": left, "window_right": right}
        flagged |= {"scale": case.scale, "query_position": case.query_position}
        for name, value in flagged.items():
            setattr(self.problem, name, value or 0)
            setattr(self.problem, f"has_{name}", value is not None)
        self.where = Where(sizeof(Where))
        if self.out.is_cuda:
            self.where.backend, self.where.device = 1, self.out.device.index
            self.where.stream = torch.cuda.current_stream().cuda_stream
        self.provide_workspace()

    def provide_workspace(self):
        """Of the planned size, at a poorly aligned address."""
        plan = Plan(sizeof(Plan))
        invoke(LIBRARY.cattn_plan_forward, self.problem, self.where, plan)
        shape = (1, 1, 1, (plan.workspace_bytes + 1) // 2)
        self.workspace = poisoned(shape, torch.float16, self.device, LAYOUTS["unaligned"])
        self.where.workspace = self.workspace.data_ptr()
        self.where.workspace_bytes = plan.workspace_bytes

    def forward(self):
        invoke(LIBRARY.cattn_forward, self.problem, self.where)

    def results(self):
        """Makes the call, and checks the guard bands."""
        self.forward()
        take("the workspace", self.workspace)
        return take("out", self.out), take("lse", self.lse)[..., 0]

    def expect_nothing_written(self):
        expect_untouched("out", self.out)
        expect_untouched("lse", self.lse)
