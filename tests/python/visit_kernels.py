"""Usage: visit_kernels.py PROCESSES [PATTERN]

Runs each attention kernel of the GPU, or those whose names match, on one small problem: a few tiles
for each of two thread blocks, at the kernel's full width and with its features. Nothing is judged.

That is for compute-sanitizer to watch. It also serves a build without cubins for this GPU, whose
PTX the driver compiles and keeps on disk: otherwise each of the tests' workers would do so.
"""

import multiprocessing
import multiprocessing.connection
import os
import re
import sys

import torch

import cattn

QUERIES, KEYS, PAGE = 200, 344, 16


def draw(dtype, *shape):
    return torch.randn(shape).to(dtype).cuda()


def modifiers_of(kernel, queries=QUERIES, keys=KEYS):
    mask, bias = (torch.rand(queries, keys) < 0.5).cuda(), draw(kernel.case.dtype, queries, keys)
    return {
        "masked": {"mask": mask},
        "capped": {"softcap": 5.0},
        "biased": {"bias": bias},
        "biased32": {"bias": bias.float()},
        "modified": {"mask": mask, "bias": bias, "softcap": 5.0, "dropout": 0.1, "seed": 1},
    }.get(kernel.score, {})


def statistics_of(kernel):
    if kernel.part == "weigh":
        return {"return_key_totals": True, "return_weights": [0, -1]}
    return {"return_row_max": kernel.gives_row_max}


def attend(kernel):
    queries, keys = (41, 56) if kernel.part.startswith("short") else (QUERIES, KEYS)
    case, options = kernel.case, {"causal": True, **modifiers_of(kernel, queries, keys)}
    q, dout = (draw(case.dtype, 1, queries, 2, dim) for dim in (case.dim, case.value_dim))
    k, v = (draw(case.dtype, 1, keys, 1, dim) for dim in (case.dim, case.value_dim))
    if kernel.is_backward:
        lse = torch.full((1, 2, queries), 6.0).cuda()
        cattn.attention_backward(dout, q, k, v, dout, lse, **options)
    elif kernel.part == "jvp":
        cattn.attention_jvp(q, k, v, tq=q, tk=k, tv=v, tbias=options.get("bias"), **options)
    elif "fp8" in kernel.features:
        for block in (1, None):
            cattn.attention(*cattn.quantize(q, k, v, rotate=True, block=block), **options)
    else:
        cattn.attention(q, k, v, return_lse=True, **options, **statistics_of(kernel))


def serve(kernel, in_blocks=False):
    case, is_fp8, pages = kernel.case, "fp8" in kernel.features, -(-KEYS // PAGE)
    q = draw(case.dtype, 1, 3 if kernel.part == "decode" else QUERIES, 2, case.dim)
    stored = torch.float8_e4m3fn if "dequant" in kernel.features else case.dtype
    k, v = (draw(stored, pages, PAGE, 1, case.dim) for _ in "kv")
    v = v if case.value_dim == case.dim else k[..., : case.value_dim]
    if in_blocks:
        scale = torch.ones(pages, 1, PAGE).cuda()
        k, v = (cattn.Quantized(x.to(torch.float8_e4m3fn), scale, block=1) for x in (k, v))
    lengths, table = (x.int().cuda() for x in (torch.tensor([KEYS]), torch.randperm(pages)[None]))
    options = {x: y for x, y in modifiers_of(kernel).items() if x not in ("dropout", "seed")}
    options = {x: y[-q.shape[1] :] if x in ("mask", "bias") else y for x, y in options.items()}
    q = cattn.quantize(q) if is_fp8 else q
    cattn.cache_attention(q, k, v, lengths, page_table=table, **options, **statistics_of(kernel))


def visit(name):
    """Says whether this GPU has the kernel."""
    from harness.kernels import Kernel  # opens the driver, so after the fork

    os.environ["CATTN_CUDA_KERNEL"] = name
    cattn.set_spare_multiprocessors(torch.cuda.get_device_properties(0).multi_processor_count - 2)
    kernel = Kernel.named(name)
    try:
        (serve if kernel.takes_only_caches else attend)(kernel)
        if kernel.takes_fp8_caches:
            serve(kernel, in_blocks=True)
    except NotImplementedError as error:
        if "cannot run" in str(error):
            return False
        raise
    torch.cuda.synchronize()
    print(name, flush=True)
    return True


def visit_all(names, processes):
    """Counts the kernels visited and the processes lost. A sanitizer's report may end a process,
    and then a new one goes on with the next kernel."""
    forking = multiprocessing.get_context("fork")
    taken, visited, lost = forking.Value("i"), forking.Value("i"), 0

    def add(counter, count):
        with counter.get_lock():
            counter.value += count
            return counter.value

    def work():
        while (number := add(taken, 1)) <= len(names):
            add(visited, visit(names[number - 1]))

    running = {}
    while running or taken.value < len(names):
        while len(running) < processes and taken.value < len(names):
            process = forking.Process(target=work)
            process.start()
            running[process.sentinel] = process
        for sentinel in multiprocessing.connection.wait(running) if running else ():
            process = running.pop(sentinel)
            process.join()
            lost += process.exitcode != 0
    return visited.value, lost


if __name__ == "__main__":
    processes, pattern = int(sys.argv[1]), "".join(sys.argv[2:])
    names = [name for name in cattn.kernels("cuda") if re.search(pattern, name)]
    visited, lost = visit_all(names, processes)
    print(f"{visited} of {len(names)} kernels visited, and {lost} failed")
    sys.exit(visited == 0 or lost > 0)
