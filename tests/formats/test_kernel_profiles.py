import io
import json

import pytest
from formats.samples import NSYS_STATS, ROCPROF_COUNTERS, recorded
from msgspec.structs import replace
from pytest import approx

from ridgeline import RidgelineError, analyze
from ridgeline.render.terminal import print_report


def ncu(*metrics, name="my_kernel"):
    rows = [("Duration", "usecond", "100"), *metrics]
    header = '"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"\n'
    return header + "".join('"0","{}","{}","{}","{}"\n'.format(name, *row) for row in rows)


@pytest.mark.parametrize("page", ["raw", "details"])
def test_known_kernels_on_an_h200(analyzed, page):
    report = analyzed(recorded(f"ncu_{page}.csv.gz"), gpu="H200" if page == "details" else None)
    fp32, bf16, add = report.ops
    assert (fp32.flops, bf16.flops) == approx((2 * 4096**3,) * 2, rel=0.005)
    assert add.flops == approx(2 * 4096**2, rel=0.005)  # compiled to a multiply-add
    assert 0.8 * 8 * 4096**2 < add.bytes < 8 * 4096**2  # the cache keeps the last writes
    assert [(op.unit, op.bound) for op in report.ops] == [
        ("fp32", "compute"),
        ("bf16", "compute"),
        ("fp32", "memory"),
    ]
    assert bf16.efficiency == approx(2 * 4096**3 / 157.664e-6 / 989.5e12, rel=0.005)
    assert report.counters[1].l2.achieved_bytes_per_s == approx(5.566e12, rel=0.005)
    assert report.counters[2].occupancy == approx(0.8212, abs=1e-4)
    assert [each.id for each in report.findings] == ["fp32_matmuls"]
    assert report.devices[0].idle_s is report.breakdown.input_s is report.breakdown.host_s is None


def test_uncounted_tensor_work_is_not_taken_for_none(analyzed):
    counted = [
        ("smsp__sass_thread_inst_executed_op_ffma_pred_on.sum", "inst", "10"),
        ("dram__bytes.sum", "Mbyte", "3"),
        ("Compute (SM) Throughput", "%", "85.00"),
    ]
    tensor = ("sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed", "%")
    (op,) = analyzed(ncu(*counted, (*tensor, "80")), gpu="H200").ops
    assert (op.flops, op.bytes, op.bound, op.efficiency) == (None, 3e6, "compute", approx(0.85))
    assert analyzed(ncu(*counted, (*tensor, "0"))).ops[0].flops == 20


@pytest.mark.parametrize(
    ("metric", "found"),
    [
        (("Waves Per SM", "", "0.25"), "small_grid"),
        (("Theoretical Occupancy", "%", "12.50"), "low_occupancy"),
        (("Waves Per SM", "", "9"), "stalled_warps"),
    ],
)
def test_a_kernel_that_fills_no_unit(analyzed, metric, found):
    (finding,) = analyzed(ncu(("Compute (SM) Throughput", "%", "14.00"), metric)).findings
    assert (finding.id, finding.recoverable_s) == (found, approx(80e-6))


@pytest.mark.parametrize(("other", "size"), [("44,22", "1.024"), ("44.22", "1,024")])
def test_other_numbers_show_the_locale(analyzed, other, size):
    text = ncu(("DRAM Throughput", "%", other), ("dram__bytes.sum", "byte", size))
    assert analyzed(text).ops[0].bytes == 1024


def test_a_number_that_could_be_either_is_refused(analyzed):
    with pytest.raises(RidgelineError, match="1,024 could be a fraction or thousands"):
        analyzed(ncu(("dram__bytes.sum", "byte", "1,024")))


def test_a_kernel_summary(analyzed):
    report = analyzed(NSYS_STATS + "100.0,8000000,1020,,Total\n")
    assert (report.devices[0].kernel_count, report.devices[0].kernel_s) == (1020, approx(8e-3))
    assert report.verdict.bottleneck == "compute"
    assert [(f.id, f.recoverable_s) for f in report.findings] == [("short_kernels", approx(2e-3))]
    assert analyzed(NSYS_STATS.replace("(ns)", "(us)")).devices[0].kernel_s == approx(8)


def test_collectives_that_compute_could_hide_are_not_the_verdict(analyzed):
    for time_ns, bottleneck in ((7_000_000, "compute"), (70_000_000, "communication")):
        report = analyzed(f"{NSYS_STATS}0,{time_ns},10,0,ncclDevKernel_AllReduce\n")
        assert report.verdict.bottleneck == bottleneck


def test_a_dispatch_counts_once_for_all_its_counters(analyzed):
    (op,) = analyzed(ROCPROF_COUNTERS).ops
    assert (op.calls, op.time_s, op.bytes, op.flops) == (2, approx(60e-6), 2000 * 1024, None)


def test_passes_with_different_counters_are_joined(tmp_path):
    header, *rows = ROCPROF_COUNTERS.splitlines(keepends=True)
    for number in (0, 1):
        (tmp_path / f"{number}.csv").write_text("".join([header, *rows[number::2]]))
    assert analyze(tmp_path).ops[0].bytes == 2000 * 1024


def test_wide_counters_meet_the_measured_ceilings(analyzed, tmp_path):
    counters = {f"SQ_INSTS_VALU_{op}_F32": 1000 for op in ("ADD", "MUL", "FMA")}
    counters |= {"SQ_INSTS_VALU_MFMA_MOPS_BF16": 10**8, "TCC_BUBBLE_sum": 10}
    counters |= {"TCC_EA0_RDREQ_sum": 100, "TCC_EA0_RDREQ_32B_sum": 20}
    counters |= {"TCC_EA0_WRREQ_sum": 50, "TCC_EA0_WRREQ_64B_sum": 40}
    (tmp_path / "roofline.csv").write_text("device,HBMBw,MFMABF16Flops\n0,1400.5,102400\n")
    text = f"Kernel_Name,Start_Timestamp,End_Timestamp,{','.join(counters)}\n"
    text += f"mine,0,1000000,{','.join(map(str, counters.values()))}\n"
    (op,) = analyzed(text, "pmc_perf.csv").ops
    assert op.flops == 512e8 + 64 * 4000
    assert op.bytes == 10 * 128 + 20 * 32 + 70 * 64 + 40 * 64 + 10 * 32
    assert (op.unit, op.efficiency) == ("bf16", approx(0.5, rel=1e-4))


def test_public_profiles_match_nvidias_own_reader(shared):
    folder = shared / "corpus/formats/ncu_csv"
    expected = json.loads((folder / "expected.json").read_text())
    cases = [(name, each["kernels"]) for name, each in expected.items() if "kernels" in each]
    assert len(cases) > 5
    for name, kernels in cases:
        ops = {op.name: op for op in analyze(folder / name).ops}
        for kernel in kernels:
            op = ops[kernel["name"]]
            assert op.achieved_bytes_per_s == approx(kernel["dram_bytes_per_s"], rel=0.01)
            if op.flops is not None:
                assert op.achieved_flops_per_s == approx(kernel["fp32_flop_per_s"], rel=0.2)


def test_a_report_file_gives_what_its_export_does(shared, analyzed):
    pytest.importorskip("ncu_report")
    report = shared / "corpus/formats/ncu_rep/gb200.ncu-rep"
    exported = analyze(shared / "corpus/formats/ncu_csv/gb200_raw_enUS.csv")
    for ours, theirs in zip(analyze(report).ops, exported.ops, strict=True):
        assert (ours.name, ours.bound) == (theirs.name, theirs.bound)
        assert (ours.flops, ours.bytes) == approx((theirs.flops, theirs.bytes), rel=0.001)
    with pytest.raises(RidgelineError, match=r"could not open|no kernels"):
        analyzed(report.read_bytes()[:5000])


def printed(report):
    print_report(report, file=(text := io.StringIO()))
    return " ".join(text.getvalue().split())


def test_kernels_far_from_their_roofs_get_no_all_clear(analyzed):
    near = analyzed(ncu(("Compute (SM) Throughput", "%", "85")), gpu="H200")
    assert "Nothing stands out" in printed(near)
    assert "Kernel time 100 µs" in printed(near)
    parts = replace(near.breakdown, roofline_s=30e-6, slow_kernels_s=70e-6)
    far = printed(replace(near, breakdown=parts))
    assert "far from their roofs" in far
    assert "Nothing stands out" not in far


@pytest.mark.parametrize(("name", "is_advised"), [("my_kernel", True), ("cutlass_gemm", False)])
def test_a_matmul_is_not_told_to_raise_its_occupancy(analyzed, name, is_advised):
    counted = ("Compute (SM) Throughput", "%", "24"), ("Theoretical Occupancy", "%", "19")
    report = analyzed(ncu(*counted, name=name), gpu="H200")
    assert ("low_occupancy" in [each.id for each in report.findings]) == is_advised
