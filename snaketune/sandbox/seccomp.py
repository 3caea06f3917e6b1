"""A seccomp filter that allows only the system calls that a calculation needs.

The code cannot start a process or a thread, as root or as anyone else, so the limits of its one
process bound all of it. Nor can it open a socket, send a signal, change its limits, or hold memory
outside its address space, as in a pipe or a shared segment.
"""

import ctypes
import errno
import os
import struct

# Each machine's column in the table, and its AUDIT_ARCH in <linux/audit.h>.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_ALLOWED = {
    # Files.
    "read": (0, 63),
    "write": (1, 64),
    "readv": (19, 65),
    "writev": (20, 66),
    "pread64": (17, 67),
    "pwrite64": (18, 68),
    "open": (2, None),
    "openat": (257, 56),
    "close": (3, 57),
    "lseek": (8, 62),
    "dup": (32, 23),
    "dup2": (33, None),
    "dup3": (292, 24),
    "stat": (4, None),
    "lstat": (6, None),
    "fstat": (5, 80),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "access": (21, None),
    "faccessat": (269, 48),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "getdents64": (217, 61),
    "getcwd": (79, 17),
    "chdir": (80, 49),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "rmdir": (84, None),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rename": (82, None),
    "renameat": (264, 38),
    "ftruncate": (77, 46),
    "fsync": (74, 82),
    # Memory.
    "brk": (12, 214),
    "mmap": (9, 222),
    "munmap": (11, 215),
    "mremap": (25, 216),
    "mprotect": (10, 226),
    "madvise": (28, 233),
    "futex": (202, 98),
    # Clocks, sleep and alarms.
    "clock_gettime": (228, 113),
    "clock_getres": (229, 114),
    "gettimeofday": (96, 169),
    "times": (100, 153),
    "getrusage": (98, 165),
    "nanosleep": (35, 101),
    "clock_nanosleep": (230, 115),
    "select": (23, None),
    "pselect6": (270, 72),
    "alarm": (37, None),
    "setitimer": (38, 103),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "sigaltstack": (131, 132),
    "restart_syscall": (219, 128),
    # The process itself.
    "getpid": (39, 172),
    "gettid": (186, 178),
    "getuid": (102, 174),
    "geteuid": (107, 175),
    "getgid": (104, 176),
    "getegid": (108, 177),
    "uname": (63, 160),
    "sysinfo": (99, 179),
    "getrandom": (318, 278),
    "sched_getaffinity": (204, 123),
    "sched_yield": (24, 124),
    "exit": (60, 93),
    "exit_group": (231, 94),
}
# Only F_DUPFD_CLOEXEC and the commands up to F_SETFL. Others can have the kernel send a signal.
_FCNTL, _F_SETFL, _F_DUPFD_CLOEXEC = (72, 25), 4, 1030

# From <linux/filter.h>, <linux/seccomp.h> and <linux/prctl.h>.
_LOAD, _IF_EQUAL, _IF_GREATER, _RETURN = 0x20, 0x15, 0x25, 0x06
_NUMBER, _ARCHITECTURE, _SECOND_ARGUMENT = 0, 4, 24
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 4, 22, 38, 2
# An instruction is an operation, how many to skip if it holds and if not, and an operand.
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
# Not EPERM: on EACCES, Python does without ioctl.
_REFUSE = (_RETURN, 0, 0, 0x50000 | errno.EACCES)


def refuse_other_system_calls() -> None:
    """For this process, and for good."""
    if (machine := os.uname().machine) not in _MACHINES:
        raise OSError(f"The sandbox runs on {' and '.join(_MACHINES)}, and this is {machine}.")
    column, architecture = _MACHINES[machine]
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), _REFUSE]
    program.append((_LOAD, 0, 0, _NUMBER))
    for numbers in _ALLOWED.values():
        if (number := numbers[column]) is not None:
            program += [(_IF_EQUAL, 0, 1, number), _ALLOW]
    program += [(_IF_EQUAL, 0, 4, _FCNTL[column]), (_LOAD, 0, 0, _SECOND_ARGUMENT)]
    program += [(_IF_EQUAL, 1, 0, _F_DUPFD_CLOEXEC), (_IF_GREATER, 1, 0, _F_SETFL), _ALLOW, _REFUSE]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    # A site's crash handler would get a core dump whatever RLIMIT_CORE says.
    _prctl(_PR_SET_DUMPABLE, 0, 0)
    _prctl(_PR_SET_NO_NEW_PRIVS, 1, 0)
    _prctl(_PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(header))


def _prctl(*arguments: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(*map(ctypes.c_ulong, (*arguments, 0, 0))):
        raise OSError(f"The kernel refused a seccomp filter: {os.strerror(ctypes.get_errno())}.")
