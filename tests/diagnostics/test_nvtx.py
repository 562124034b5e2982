"""The stages' ranges reach a profiler, which here is a library that attaches as Nsight does."""

from collections import defaultdict

from emulator.driver import build
from pipeline_helpers import run_script, unavailable, volume, write

from damacy.diagnostics.nvtx import traced

PROFILER = r"""
#include <cstdio>
#include <unistd.h>
extern "C" int PyGILState_Check();
static int push(const char* name) {
    return dprintf(1, "%d %d %s\n", gettid(), PyGILState_Check(), name);
}
static int pop() { return push("end"); }
struct Callbacks { size_t size; int (*table)(int module, void**** slots, unsigned* count); };
extern "C" int InitializeInjectionNvtx2(const Callbacks* (*export_table)(unsigned)) {
    enum { CALLBACKS = 1, CORE = 1, RANGE_PUSH_A = 9, RANGE_POP = 11 };
    void*** slots;
    unsigned count;
    export_table(CALLBACKS)->table(CORE, &slots, &count);
    *slots[RANGE_PUSH_A] = (void*)push;
    *slots[RANGE_POP] = (void*)pop;
    return 1;
}
"""
SCRIPT = """
    import sys, damacy
    device = sys.argv[2] if sys.argv[2] == "cpu" else 0
    config = damacy.Config(samples_per_batch=1, sample_shape=(16, 16), device=device)
    with damacy.Pipeline(config) as pipeline:
        pipeline.push([damacy.Sample(sys.argv[1], [(0, 16), (0, 16)])])
        pipeline.pop()
"""


def test_without_a_profiler_nothing_is_wrapped():
    assert traced("stage")(len) is len


def test_ranges_pair_up_and_keep_the_gil(real_device, tmp_path):
    try:
        import cupy_backends  # noqa: F401
    except ImportError:
        unavailable("NVTX ranges need CuPy: make install-cu13")
    write(tmp_path, volume((16, 16)), (16, 16))
    profiler = build("profiler", PROFILER, ())
    finished = run_script(SCRIPT, tmp_path, real_device, NVTX_INJECTION64_PATH=profiler)
    assert finished.returncode == 0, finished.stderr
    open_ranges, ended = defaultdict(list), set()
    for thread, holds_gil, name in (line.split(" ", 2) for line in finished.stdout.splitlines()):
        if name == "end":
            ended.add((open_ranges[thread].pop(), holds_gil))
        else:
            open_ranges[thread].append(name)
            assert holds_gil == "1" or not name.startswith("damacy.")
    stages = ["plan", "fetch", "prepare", "assemble", "pop"]
    stages += [] if real_device.name == "cpu" else ["upload", "decode", "finish"]
    assert ended >= {(f"damacy.{stage}", "1") for stage in stages}
    assert not any(open_ranges.values())
