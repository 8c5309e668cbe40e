"""The module as users get it, from its wheel. These load BPF, so they run only in a guest."""

import ast
import errno
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

CALLS = "syscalls:sys_enter_getpriority"
ONLINE = os.environ["KMATRIX_ONLINE"]


@pytest.fixture
def bpfperf():
    """Imported here, so that a module that cannot be loaded fails each test by name."""
    import bpfperf

    return bpfperf


def call_on_each_cpu():
    """Makes another number of calls on each CPU, and returns those numbers."""
    allowed = os.sched_getaffinity(0)
    quotas = {cpu: 10 + cpu for cpu in allowed}
    for cpu, quota in quotas.items():
        os.sched_setaffinity(0, {cpu})
        for _ in range(quota):
            os.getpriority(os.PRIO_PROCESS, 0)
    os.sched_setaffinity(0, allowed)
    return quotas


def test_the_wheel_has_what_its_stubs_say(bpfperf):
    folder = Path(bpfperf.__file__).parent
    assert (folder / "_native.abi3.so").exists() and (folder / "py.typed").exists()
    stubs = ast.parse((folder / "_native.pyi").read_text()).body
    items = {item.name: item for item in stubs if hasattr(item, "name")}
    assert set(items) == set(bpfperf._native.__all__) <= set(bpfperf.__all__)
    for name, item in items.items():
        declared = {member.name for member in item.body if hasattr(member, "name")}
        members = set(dir(getattr(bpfperf, name)))
        assert {own for own in members if own[0] != "_"} <= declared <= members

    possible = bpfperf.CpuSet.possible()
    assert possible == bpfperf.CpuSet(os.environ["KMATRIX_POSSIBLE"])
    assert str(bpfperf.CpuSet.online()) == ONLINE
    assert set(bpfperf.CpuSet.online()) == os.sched_getaffinity(0)
    holes = bpfperf.CpuSet([5, 0, 4])
    assert (str(holes), len(holes), holes.rank(5), 1 in holes) == ("0,4-5", 3, 2, False)


def test_counts_are_exact_on_each_cpu(bpfperf):
    descriptors = os.listdir("/proc/self/fd")
    with (
        bpfperf.Counter(CALLS) as own,
        bpfperf.Counter(CALLS, cpus=bpfperf.CpuSet.possible()) as everywhere,
        bpfperf.Counter(CALLS, tids=[os.getpid()], shared=True) as shared,
    ):
        quotas = call_on_each_cpu()
        halfway = own.read()
        call_on_each_cpu()
        names = [program.name for program in bpfperf.programs()]
    call_on_each_cpu()

    twice = {cpu: 2 * quota for cpu, quota in quotas.items()}
    assert everywhere.read()[CALLS].per_cpu == twice
    assert shared.read()[CALLS].per_cpu == twice
    assert own.read()[CALLS].per_thread[os.getpid()] == sum(twice.values())
    assert (own.read() - halfway)[CALLS].value == sum(quotas.values())
    assert any(name.startswith("bpfperf_") for name in names)
    assert os.listdir("/proc/self/fd") == descriptors


def test_a_recording_has_each_call_and_warns_when_it_is_cut(bpfperf, tmp_path):
    path = tmp_path / "perf.data"
    with bpfperf.Recorder(path, CALLS, call_graph="dwarf") as recorder:
        quotas = call_on_each_cpu()

    samples = list(bpfperf.Recording(path))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.warns(bpfperf.IncompleteWarning, match="truncated"):
        assert len(list(bpfperf.Recording(path))) == recorder.finish()
    assert [sample.cpu for sample in samples] == [
        cpu for cpu, quota in quotas.items() for _ in range(quota)
    ]
    for sample in samples:
        assert (sample.event, sample.tid) == (CALLS, os.getpid())
        assert sample.fields["which"] == os.PRIO_PROCESS
        names = [frame.symbol for frame in sample.stack if not frame.kernel]
        assert names[0] == "getpriority" and "_PyEval_EvalFrameDefault" in names


def test_code_that_a_container_generates_has_its_name(bpfperf, tmp_path):
    # With `-X perf`, each Python function gets a stub, which is listed in the container's own /tmp.
    script = (
        "import os\ndef ask(): os.getpriority(0, 0)\nask(); print(os.getpid()); input()"
    )
    inside = 'mount -t tmpfs none /tmp; exec "$0" -u -X perf -c "$1"'
    command = ["unshare", "-mpf", "sh", "-ec", inside, sys.executable, script]
    path, pipe = tmp_path / "perf.data", subprocess.PIPE
    with bpfperf.Recorder(path, CALLS, cpus=ONLINE, call_graph="dwarf"):
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe)
        assert child.stdout.readline() == b"1\n"
    [sample] = bpfperf.Recording(path)
    child.communicate(b"\n")
    assert "py::ask:<string>" in [frame.symbol for frame in sample.stack]


def test_errors_are_exceptions(bpfperf):
    with pytest.raises(ValueError, match="did you mean cycles"):
        bpfperf.Counter("cylces")
    with pytest.raises(bpfperf.InvalidError, match="only one of"):
        bpfperf.Counter("cs", cpus=ONLINE, pids=[1])
    with pytest.raises(OSError) as raised:
        next(bpfperf.Recording("missing.data"))
    assert raised.value.errno == errno.ENOENT
    assert isinstance(raised.value, bpfperf.Error)
    os.seteuid(65534)
    try:
        with pytest.raises(PermissionError, match="CAP_SYS_ADMIN"):
            bpfperf.programs()
    finally:
        os.seteuid(0)


def test_a_wait_lets_threads_run_and_ends_at_ctrl_c(bpfperf, tmp_path):
    writes = "syscalls:sys_enter_write"
    status, reading = bpfperf.run(["sh", "-c", "echo; echo; exit 3"], writes)
    assert (status, reading[writes].value) == (3, 2)

    # The thread can send the signal only if the wait does not hold the GIL.
    mark = tmp_path / "pid"

    def interrupt():
        while not mark.exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    script = f"echo $$ >{mark}.new; mv {mark}.new {mark}; exec sleep 1000"
    with pytest.raises(KeyboardInterrupt):
        bpfperf.run(["sh", "-c", script], "cs")
    assert not Path("/proc", mark.read_text().strip()).exists()
