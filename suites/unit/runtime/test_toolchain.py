import os
import subprocess
import sys
from importlib import metadata

import pytest
from stand_in_toolkits import linux_only, script, toolkit

from mambatile.runtime import tileiras, toolchain
from mambatile.runtime.driver import Card, Driver
from mambatile.runtime.tileiras import CHOICE, PIP_PACKAGES
from mambatile.runtime.toolchain import find_tileiras, obstacle, tileiras_problem

pytestmark = linux_only
INSTALL = "nvidia-cuda-tileiras==13.4.92 nvidia-cuda-nvcc==13.4.92 nvidia-nvvm==13.4.92"


def forget():
    for function in (find_tileiras, obstacle, toolchain.compile_obstacle):
        function.cache_clear()


@pytest.fixture
def pip(monkeypatch, tmp_path):
    """A machine with no compiler anywhere. The result holds the versions of pip's compiler packages."""
    import cuda.tile._compile  # noqa: F401 - before the machine is emptied

    versions = {}

    def version(name, real=metadata.version):
        return versions.get(name) or real("no-such-distribution" if name in PIP_PACKAGES else name)

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr(tileiras, "TOOLKITS", tmp_path / "local")
    monkeypatch.setattr(toolchain, "find_driver", lambda: None)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PATH", str(tmp_path / "first/bin") + os.pathsep + str(tmp_path / "second/bin"))
    for name in (CHOICE, *tileiras.TOOLKIT_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    forget()
    yield versions
    forget()


def test_a_missing_compiler_is_named_with_the_command_that_installs_it(pip):
    assert find_tileiras() is None
    assert "is not among pip's packages" in obstacle(90).cause
    assert obstacle(90).fix.endswith(INSTALL)


def test_release_13_2_is_too_old_for_hopper_alone(pip, tmp_path):
    toolkit(tmp_path / "first", "13.2.86")
    assert "too old: sm_90 needs 13.3" in obstacle(90).cause
    assert [obstacle(arch) for arch in (80, 100, 120)] == [None] * 3


def test_a_gpu_before_ampere_or_beyond_the_compiler_is_an_obstacle(pip, tmp_path):
    toolkit(tmp_path / "first")
    assert obstacle(75).fix == "export MAMBATILE_BACKEND=torch"
    assert "does not know sm_130" in obstacle(130).cause


def test_an_old_driver_stops_running_but_not_compiling(pip, tmp_path, monkeypatch):
    toolkit(tmp_path / "first")
    monkeypatch.setattr(toolchain, "find_driver", lambda: Driver("550.54", (12, 4), [Card("H100", 90)]))
    assert "550.54" in obstacle(90).cause
    assert toolchain.compile_obstacle(90) is None


def test_a_cutile_that_does_not_import_is_an_obstacle(pip, tmp_path, monkeypatch):
    toolkit(tmp_path / "first")
    monkeypatch.setitem(sys.modules, "cuda.tile", None)
    assert obstacle(90).cause.startswith("cuTile does not import: ModuleNotFoundError")


@pytest.mark.parametrize("part", ["ptxas", "libnvvm"])
@pytest.mark.parametrize(("version", "said"), [("13.0.88", "loads {} 13.0.88"), (None, "finds no {}")])
def test_a_part_that_is_absent_or_of_another_release_is_a_mismatch(pip, tmp_path, part, version, said):
    toolkit(tmp_path / "first", **{part: version})
    assert said.format(part) in obstacle(90).cause


def test_parts_of_one_release_may_differ_in_their_patch_number(pip, tmp_path):
    toolkit(tmp_path / "first", "13.3.36", ptxas="13.3.73", libnvvm="13.3.73")
    assert obstacle(90) is None
    assert find_tileiras().build == "13.3.36 stand.in_, ptxas 13.3.73, libnvvm 13.3.73"


def test_older_cuda_parts_on_path_and_in_pip_raise_no_alarm(pip, tmp_path):
    toolkit(tmp_path / "first", "13.0.88").unlink()
    toolkit(tmp_path / "local/cuda", "13.0.88").unlink()
    pip.update({"nvidia-cuda-nvcc": "13.0.88", "nvidia-nvvm": "13.0.88"})
    good = toolkit(tmp_path / "second")
    assert (find_tileiras().path, obstacle(90)) == (good, None)


def test_a_linked_compiler_takes_the_parts_beside_its_target(pip, tmp_path):
    toolkit(tmp_path / "first", "13.0.88").unlink()
    (tmp_path / "first/bin/tileiras").symlink_to(toolkit(tmp_path / "elsewhere"))
    assert obstacle(90) is None


def test_a_wrapper_script_around_the_real_compiler_raises_no_alarm(request, tmp_path):
    real = find_tileiras().path
    request.getfixturevalue("pip")
    toolkit(tmp_path / "second", "13.0.88").unlink()
    wrapper = script(tmp_path / "first/bin/tileiras", f'exec "{real}" "$@"')
    assert (find_tileiras().path, obstacle(90)) == (wrapper, None)


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"])
def test_a_variable_that_names_an_older_toolkit_is_blamed(pip, tmp_path, monkeypatch, variable):
    toolkit(tmp_path / "first")
    toolkit(tmp_path / "old", "13.0.88")
    monkeypatch.setenv(variable, str(tmp_path / "old"))
    assert f"because {variable} is set" in obstacle(90).cause
    assert obstacle(90).fix == f"unset {variable}"


def test_pips_compiler_comes_first_and_never_sees_cuda_home(pip, tmp_path, monkeypatch):
    toolkit(tmp_path / "first", "13.0.88")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "first"))
    pip.update(dict.fromkeys(PIP_PACKAGES, "13.4.92"))
    path = toolkit(tmp_path / "site/nvidia/cu13")
    assert (find_tileiras().path, find_tileiras().origin, obstacle(90)) == (path, "pip", None)


def test_pip_packages_of_two_releases_are_named_as_the_cause(pip, tmp_path):
    pip.update(dict.fromkeys(PIP_PACKAGES, "13.4.92") | {"nvidia-nvvm": "13.0.88"})
    toolkit(tmp_path / "site/nvidia/cu13")
    assert "mismatched" in obstacle(90).cause
    assert "nvidia-nvvm 13.0.88" in obstacle(90).cause


def test_the_newest_default_toolkit_is_the_last_resort(pip, tmp_path):
    toolkit(tmp_path / "local/cuda-13.9", "13.9.1")
    newest = toolkit(tmp_path / "local/cuda-13.10", "13.10.1")
    assert find_tileiras().path == newest


def test_a_compiler_that_does_not_run_is_an_obstacle(pip, tmp_path):
    script(tmp_path / "first/bin/tileiras", "exit 127")
    assert "does not answer --version" in obstacle(90).cause


def test_a_choice_that_names_nothing_is_not_replaced_by_another_compiler(pip, tmp_path, monkeypatch):
    toolkit(tmp_path / "first")
    monkeypatch.setenv(CHOICE, str(tmp_path / "typo"))
    assert find_tileiras() is None
    assert tileiras_problem(90).fix == f"unset {CHOICE}"


def test_the_fix_for_a_bad_choice_also_installs_where_no_other_compiler_exists(pip, tmp_path, monkeypatch):
    monkeypatch.setenv(CHOICE, str(toolkit(tmp_path / "old", "13.2.86")))
    fix = tileiras_problem(90).fix
    assert fix.startswith(f"unset {CHOICE} && ")
    assert fix.endswith(INSTALL)


@pytest.mark.skipif(bool(os.environ.get(CHOICE)), reason="cuTile's own search has been replaced")
@pytest.mark.parametrize("folders", [["first", "second", "home"], ["home"]])
def test_our_search_finds_what_cutiles_own_finds(pip, tmp_path, monkeypatch, folders):
    from cuda.tile._compile import _find_compiler_bin

    for folder in folders:
        toolkit(tmp_path / folder)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    theirs, ours = _find_compiler_bin.__wrapped__(), find_tileiras()
    assert (str(ours.path), bool(ours.toolkit_variables)) == (theirs.path, theirs.pass_cuda_home_var)


def test_a_chosen_compiler_is_run_even_where_cutile_has_cached_anothers_cubin(tmp_path):
    chosen = toolkit(tmp_path / "chosen", "13.4.1", compiling='echo "chosen, CUDA_HOME=$CUDA_HOME" > "$3"')
    code = f"""
import os, torch
from mambatile.runtime import export, toolchain
from mambatile_suites.doctor.small_kernel import product_launch

launch, _ = product_launch(torch.device("cpu"))
assert export.export(launch, 80, "cubin").startswith(b"\\x7fELF")
os.environ.update({CHOICE}={str(chosen)!r}, CUDA_HOME="/an/older/toolkit")
for function in (toolchain.find_tileiras, toolchain.compile_obstacle, toolchain.apply_choice):
    function.cache_clear()
print(export.export(launch, 80, "cubin").decode().strip())
"""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "CUDA_TILE_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout == "chosen, CUDA_HOME=\n", done.stderr
