"""Count and record perf events with BPF, correctly on any CPU layout.

import bpfperf

with bpfperf.Counter("page-faults,task-clock") as counter:
    work()
print(counter.read()["page-faults"].value)
"""

from ._native import (
    Count,
    Counter,
    CpuSet,
    Frame,
    Program,
    Reading,
    Recorder,
    Recording,
    Row,
    Sample,
    programs,
    run,
)
from .errors import (
    BpfError,
    Error,
    IncompleteWarning,
    InvalidError,
    PrivilegeError,
    SystemCallError,
    UnsupportedError,
)

__all__ = [
    "BpfError",
    "Count",
    "Counter",
    "CpuSet",
    "Error",
    "Frame",
    "IncompleteWarning",
    "InvalidError",
    "PrivilegeError",
    "Program",
    "Reading",
    "Recorder",
    "Recording",
    "Row",
    "Sample",
    "SystemCallError",
    "UnsupportedError",
    "programs",
    "run",
]
