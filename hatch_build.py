"""Compiles the placement solver into the wheel or, for an editable install, beside its source.

If that fails, the install goes on, and placement warns that it has only its heuristic.

The distribution in snugfit-embedded/ has the same package, without the need for torch. It installs
that in a folder of its own, which a .pth file puts last on the path. So the two distributions share
no module's file, and where both are installed, the full one is imported.
"""

import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension
from setuptools.errors import BaseError, CCompilerError

SOURCE = Path(__file__).resolve().parent / "src"
PACKAGE = "snugfit/planner/placement"


class SolverHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self.scratch = tempfile.TemporaryDirectory()
        package, folder = SOURCE / PACKAGE, self.config.get("folder", "")
        if folder:
            build_data["force_include"].update(self.files_apart(folder, version))
        if version == "editable":
            for stale in (*package.glob("_solver*.so"), *package.glob("_solver*.pyd")):
                stale.unlink()
        try:
            library = compiled(str(package / "native/module.cpp"), self.scratch.name)
        except (BaseError, CCompilerError, OSError) as error:
            self.app.display_warning(f"The placement solver could not be compiled: {error}")
            return
        if version == "editable":
            shutil.copy(library, package)
        else:
            build_data["force_include"][str(library)] = str(Path(folder, PACKAGE, library.name))
            build_data.update(pure_python=False, infer_tag=True)

    def files_apart(self, folder, version):
        """Returns the paths in the wheel of the package's files, and of the .pth file."""
        pointer = Path(self.scratch.name, f"{folder}.pth")
        pointer.write_text(f"{SOURCE if version == 'editable' else folder}\n")
        files = [] if version == "editable" else (SOURCE / "snugfit").rglob("*")
        return {str(pointer): pointer.name} | {
            str(file): str(folder / file.relative_to(SOURCE))
            for file in files
            if file.is_file() and file.suffix not in (".pyc", ".so", ".pyd")
        }

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()


def compiled(source, folder):
    is_msvc = sys.platform == "win32" and "mingw" not in sysconfig.get_platform()
    flags = ["/std:c++17", "/EHsc"] if is_msvc else ["-std=c++17", "-O2", "-g0"]
    extension = Extension("_solver", [source], extra_compile_args=flags, py_limited_api=True)
    command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
    command.build_lib = command.build_temp = folder
    command.ensure_finalized()
    command.run()
    return Path(command.get_ext_fullpath(extension.name))
