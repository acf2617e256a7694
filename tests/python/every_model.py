"""Holds every model type of transformers to the rule in harness/model_checks.py.

Each runs in a fork of this process, under limits. The reports are kept in a file, and a later run
takes only the types that are missing there or failed, unless some are named.
"""

import argparse
import collections
import gc
import json
import multiprocessing
import resource
import signal
import sys
import time
from pathlib import Path

import psutil
import torch

from harness.any_model import model_types
from harness.model_checks import examine, failures
from harness.models import transformers

SECONDS, BYTES = 15, 3 << 30  # of processor time, and of memory beyond this process's


def _examine_within_limits(model_type, pipe):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES,) * 2)
    pipe.send(examine(model_type) | {"seconds": round(time.process_time(), 1)})


def examine_apart(model_type):
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe()
    child = forking.Process(target=_examine_within_limits, args=(model_type, theirs))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        child.join()
        if child.exitcode == -signal.SIGXCPU:
            return {"untested": f"it takes more than {SECONDS} s"}
        return {"verdicts": {"process": f"FAILED: it ended with {child.exitcode}"}}
    finally:
        child.join()


def outcome(report):
    verdicts = report.get("verdicts", {}).values()
    if failures(report):
        return "failed"
    if "refused" in verdicts and not report.get("calls"):
        return "refused"
    if "untested" in report:
        return "untested"
    return "runs on cattn" if report["calls"] else "runs without cattn"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the reports are kept")
    parser.add_argument("types", nargs="*", help="such as llama or t5")
    arguments = parser.parse_args()
    if unknown := set(arguments.types) - set(model_types()):
        parser.error(f"transformers lists no {', '.join(unknown)}")
    path = arguments.folder / f"every-model-{transformers.__version__}.jsonl"
    path.touch()
    reports = dict(json.loads(line) for line in path.read_text().splitlines())
    due = [x for x in model_types() if x not in reports or failures(reports[x])]

    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    examine("llama")  # so that the forks find all the common code imported
    gc.disable()  # or each fork would copy every page that the collector marks
    for model_type in arguments.types or due:
        reports[model_type] = report = examine_apart(model_type)
        with path.open("a") as file:
            print(json.dumps([model_type, report]), file=file)
        print(f"{model_type}: {outcome(report)}", flush=True)
        for name, verdict in failures(report).items():
            print(f"    {name}: {verdict}", flush=True)

    by_outcome = collections.defaultdict(list)
    for model_type in arguments.types or model_types():
        by_outcome[outcome(reports[model_type])].append(model_type)
    for name, types in sorted(by_outcome.items()):
        print(f"\n{len(types)} {name}: {' '.join(types)}")
    return "failed" in by_outcome


if __name__ == "__main__":
    sys.exit(main())
