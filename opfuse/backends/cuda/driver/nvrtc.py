"""Compiles CUDA through CuPy's binding of NVRTC, which needs no GPU."""

import hashlib
import os
import re
import struct
import sys
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass
from functools import lru_cache, partial

from opfuse.backends.base.places import without_places
from opfuse.backends.base.plan import Variant
from opfuse.backends.cuda.assemble import assemble
from opfuse.backends.cuda.driver.discovery import driver_major_version, load_nvrtc, nvrtc_version
from opfuse.runtime import cache
from opfuse.support.errors import Location, OpfuseError

_OPTIONS = ("-std=c++17", "-default-device", "--ptxas-options=-v")
_PATIENCE_SECONDS = 1
# ptxas reports these as mere information: spills, wgmma made serial (C75xx), and an ignored setmaxnreg.
_SLOWDOWN = re.compile(r".*(?:[1-9]\d* bytes spill|\(C75\d\d\)|Potential Performance Loss).*")
# An error in a plug-in's code, which has a #line directive, or in a template that this code instantiated.
_PLUGIN_ERROR = re.compile(r"^(?!opfuse\.cu)(\S.*)\((\d+)\): error|at line (\d+) of (?!opfuse\.cu)(.+)", re.MULTILINE)


@dataclass(frozen=True)
class Binary:
    contents: bytes
    log: str
    cuda_version: int = 0  # the major one, if it was built by another process

    def slowdowns(self) -> list[str]:
        """Returns the lines of the log that report slow code, each with its kernel's name."""
        found, kernel = [], ""
        for line in self.log.splitlines():
            kernel = line.split()[-1] if "Function properties for" in line else kernel
            if _SLOWDOWN.fullmatch(line):
                found.append(f"{kernel}: {line.removeprefix('ptxas').lstrip(' .')}")
        return found


_shipped: dict[str, Binary] = {}  # by `_file_name`
_started: dict[tuple[str, str], Future[Binary]] = {}  # by source and architecture, until they finish


def _whole_elf(cubin: bytes) -> bytes:
    """Restores the cubin's last byte, a zero that CuPy drops as if it ended a string. nvdisasm needs it."""
    segments, sections = struct.unpack_from("<QQ", cubin, 32)
    segment_size, segment_count, section_size, section_count = struct.unpack_from("<HHHH", cubin, 54)
    return cubin.ljust(max(segments + segment_size * segment_count, sections + section_size * section_count), b"\0")


def _options(architecture: str) -> list[str]:
    return [f"-arch={architecture}", *_OPTIONS, *os.environ.get("OPFUSE_NVRTC_OPTIONS", "").split()]


def _key(source: str, architecture: str, form: str) -> str:
    return repr((nvrtc_version(), _options(architecture), form, source))


def _cached(source: str, architecture: str, form: str = "cubin") -> Binary | None:
    if (stored := cache.read(_key(source, architecture, form))) is None:
        return None
    log, _, contents = stored.partition(b"\0")
    return Binary(contents, log.decode())


def compile_source(source: str, architecture: str, form: str = "cubin") -> Binary:
    """Returns the source as a cubin or as PTX, from the cache if it is there."""
    binding = load_nvrtc(int(architecture.strip("sm_a")))  # cupy.RawModule would add an -arch, and flush denormals
    if (cached := _cached(source, architecture, form)) is not None:
        return cached
    options = _options(architecture) + ["-minimal"] * (binding.getVersion() >= (12, 4))  # it skips unused headers
    program = binding.createProgram(source, "opfuse.cu", (), ())
    try:
        binding.compileProgram(program, options)
        contents = _whole_elf(binding.getCUBIN(program)) if form == "cubin" else binding.getPTX(program)
        binary = Binary(contents, binding.getProgramLog(program).rstrip("\0"))
    except binding.NVRTCError as error:
        log = binding.getProgramLog(program)
        found = _PLUGIN_ERROR.search(log)
        place = Location(found[1] or found[4], int(found[2] or found[3]), 1) if found else None
        raise OpfuseError(f"NVRTC could not compile a kernel ({error}):\n{log}", place) from None
    finally:
        binding.destroyProgram(program)
    cache.write(_key(source, architecture, form), binary.log.encode() + b"\0" + binary.contents)
    return binary


@lru_cache(maxsize=256)
def _source_of(variant: Variant) -> str:
    return without_places(assemble([variant]))


def _existing(source: str, architecture: str) -> Binary | None:
    shipped = None if os.environ.get("OPFUSE_NVRTC_OPTIONS") else _shipped.get(_file_name(source, architecture))
    return shipped or _cached(source, architecture)


def compile_variants(variants: Iterable[Variant], architecture: str) -> dict[Variant, Binary]:
    """Compiles each variant as a module of its own, in parallel, unless a saved program or the cache has it."""
    sources = {variant: _source_of(variant) for variant in variants}
    found = {source: _existing(source, architecture) for source in set(sources.values())}
    built = _compile_sources([source for source, binary in found.items() if binary is None], architecture)
    return {variant: found[source] or built[source] for variant, source in sources.items()}


def start_compiling(variants: Iterable[Variant], architecture: str) -> None:
    """Compiles the variants into the cache in the background. `compile_variants` waits for those that it needs."""
    if missing := [source for source in set(map(_source_of, variants)) if _existing(source, architecture) is None]:
        load_nvrtc()
        pool = ThreadPoolExecutor(os.cpu_count())
        for source in missing:
            _started[source, architecture] = build = pool.submit(compile_source, source, architecture)
            build.add_done_callback(partial(_started.pop, (source, architecture)))
        pool.shutdown(wait=False)


def _file_name(source: str, architecture: str) -> str:
    return f"{architecture}-{hashlib.sha256(source.encode()).hexdigest()[:32]}.cubin"


def export_variants(variants: Iterable[Variant], architecture: str) -> dict[str, bytes]:
    """Returns the variants' cubins, each under the major version of CUDA that it needs and a digest of its source."""
    exported = {}
    for variant, binary in compile_variants(variants, architecture).items():
        name = _file_name(_source_of(variant), architecture)
        exported[f"cuda{binary.cuda_version or load_nvrtc().getVersion()[0]}/{name}"] = binary.contents
    return exported


def import_variants(exported: Mapping[str, bytes]) -> None:
    """Keeps those of the cubins from `export_variants` that the driver can load."""
    for path, contents in exported.items():
        if (found := re.fullmatch(r"cuda(\d{1,3})/(.*)", path)) and int(found[1]) <= driver_major_version():
            _shipped[found[2]] = Binary(contents, "", int(found[1]))


def _compile_sources(distinct: Collection[str], architecture: str) -> dict[str, Binary]:
    if not distinct:
        return {}
    load_nvrtc()  # load the library once, before the threads start
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        builds = {
            source: _started.get((source, architecture)) or pool.submit(compile_source, source, architecture)
            for source in distinct
        }
        _show_progress(builds.values())
        return {source: build.result() for source, build in builds.items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C or an error, start no more and do not wait


def _show_progress(builds: Collection[Future[Binary]]) -> None:
    if sys.stderr is not None and sys.stderr.isatty() and wait(builds, _PATIENCE_SECONDS).not_done:
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as progress:
            progress.console.show_cursor()  # the commands exit at once on Ctrl-C, and would leave it hidden
            task = progress.add_task("compiling kernels", total=len(builds))
            for _ in as_completed(builds):
                progress.advance(task)
