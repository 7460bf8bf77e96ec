"""The same bits however the work is divided, and life beside other threads and processes."""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rowtensor as rt
from rowtensor._base.threads import _cgroup_quotas
from rowtensor._kernels.cpu import built_sets
from tests.rowtensor import workload
from tests.rowtensor.samples import assert_same, run_python, threads, values


@pytest.fixture(scope="module")
def digests():
    with threads(1):
        return workload.digests()


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_the_same_bits_for_any_thread_count_and_instruction_set(isa, digests):
    if isa not in built_sets():
        pytest.skip(f"{isa} is not for this platform, or ROWTENSOR_BUILD_ISA left it out")
    if not built_sets()[isa]:
        pytest.skip(f"this processor has no {isa}")
    code = """
import json
import rowtensor as rt
from tests.rowtensor import workload
rt.show_config()
runs = []
for count in (1, 2, 3):
    rt.set_num_threads(count)
    runs.append(workload.digests())
print(json.dumps(runs))
"""
    *config, runs = run_python(code, ROWTENSOR_ISA=isa).splitlines()
    assert f"instruction set: {isa}" in config
    assert json.loads(runs) == [digests] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_the_processor_test_agrees_with_linux():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c", "bmi1", "bmi2"}
    needs = {
        "baseline": set(),
        "avx2": avx2,
        "avx512": avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    }
    assert built_sets() == {name: needs[name] <= flags for name in built_sets()}


def test_several_python_threads(digests):
    with threads(3), ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda case: workload.digests([case]), workload.CASES))
    assert {name: digest for part in parts for name, digest in part.items()} == digests


def test_python_threads_share_one_tensor():
    rng = np.random.default_rng(0)
    indices, entries = rng.integers(0, 5000, 40_000), values(rng, 40_000, np.float64)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            x = rt.RowTensor(indices, entries, (5000,))
            for scale, dense in enumerate(pool.map(rt.to_dense, [x * scale for scale in range(4)])):
                assert_same(dense, scale * np.bincount(indices, entries, 5000))


def test_the_thread_count_may_change_during_calls():
    expected = workload.train_briefly()
    with threads(2), ThreadPoolExecutor(2) as pool:
        for count, result in enumerate(pool.map(lambda _: workload.train_briefly(), range(12))):
            rt.set_num_threads(1 + count % 5)
            assert_same(result, expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_trains_while_its_parent_does():
    def child():
        assert_same(workload.train_briefly(), expected)

    with threads(3), ThreadPoolExecutor(1) as pool:
        expected = workload.train_briefly()
        for _ in range(4):
            busy = [pool.submit(workload.train_briefly) for _ in range(3)]
            busy[0].result()
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(60)
            process.kill()
            assert process.exitcode == 0
            assert_same(busy[-1].result(), expected)


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError), ("2", TypeError)]
)
def test_a_bad_thread_count(count, error):
    with threads(2):
        with pytest.raises(error):
            rt.set_num_threads(count)
        assert rt.get_num_threads() == 2


def test_the_default_thread_count_follows_the_environment():
    assert run_python("import rowtensor; print(rowtensor.get_num_threads())", OMP_NUM_THREADS="5") == "5"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_thread_count_follows_cpu_affinity():
    code = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import rowtensor
print(rowtensor.get_num_threads())
"""
    assert run_python(code, OMP_NUM_THREADS=None) == "1"


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/\n", {"cpu.max": "max 100000\n"}, set()),
        ("0::/pod/app\n", {"pod/cpu.max": "150000 100000\n", "pod/app/cpu.max": "400000 100000\n"}, {2, 4}),
        ("0::/my pod.slice:cri:app\n", {"my pod.slice:cri:app/cpu.max": "200000 100000\n"}, {2}),
        ("0::/pod:app\n", {"app/cpu.max": "100000 100000\n"}, set()),
        (
            "3:cpu,cpuacct:/job\n",
            {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            {3},
        ),
        ("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, set()),
    ],
)
def test_cgroup_quotas_of_both_versions(tmp_path, membership, files, quotas):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert set(_cgroup_quotas(tmp_path, tmp_path / "membership")) == quotas
