"""`python -m bench.traffic` from Nsight Compute's CSV to its files."""

import csv
import io

import pytest

from bench.cases import square
from bench.results import Entry, save
from bench.traffic import nsight
from bench.traffic.__main__ import main
from bench.traffic.record import Launch, Sample, Traffic, load
from bench.traffic.report import verdict

COLUMNS = [
    "ID",
    "Process ID",
    "thread Domain:Push/Pop_Range:PL_Type:PL_Value:CLR_Type:Color:Msg_Type:Msg",
    "Id:Domain:Start/Stop_Range:PL_Type:PL_Value:CLR_Type:Color:Msg_Type:Msg",
    "Kernel Name",
    "Block Size",
    "dram__bytes_read.sum",
    "dram__bytes_write.sum",
]
MINIMUM = 2**29  # bytes of Q, K, V and output in each case below


def ncu_log(launches, unit="byte"):
    """In the form of `ncu --csv --page raw --nvtx`."""
    log = io.StringIO()
    log.write("==PROF== Connected to process 7 (python)\n==PROF== Disconnected from process 7\n")
    writer = csv.writer(log, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows([COLUMNS, [""] * 6 + [unit] * 2])
    for index, (label, kernel, read, written) in enumerate(launches):
        ranges = f'7  "<default domain>:{label}:none:none:none:none:none:none" '
        writer.writerow([index, 7, ranges, "", kernel, "(384, 1, 1)", read, written])
    return log.getvalue()


def traffic_of(*labels):
    case = square(32, 1024, 16, 128, False)
    samples = [Sample(label, "cattn", case, Entry(), [128, 128]) for label in labels]
    return Traffic({"device": "a GPU"}, MINIMUM // 8, samples)


def test_launches_go_to_the_range_that_they_ran_in():
    traffic = traffic_of("a_1", "a_16")
    launches = [
        ("a_1", "void softmax<float, 8>(T1 *, int)", "17,179,869,184", "4096"),
        ("a_1", "gemm", "10", "20"),
        ("a_16", "forward", "300", "0"),
    ]
    nsight.attach_counts(traffic, ncu_log(launches))
    assert [sample.launches for sample in traffic.samples] == [
        [Launch("void softmax<float, 8>(T1 *, int)", 2**34, 4096), Launch("gemm", 10, 20)],
        [Launch("forward", 300, 0)],
    ]
    assert traffic.samples[0].moved == 2**34 + 4126


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM\n", "ERR_NVGPUCTRPERM"),
        (ncu_log([("other", "gemm", 1, 1)]), "no kernel in the NVTX range ours"),
        (ncu_log([("ours", "gemm", 1, 1)], unit="Mbyte"), "Mbyte"),
        (ncu_log([("ours", "gemm", "n/a", 1)]), "n/a"),
    ],
)
def test_a_missing_count_is_an_error_and_never_zero(log, message):
    with pytest.raises(ValueError, match=message):
        nsight.attach_counts(traffic_of("ours"), log)


@pytest.mark.parametrize(("ratio", "ending"), [(1.25, "met."), (1.45, "MISSED.")])
def test_the_verdict_allows_for_writes_left_in_the_cache(ratio, ending):
    traffic = traffic_of("ours")
    traffic.samples[0].launches = [Launch("forward", round(ratio * MINIMUM), 0)]
    assert f"moves {ratio}x" in verdict(traffic)
    assert verdict(traffic).endswith(ending)


def test_a_wrong_result_gets_no_verdict():
    traffic = traffic_of("ours")
    traffic.samples[0].entry = Entry("wrong", "9 times the allowed error")
    assert verdict(traffic).startswith("No verdict")


def test_a_run_is_drawn_from_its_saved_files(tmp_path):
    traffic, launches = traffic_of(), []
    for causal in (False, True):
        for length in (1024, 16384):
            case = square(32768 // length, length, 16, 128, causal)
            for name, moved in (("standard", MINIMUM * length // 128), ("cattn", MINIMUM)):
                label = f"{name}_{causal}_{length}"
                entry = Entry(extra_bytes=moved - MINIMUM)
                traffic.samples.append(Sample(label, name, case, entry, [128, 128]))
                launches.append((label, "kernel", moved * 3 // 4, moved // 4))
    save(traffic, tmp_path / "traffic.json")
    (tmp_path / "traffic.csv").write_text(ncu_log(launches))

    assert main(["--redraw", str(tmp_path / "traffic.json"), "--out", str(tmp_path)]) == 0
    assert (tmp_path / "traffic.png").read_bytes().startswith(b"\x89PNG")
    standard, ours, _, _, _, causal, *_ = load(tmp_path / "traffic.json").samples
    assert ours.moved == MINIMUM
    assert standard.modelled == {"standard": MINIMUM + 3 * 32 * 16 * 1024**2 * 2}
    # K and V are half of the minimum. 8 tiles of queries read them, or on average 4.5 if causal.
    cached = MINIMUM + 32768 * 16 * 4
    assert ours.modelled == {"tiled_cached": cached, "tiled": cached + 7 * MINIMUM // 2}
    assert causal.modelled == {"tiled_cached": cached, "tiled": cached + 7 * MINIMUM // 4}
    table = (tmp_path / "traffic.md").read_text()
    assert "| 2 x 16384, 16 heads, d128, full | cattn | 1 | 201.3 | 67.1 | 268.4 | 1.00 |" in table
