"""Compiles the per-event modules with Cython. Without a C compiler they stay plain Python.

Hatch calls this hook for a wheel and for an editable install. `python hatch_build.py` updates the
compiled modules of a checkout.
"""

import hashlib
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
lazy from Cython.Build import cythonize
lazy from setuptools import Distribution, Extension
lazy from setuptools.errors import BaseError, CCompilerError

ROOT = Path(__file__).parent
SOURCES = (
    "streamproc/fold/merge.py",
    "streamproc/fold/activity.py",
    "streamproc/fold/causes.py",
    "streamproc/fold/sharding.py",
    "streamproc/fold/row_page.py",
    "streamproc/state/hash_index.py",
    "streamproc/state/row_lookup.py",
    "streamproc/state/restore.py",
    "streamproc/serde/schemas/avro_reader.py",
    "streamproc/model/runtime_name.py",
)
# With overflowcheck, C arithmetic that overflows raises OverflowError instead of wrapping.
DIRECTIVES = {"language_level": 3, "overflowcheck": True}
COMPILER_FLAGS = ["-O2", "-fno-plt", "-g0", "-w"]
EXTENSION_SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")


def get_binary_path(source: str) -> str:
    return source.removesuffix(".py") + EXTENSION_SUFFIX


def compile_sources(sources: list[str], output_directory: Path) -> bool:
    """Write the binaries below `output_directory`. Returns False if the C compiler fails."""
    with tempfile.TemporaryDirectory() as build_directory:
        extensions = [
            Extension(
                source.removesuffix(".py").replace("/", "."),
                [str(ROOT / source)],
                extra_compile_args=[] if sys.platform == "win32" else COMPILER_FLAGS,
            )
            for source in sources
        ]
        extensions = cythonize(
            extensions, build_dir=build_directory, compiler_directives=DIRECTIVES, quiet=True
        )
        command = Distribution({"ext_modules": extensions}).get_command_obj("build_ext")
        command.build_temp = command.build_lib = build_directory
        command.parallel = True
        try:
            command.ensure_finalized()
            command.run()
        except (BaseError, CCompilerError) as error:
            print(f"streamproc is not compiled, and will be slower: {error}", file=sys.stderr)
            return False
        for binary in map(get_binary_path, sources):
            (output_directory / binary).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(Path(build_directory, binary), output_directory / binary)
    return True


def update_checkout() -> None:
    """Recompile each module whose source has changed, and delete every other stale binary."""
    stale_digests = {}
    for source in SOURCES:
        content = (ROOT / source).read_bytes() + repr((DIRECTIVES, COMPILER_FLAGS)).encode()
        digest, digest_path = hashlib.sha256(content).hexdigest(), _get_digest_path(source)
        if not (digest_path.exists() and digest_path.read_text() == digest):
            stale_digests[source] = digest
    current = {ROOT / get_binary_path(source) for source in SOURCES if source not in stale_digests}
    for binary in set(ROOT.glob(f"streamproc/**/*{EXTENSION_SUFFIX}")) - current:
        binary.unlink()
        binary.with_name(binary.name + ".sha256").unlink(missing_ok=True)
    if stale_digests and compile_sources(list(stale_digests), ROOT):
        for source, digest in stale_digests.items():
            _get_digest_path(source).write_text(digest)


def _get_digest_path(source: str) -> Path:
    return ROOT / f"{get_binary_path(source)}.sha256"


class CompileHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._output_directory = tempfile.TemporaryDirectory()
        output_directory = Path(self._output_directory.name)
        if version == "editable":
            update_checkout()
        elif compile_sources(list(SOURCES), output_directory):
            build_data.update(pure_python=False, infer_tag=True)
            for binary in map(get_binary_path, SOURCES):
                build_data["force_include"][str(output_directory / binary)] = binary

    def finalize(self, version, build_data, artifact_path):
        self._output_directory.cleanup()


if __name__ == "__main__":
    update_checkout()
