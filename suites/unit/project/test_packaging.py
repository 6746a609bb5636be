"""What a wheel holds. It is built from a copy of the checkout, with a baseline and data files planted in it."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytest.importorskip("hatchling")

ROOT = Path(__file__).parents[3]
PLANTED = {
    "baselines/card/stack/quick.json": "mambatile_suites/stored_baselines/card/stack/quick.json",
    "suites/mambatile_suites/report/planted.md.j2": "mambatile_suites/report/planted.md.j2",
    "suites/mambatile_suites/benchmarks/planted.ini": "mambatile_suites/benchmarks/planted.ini",
}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for folder in ("kernels", "reference", "suites"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    for path in PLANTED:
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        (copy / path).touch()
    return copy


def build(checkout, hook, into):
    code = f"import sys, hatchling.build as backend; print(backend.{hook}(sys.argv[1]))"
    name = subprocess.check_output([sys.executable, "-c", code, into], cwd=checkout, text=True).strip()
    with zipfile.ZipFile(into / name) as wheel:
        wheel.extractall(into / "site")
    return into / "site"


@pytest.fixture(scope="module")
def site(checkout, tmp_path_factory):
    return build(checkout, "build_wheel", tmp_path_factory.mktemp("wheel"))


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_the_wheel_holds_three_whole_packages_and_not_the_unit_tests(checkout, site):
    packages = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert packages == {"mambatile", "mambatile_reference", "mambatile_suites"}
    for source in ("kernels/mambatile", "reference/mambatile_reference", "suites/mambatile_suites"):
        assert files(checkout / source) <= files(site / Path(source).name)
    assert not list(site.rglob("test_packaging.py"))


def test_the_wheel_holds_the_baselines_and_data_files(site):
    assert set(PLANTED.values()) <= files(site)


def test_an_installed_wheel_knows_the_stacks_by_name(site):
    code = "from mambatile_suites.stacks.locks import *; print(*lock_names()); print(FOLDER)"
    names, folder = subprocess.check_output([sys.executable, "-B", "-c", code], cwd=site, text=True).splitlines()
    assert names == "disclosed torch2.11"
    assert Path(folder).is_relative_to(site.resolve())


def test_an_editable_install_points_at_the_source_roots_and_copies_nothing(checkout, tmp_path):
    (pointer,) = (path for path in build(checkout, "build_editable", tmp_path).iterdir() if path.suffix != ".dist-info")
    roots = [Path(line) for line in pointer.read_text(encoding="utf-8").splitlines()]
    assert roots == [checkout / "kernels", checkout / "reference", checkout / "suites"]
