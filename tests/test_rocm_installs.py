"""Finding ROCm among mock folders, and binding to the copy of it that torch has loaded."""

import os
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or shutil.which("cmake")
FIELDS = ("root", "version", "compiler", "flags", "problem")


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


class Machine:
    """A folder that stands for /, with a Python of its own."""

    def __init__(self, root):
        self.root = root
        venv.create(root / "env", symlinks=True)
        self.site = next(root.glob("env/lib/python*/site-packages"))

    def install(self, folder, version=7, compiler="bin/amdclang++"):
        root = self.root / folder
        header = f"#define HIP_VERSION_MAJOR {version}\n#define HIP_VERSION (HIP_VERSION_MAJOR * 1)"
        write(root / "include/hip/hip_version.h", header)
        if compiler:
            write(root / compiler, "#!/bin/sh\n")
        return str(root)

    def install_torch(self, hip):
        write(self.site / "torch/__init__.py", "raise SystemExit('too slow to import')")
        write(self.site / "torch/version.py", f"cuda = '13.0'\nhip: Optional[str] = {hip!r}\n")

    def find(self, **environment):
        lines = ["cmake_minimum_required(VERSION 3.26)", f'include("{ROOT}/cmake/rocm.cmake")']
        lines += ["ep_find_rocm()", *(f'message("${{rocm_{field}}}")' for field in FIELDS)]
        write(self.root / "find.cmake", "\n".join(lines))
        options = [
            f"-DCMAKE_SYSROOT={self.root}",
            f"-DPython_EXECUTABLE={self.root}/env/bin/python",
        ]
        # Hides the environment's packages, as pip does during a build.
        write(self.root / "isolation/sitecustomize.py", "import sys\nsys.path.pop()")
        environment = {"PYTHONPATH": f"{self.root}/isolation", "PATH": "", **environment}
        ended = subprocess.run(
            [CMAKE, *options, "-P", self.root / "find.cmake"],
            env=environment,
            capture_output=True,
            text=True,
        )
        assert ended.returncode == 0, ended.stderr
        return dict(zip(FIELDS, ended.stderr.splitlines(), strict=True))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "a machine")


@pytest.mark.parametrize(
    ("folder", "compiler"),
    [
        ("opt/rocm", "bin/amdclang++"),
        ("opt/rocm", "llvm/bin/clang++"),
        ("opt/rocm-7.1.0", "lib/llvm/bin/amdclang++"),
        ("opt/rocm/core-7.12", "bin/hipcc"),
        ("usr", "bin/hipcc"),
    ],
)
def test_the_usual_places(machine, folder, compiler):
    root = machine.install(folder, compiler=compiler)
    assert machine.find() == {
        "root": root,
        "version": "7",
        "compiler": f"{root}/{compiler}",
        "flags": "" if folder == "usr" else f"--rocm-path={root}",
        "problem": "",
    }


def test_the_newest_of_torchs_major_version(machine):
    machine.install("usr", 5, "bin/hipcc")
    names = ("6.4.3", "7.2.0", "7.10.0")
    roots = [machine.install(f"opt/rocm-{name}", name[0]) for name in names]
    assert machine.find()["root"] == roots[2]
    (machine.root / "opt/rocm").symlink_to(roots[1])
    for hip, expected in ((None, "opt/rocm"), ("6.4.43484", "opt/rocm-6.4.3")):
        machine.install_torch(hip)
        assert machine.find()["root"] == str(machine.root / expected)


@pytest.mark.parametrize("variable", ["ROCM_PATH", "ROCM_HOME", "HIP_PATH", "PATH"])
def test_an_install_that_the_environment_names(machine, variable):
    machine.install("opt/rocm")
    root = machine.install("sw/hip", compiler="lib/llvm/bin/amdclang++")
    (machine.root / "view").mkdir()
    (machine.root / "view/amdclang++").symlink_to(f"{root}/lib/llvm/bin/amdclang++")
    value = str(machine.root / "view") if variable == "PATH" else root
    assert machine.find(**{variable: value})["root"] == root


def test_amds_pip_packages(machine):
    core = machine.install(machine.site / "_rocm_sdk_core", compiler="lib/llvm/bin/amdclang++")
    write(Path(core, "__init__.py"))
    write(Path(core, "lib/llvm/amdgcn/bitcode/ocml.bc"))
    write(machine.site / "rocm_sdk/__main__.py", "raise SystemExit('install rocm[devel]')")
    bitcode = f"--rocm-device-lib-path={core}/lib/llvm/amdgcn/bitcode"
    assert machine.find()["flags"] == f"--rocm-path={core};{bitcode}"

    system = machine.install("opt/rocm")
    assert machine.find()["root"] == system
    devel = machine.install(machine.site / "_rocm_sdk_devel")
    answer = f"import sys\nassert sys.argv[1:] == ['path', '--root']\nprint({devel!r})"
    write(machine.site / "rocm_sdk/__main__.py", answer)
    assert machine.find()["root"] == devel


def test_what_is_wrong_is_named(machine):
    assert machine.find()["problem"] == "ROCm was not found (set ROCM_PATH)"
    machine.install_torch("7.1.25424")
    machine.install("usr", 5, "bin/hipcc")
    machine.install("opt/rocm-6.4.3", 6)
    machine.install("opt/rocm", compiler=None)
    assert machine.find()["problem"].replace(str(machine.root), "") == (
        "/opt/rocm has neither amdclang++ nor hipcc, and /opt/rocm-6.4.3 has ROCm 6, but torch has"
        " 7, and /usr has ROCm 5, and ep needs 6 or later (ROCM_PATH can name another)"
    )
    machine.install("opt/rocm")
    assert machine.find(ROCM_PATH="/opt/rcom")["problem"].startswith("/opt/rcom lacks HIP's")


def test_the_build_takes_what_is_found(machine, tmp_path):
    root = machine.install("opt/rocm")
    write(Path(root, "include/hipblaslt/hipblaslt.h"))
    write(Path(root, "bin/amdclang++"), '#!/bin/sh\ncase "$*" in *gfx950*) exit 1; esac\n')
    command = [CMAKE, "-S", ROOT, "-B", tmp_path / "build", "-DEP_PYTHON=OFF", "-DEP_CUDA=OFF"]
    environment = os.environ | {"ROCM_PATH": root}
    subprocess.run(command, env=environment, check=True, capture_output=True)
    assert "hip (gfx90a gfx942), hipBLASLt" in (tmp_path / "build/backends.txt").read_text()
    assert (tmp_path / "build/hip_version.txt").read_text() == "7\n"

    command.append("-DEP_HIP_ARCHITECTURES=gfx942;gfx1100")
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode != 0 and "has gfx1100; ep needs 64-lane" in ended.stderr


LOADING = """if True:
    import ctypes, sys, torch, ep
    from ep._base import backends

    folder = sys.argv[1]
    backends._core.__file__ = f"{folder}/ep/_core.so"
    backends._core.create_gemm_engine = lambda path: ctypes.CDLL(path).ask()

    def load(hip):
        torch.version.hip = hip
        try:
            print(backends.load_gemm_engine("hip"))
        except ep.Error as error:
            print(error)

    load(None)
    load("6.4.1")
    ctypes.CDLL(f"{folder}/system/libamdhip64.so.7")
    ctypes.CDLL(f"{folder}/torch/_C.so")
    torch._C.__file__ = f"{folder}/torch/_C.so"
    load("7.1.0")
"""


def test_torchs_own_runtime_is_used(tmp_path):
    def build(name, source, *needs):
        write(tmp_path / "source.c", source)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        compiler = [*shlex.split(os.environ.get("CC", "gcc")), "-shared", "-fPIC"]
        linking = ["-Wl,--no-as-needed", *(tmp_path / each for each in needs)]
        subprocess.run(
            [*compiler, tmp_path / "source.c", *linking, "-o", tmp_path / name], check=True
        )

    build("system/libamdhip64.so.7", "int hipGetDevice() { return 1; }")
    build("torch/libamdhip64.so", "int hipGetDevice() { return 20; }")
    build("torch/libhipblaslt.so", "int hipblasLtCreate() { return 300; }")
    build("torch/libtorch_hip.so", "", "torch/libamdhip64.so", "torch/libhipblaslt.so")
    build("torch/_C.so", "", "torch/libtorch_hip.so")
    asking = "int ask() { return hipGetDevice() + hipblasLtCreate(); }"
    build("ep/libep_hip_lt.so", f"int hipGetDevice(), hipblasLtCreate(); {asking}")
    write(tmp_path / "ep/hip_version.txt", "7\n")

    ended = subprocess.run(
        [sys.executable, "-c", LOADING, tmp_path], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    other_vendor, other_version, answer = ended.stdout.splitlines()
    assert other_vendor.endswith("is not a ROCm build")
    assert "built with ROCm 7, but torch" in other_version and "has ROCm 6" in other_version
    assert answer == "320"
