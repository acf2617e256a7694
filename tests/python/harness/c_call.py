"""The C calls by ctypes, for what Python never asks of it: given outputs and workspace."""

import ctypes
import pathlib
from ctypes import byref, c_bool, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p, sizeof

import torch

import cattn
from harness.accuracy import GRADIENTS
from harness.cases import SEQUENCES
from harness.layouts import LAYOUTS, expect_untouched, poisoned, take

LIBRARY = ctypes.CDLL(str(next(pathlib.Path(cattn._native.__file__).parent.glob("libcattn.so*"))))
LIBRARY.cattn_last_error.restype = ctypes.c_char_p
DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3, torch.bool: 4, torch.uint8: 8}
CUDA, REFERENCE = 1, 2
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
        *fields(c_bool, "causal has_sequences has_scale has_query_position"),
        *fields(c_bool, "has_window_left has_window_right"),
        *fields(Tensor, "mask bias"),
        ("mask_summary", c_void_p),
        ("mask_summary_bytes", c_size_t),
        ("bias_summary", c_void_p),
        ("bias_summary_bytes", c_size_t),
        ("block_mask", Tensor),
        *fields(c_int64, "block_queries block_keys"),
        ("softcap", c_double),
        *fields(Tensor, "alibi sinks"),
        ("dropout", c_double),
        *fields(c_uint64, "dropout_seed dropout_offset"),
        *fields(c_void_p, "dropout_seed_at dropout_offset_at"),
    )


class TrainingProblem(Problem):
    """With the fields after those, up to the remainders."""

    _fields_ = (
        *fields(c_void_p, "q_starts k_starts"),
        *fields(c_bool, "has_cache invariant"),
        ("page_table", c_void_p),
        *fields(c_int64, "pages_per_sequence page_table_stride"),
        *fields(Tensor, "k_scale v_scale tree_mask q_scale"),
        ("scale_block", c_int64),
        *fields(c_int32, "wide_dtype cache_scale_block"),
        ("new_tokens", c_void_p),
        ("int64_arrays", c_uint64),
        *fields(Tensor, "out_remainder lse_remainder"),
    )


class Gradients(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *fields(Tensor, "dout dlse dq dk dv"),
        ("deterministic", c_bool),
        *fields(Tensor, "dbias dsinks"),
        ("longest_keys", c_int64),
    )


class Where(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *fields(c_int32, "backend device"),
        *fields(c_void_p, "stream workspace"),
        ("workspace_bytes", c_size_t),
    )


class Plan(ctypes.Structure):
    _fields_ = (*fields(c_size_t, "size workspace_bytes"), ("kernel", ctypes.c_char_p))


class Refused(RuntimeError):
    pass


def invoke(function, *arguments):
    passed = (byref(x) if isinstance(x, ctypes.Structure) else x for x in arguments)
    if status := function(*passed):
        raise Refused(f"{STATUSES[status]}: {LIBRARY.cattn_last_error().decode()}")


def view_of(tensor):
    if tensor is None:
        return Tensor()
    return Tensor(tensor.data_ptr(), DTYPES[tensor.dtype], 0, tuple(tensor.shape), tensor.stride())


def describe_problem(case, tensors, sequences, remainders=None):
    kind = TrainingProblem if remainders else Problem
    problem = kind(sizeof(kind), *map(view_of, tensors))
    for name, tensor in (remainders or {}).items():
        setattr(problem, name, view_of(tensor))
    problem.sequences = len(case.q_offsets) - 1 if case.packed else case.batch
    problem.has_sequences = True
    problem.causal, problem.chunk = case.causal, case.chunk or 0
    for name, array in sequences.items():
        setattr(problem, name, array.data_ptr())
    left, right = case.window or (None, None)
    flagged = {"window_left": left, "window_right": right}
    flagged |= {"scale": case.scale, "query_position": case.query_position}
    for name, value in flagged.items():
        setattr(problem, name, value or 0)
        setattr(problem, f"has_{name}", value is not None)
    for name, tensor in case.modifiers.items():
        setattr(problem, name, view_of(tensor))
    if "block_mask" in case.modifiers:
        problem.block_queries, problem.block_keys = case.block
    if case.dropout:
        problem.dropout_seed, problem.dropout_offset = case.dropout_seed
    problem.softcap, problem.dropout = case.softcap or 0, case.dropout
    return problem


class Guarded:
    """A call whose outputs and workspace are full of NaN, between guard bands.

    Its structs may be changed before `run`.
    """

    def __init__(self, name, case, tensors, outputs, *gradients, remainders=None):
        self.name, self.tensors, self.outputs = name, tensors, outputs
        self.remainders = remainders
        self.device, self.sequences = tensors[0].device, case.sequences()
        self.problem = describe_problem(case, tensors[:5], self.sequences, remainders)
        self.where = Where(sizeof(Where), REFERENCE if case.on_reference else 0)
        if self.device.type == "cuda":
            self.where.backend, self.where.device = CUDA, self.device.index
            self.where.stream = torch.cuda.current_stream().cuda_stream
        self.structs = (self.problem, *gradients, self.where)
        self.summaries = {}
        for modifier in filter(case.is_summarized, ("mask", "bias")):
            self.summarize(modifier)
        self.provide_workspace()

    def summarize(self, name):
        view, size = getattr(self.problem, name), c_size_t()
        invoke(LIBRARY.cattn_plan_summary, view, self.where, byref(size))
        summary = self.summaries[name] = poisoned((1, 1, 1, size.value), torch.int8, self.device)
        invoke(LIBRARY.cattn_summarize, view, c_void_p(summary.data_ptr()), size, self.where)
        setattr(self.problem, f"{name}_summary", summary.data_ptr())
        setattr(self.problem, f"{name}_summary_bytes", size)

    def provide_workspace(self):
        """Of the planned size, at a poorly aligned address."""
        plan = Plan(sizeof(Plan))
        invoke(getattr(LIBRARY, f"cattn_plan_{self.name}"), *self.structs, plan)
        self.kernel = (plan.kernel or b"no kernel").decode()
        shape = (1, 1, 1, (plan.workspace_bytes + 1) // 2)
        self.workspace = poisoned(shape, torch.float16, self.device, LAYOUTS["unaligned"])
        self.where.workspace = self.workspace.data_ptr()
        self.where.workspace_bytes = plan.workspace_bytes

    def run(self):
        invoke(getattr(LIBRARY, f"cattn_{self.name}"), *self.structs)

    def results(self):
        """Makes the call, and checks the guard bands."""
        self.run()
        take("the workspace", self.workspace)
        for name, summary in self.summaries.items():
            summary.copy_(take(f"the summary of the {name}", summary))
        return [take(name, view) for name, view in self.outputs.items()]

    def expect_nothing_written(self):
        for name, view in self.outputs.items():
            expect_untouched(name, view)


class Call(Guarded):
    def __init__(self, case, inputs, layout=LAYOUTS["dense"], for_training=False):
        batch, queries, heads, _ = case.out_shape
        self.inputs = inputs
        out = poisoned(case.out_shape, case.out_dtype or case.dtype, case.device, layout)
        lse = poisoned((batch, heads, queries, 1), torch.float32, case.device, layout)
        remainders = {}
        if for_training:
            remainders["lse_remainder"] = poisoned(lse.shape, lse.dtype, case.device, layout)
        if for_training and out.dtype != torch.float32:
            remainders["out_remainder"] = poisoned(out.shape, torch.uint8, case.device, layout)
        outputs = {"out": out, "lse": lse} | remainders
        super().__init__("forward", case, (*inputs, out, lse), outputs, remainders=remainders)

    def results(self):
        """out and lse, and for training the remainders by name."""
        out, lse, *rest = super().results()
        return out, lse[..., 0], *([dict(zip(self.remainders, rest, strict=True))] if rest else [])


class BackwardCall(Guarded):
    def __init__(self, case, tensors, layout=LAYOUTS["dense"], remainders=None):
        tensors = [x if x is None or x.dim() == 4 else x[..., None] for x in tensors]
        sources = dict(zip(GRADIENTS, tensors, strict=False)) | case.differentiated()
        outputs = {
            name: poisoned(x.shape, x.dtype, x.device, layout) for name, x in sources.items()
        }
        self.gradients = Gradients(
            sizeof(Gradients),
            *map(view_of, tensors[5:]),
            deterministic=case.deterministic,
            **{name: view_of(x) for name, x in outputs.items()},
        )
        super().__init__("backward", case, tensors, outputs, self.gradients, remainders=remainders)

    def results(self):
        named = zip(self.outputs, super().results(), strict=True)
        return [x.flatten() if name == "dsinks" else x for name, x in named]


def reverse(view, axis, itemsize):
    """Makes a view run backwards along an axis, which no torch tensor can."""
    view.data += (view.shape[axis] - 1) * view.stride[axis] * itemsize
    view.stride[axis] *= -1
