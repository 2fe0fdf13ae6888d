"""Reads the command line, and turns errors into a message and a status."""

from __future__ import annotations

import argparse
import os
import re
import sys
import time
from collections.abc import Sequence

from jaxkern._cli import compiling, doctor, inspecting, words
from jaxkern._errors import Error
from jaxkern._target.options import options
from jaxkern._toolchain import cache

_FLAGS = "Further options, such as --use_fast_math or -maxrregcount=64, are read as nvcc's."
_IN_PYTHON = "Here, write -I FOLDER for include_dirs and -D NAME=VALUE for defines."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 1 for an error, and 2 for a wrong command line."""
    given = list(sys.argv[1:] if argv is None else argv)
    try:
        own, flags = given[1:], list[str]()
        if given[:1] in (["compile"], ["inspect"]):
            own, flags = words.sort(own)
        args = _parser().parse_args([*given[:1], *own])
        with options(arch=getattr(args, "arch", None)):
            status = _run(args, flags)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        print(f"jaxkern {given[0]}: {error}", file=sys.stderr)
        if re.search(r"include_dirs|defines=", str(error)):
            print(_IN_PYTHON, file=sys.stderr)
        return 1
    return status


def _run(args: argparse.Namespace, flags: Sequence[str]) -> int:
    if args.command == "doctor":
        return doctor.run()
    if args.command == "cache":
        if args.clear and args.action not in (None, "clear"):
            raise Error(f"Give either {args.action} or --clear.")
        _cache("clear" if args.clear else args.action)
        return 0
    if args.command == "compile":
        compiling.run(args.file, args.output, args.format, args.kernel, flags)
    else:
        inspecting.run(args.file, args.arch, args.kernel, flags)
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
    for kind, when in (("ptx", "implied by an output in .ptx"), ("cubin", "the default")):
        build.add_argument(f"--{kind}", dest="format", action="store_const", const=kind, help=when)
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
        each.add_argument("-D", metavar="NAME[=VALUE]", help="a macro")
        each.add_argument("-I", metavar="FOLDER", help="for includes")
    store = command("cache", "show, list or clear the cache of compiled kernels")
    store.add_argument("action", nargs="?", choices=("show", "list", "clear"))
    store.add_argument("--clear", action="store_true", help="the same as the action clear")
    return parser


def _cache(action: str | None) -> None:
    if action == "clear":
        print(f"Removed {cache.clear()} entries from {cache.directory()}")
        if left := cache.entries():
            raise Error(f"Cannot remove {left[0].path}. Check the folder's permissions.")
        return
    entries, bound = cache.entries(), cache.max_bytes()
    print(f"Location: {cache.directory()}")
    print(f"Entries:  {len(entries)}")
    print(f"Size:     {sum(entry.size for entry in entries):,} of {bound:,} bytes")
    for entry in entries if action == "list" else ():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        print(f"{used} {entry.size:>11,} {os.path.basename(entry.path)}")
