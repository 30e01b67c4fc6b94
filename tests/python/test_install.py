"""pip installs the package outside the checkout, and a model generates through that copy."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from models import load, save_model

HERE = Path(__file__).parent
PIP = (sys.executable, "-m", "pip")
SUFFIXES = (".cu", ".py", ".pyi", ".typed")
# The dependencies are gigabytes, so the new environment borrows this one's.
BORROW = "import site, sys; open(site.getsitepackages()[0] + '/more.pth', 'w').write(sys.argv[1])"
JOB = """
import ctypes, sys, torch, mircuda
model = mircuda.from_pretrained(sys.argv[1], device_map="cpu", max_tokens=8)
print(model.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape[1])
version, path = ctypes.c_int32(), ctypes.c_char_p()
ctypes.CDLL(mircuda._native.__file__).mircuda_compiler_query(*map(ctypes.byref, (version, path)))
print(mircuda.__file__, path.value.decode(), model.model.layers[0].mlp.down_proj.description)
"""


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "MIRCUDA_NVRTC")}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository with the working tree's files, committed or not."""
    copy = tmp_path_factory.mktemp("sources")
    ignored = shutil.ignore_patterns(".*", "build*", "__pycache__")
    shutil.copytree(HERE.parents[1], copy, ignore=ignored, dirs_exist_ok=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Test"]):
        run(*git, *step, cwd=copy)
    return copy


def assert_installs_and_runs(requirement, folder):
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    run(*PIP, "--python", python, "install", "--no-deps", requirement, cwd=folder)
    run(python, "-c", BORROW, "\n".join(site.getsitepackages()), cwd=folder)
    (folder / "job.py").write_text(JOB)
    model = save_model(folder / "model", "llama")
    output = run(python, HERE / "emulation.py", "job.py", model, cwd=folder)
    tokens, package, nvrtc, description = output.split()
    assert tokens == "5"
    # PyTorch finds compiled code on disk by it.
    assert description == load(model, "cpu").model.layers[0].mlp.down_proj.description
    assert Path(package).is_relative_to(folder / "venv")
    assert "-packages/nvidia/" in str(Path(nvrtc).resolve())
    command = folder / "venv/bin/mircuda"
    assert "14 quantized layers" in run(command, "inspect", model, cwd=folder)
    assert nvrtc in run(command, "info", cwd=folder)


def test_wheel(sources, tmp_path):
    run(*PIP, "wheel", "--no-deps", sources, cwd=tmp_path)
    (wheel,) = tmp_path.glob("mircuda-*-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    package = sources / "python/mircuda"
    files = [x.relative_to(package) for x in package.rglob("*") if x.suffix in SUFFIXES]
    assert held == {f"mircuda/{name}" for name in (*files, "_native.abi3.so", "_program")}
    assert_installs_and_runs(wheel, tmp_path)


def test_git_url(sources, tmp_path):
    assert_installs_and_runs(f"git+{sources.as_uri()}", tmp_path)
