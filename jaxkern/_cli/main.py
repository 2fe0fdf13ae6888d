"""Reads the command line, and turns errors into a message and a status."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence

from jaxkern._cli import compiling, doctor, inspecting
from jaxkern._compile import cache
from jaxkern._errors import Error
from jaxkern._launch.options import options

_FLAGS = "Further options, such as --use_fast_math or -maxrregcount=64, are read as nvcc's."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 1 for an error, and 2 for a wrong command line."""
    parser = _parser()
    args, flags = parser.parse_known_args(argv)
    if flags and args.command not in ("compile", "inspect"):
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    try:
        with options(arch=getattr(args, "arch", None)):
            status = _run(args, flags)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        print(f"jaxkern {args.command}: {error}", file=sys.stderr)
        return 1
    return status


def _run(args: argparse.Namespace, flags: Sequence[str]) -> int:
    if args.command == "doctor":
        return doctor.run()
    if args.command == "cache":
        _cache("clear" if args.clear else args.action)
        return 0
    flags = [*(f"-D{macro}" for macro in args.D), *(f"-I{folder}" for folder in args.I), *flags]
    if args.command == "compile":
        compiling.run(args.file, args.output, args.ptx, args.kernel, flags)
    else:
        inspecting.run(args.file, args.kernel, flags)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxkern", description="Run your own CUDA inside JAX.")
    parser.add_argument("--version", action="version", version=doctor.version("jaxkern"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False
        )

    command("doctor", "check the installation, with a test launch")
    build = command("compile", "compile a .cu file to a cubin or to PTX, with no GPU", _FLAGS)
    build.add_argument("file", help="a .cu file")
    build.add_argument("-o", "--output", help="default: FILE.cubin, or FILE.ptx, in this folder")
    build.add_argument("--ptx", "-ptx", action="store_true", help="implied by an output in .ptx")
    look = command("inspect", "list a file's kernels, with what each needs", _FLAGS)
    look.add_argument("file", help="a cubin, a fatbin, PTX or a .cu file")
    for each in build, look:
        each.add_argument("--arch", "-arch", help="such as sm_90a; default: the GPU's, else sm_80")
        each.add_argument(
            "--kernel",
            action="append",
            default=[],
            metavar="NAME",
            help="a kernel of the source, such as 'scale<float>'; may be repeated",
        )
        each.add_argument("-D", action="append", default=[], metavar="NAME[=VALUE]", help="a macro")
        each.add_argument("-I", action="append", default=[], metavar="FOLDER", help="for includes")
    store = command("cache", "show, list or clear the cache of compiled kernels")
    store.add_argument("action", nargs="?", choices=("show", "list", "clear"), default="show")
    store.add_argument("--clear", action="store_true", help="the same as the action clear")
    return parser


def _cache(action: str) -> None:
    if action == "clear":
        print(f"Removed {cache.clear()} entries from {cache.directory()}")
        if left := cache.entries():
            raise Error(f"Cannot remove {left[0].path}. Check the folder's permissions.")
        return
    entries = cache.entries()
    print(f"Location: {cache.directory()}")
    print(f"Entries:  {len(entries)}")
    print(f"Size:     {sum(entry.size for entry in entries):,} of {cache.max_bytes():,} bytes")
    for entry in entries if action == "list" else ():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        print(f"{used} {entry.size:>11,} {os.path.basename(entry.path)}")
