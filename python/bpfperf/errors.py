"""What bpfperf raises, and what it warns of."""


class Error(Exception):
    """The base of all of bpfperf's errors."""


class UnsupportedError(Error):
    """This kernel or machine lacks something."""


class PrivilegeError(Error, PermissionError):
    """The process lacks a privilege, which the message names."""


class SystemCallError(Error, OSError):
    """A system call failed. `errno` is the kernel's answer."""


class BpfError(Error):
    """libbpf or the verifier refused something."""


class InvalidError(Error, ValueError):
    """An argument or a file's content is wrong."""


class IncompleteWarning(UserWarning):
    """A count or a recording lacks something, such as lost events or a CPU that came online."""
