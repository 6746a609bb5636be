"""A project's settings, its starter grid and its workflow. No file or table that exists is replaced."""

import json
import os
import re
import sys
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata, resources, util
from pathlib import Path

import jinja2

from mambatile_suites.core import grids, project, registry, selection
from mambatile_suites.core.case import NamedCase
from mambatile_suites.core.gridfile import DEVICES, as_shapes
from mambatile_suites.core.status import CannotJudgeError
from mambatile_suites.core.supports import Supports

GRID, WORKFLOW = Path("mambatile-grid.toml"), Path(".github", "workflows", "mambatile.yml")
UNKNOWN_ACTION = "OWNER/mambatile@COMMIT"
MOST_STARTERS = 6  # cases of one operator on one kind of device


@dataclass(frozen=True)
class Member:
    """An implementation that the project is to list."""

    name: str
    function: str
    operator: str
    supports: Supports


def write_all(
    impls: Sequence[str], operators: Sequence[str], declared: str, source: Sequence[Path], action: str | None
) -> Iterator[str]:
    """Yield a line for each file. Everything is made before anything is written."""
    settings = Path(project.FILE)
    if settings.is_file() and project.read_settings(settings):
        raise CannotJudgeError(f"{settings} has [tool.mambatile] already. Edit it there; nothing was written.")
    action = action or _installed_action()
    if not re.fullmatch(r"[\w.-]+/[\w.-]+@[\w./-]+", action):
        raise CannotJudgeError(f"--action is {action!r}. Write mambatile's repository on GitHub as {UNKNOWN_ACTION}.")
    folders = list(source) or _source_folders(impls)
    sys.path[:0] = [str(folder.resolve()) for folder in folders]
    project.offer(operators)
    members = _members(impls, [registry.load(name).name for name in operators], declared)
    top = _repository_top()
    texts = {GRID: _grid(members), Path(os.path.relpath(top / WORKFLOW)): _workflow(action, top)}
    table = _appendix(settings, _table(members, [each for each in operators if ":" in each], declared, folders))

    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("x", encoding="utf-8", newline="\n") as file:
                file.write(text)
        except FileExistsError:
            yield f"Kept {path}, which exists."
        else:
            yield f"Wrote {path}" + f". Put mambatile's repository in the place of {action}." * (UNKNOWN_ACTION in text)
    with settings.open("ab") as binary:
        binary.write(table)
    yield f"Added [tool.mambatile] to {settings}: " + ", ".join(f"{each.name} ({each.operator})" for each in members)


def _source_folders(impls: Sequence[str]) -> list[Path]:
    """Return the subfolders that hold these implementations' packages."""
    found: dict[Path, None] = {}
    for module in dict.fromkeys(impl.partition(":")[0].partition(".")[0] for impl in impls):
        if not module.isidentifier() or Path(module, "__init__.py").is_file() or Path(f"{module}.py").is_file():
            continue
        places = [path.parent for path in Path().glob(f"[!.]*/{module}.py")]
        places += [path.parent.parent for path in Path().glob(f"[!.]*/{module}/*.py")]
        # An installed copy may have compiled parts that the source folder lacks.
        spec = util.find_spec(module)
        if len(set(places)) == 1 and not (spec and spec.origin and "site-packages" in Path(spec.origin).parts):
            found[places[0]] = None
    return list(found)


def _members(impls: Sequence[str], among: Sequence[str], declared: str) -> list[Member]:
    members: dict[str, Member] = {}
    for impl in dict.fromkeys(impls):
        if ":" not in impl:
            raise CannotJudgeError(f"--impl is {impl!r}. Give your own module:function.")
        [operator] = selection.owners(impl, among)
        supports = registry.declaration_of(impl, declared)
        supports.check(registry.load(operator).case)
        name = re.sub(r"[^A-Za-z0-9._]+", "-", f"{impl.partition(':')[0].partition('.')[0]}-{impl.partition(':')[2]}")
        name = name.strip("-_.") or "kernel"
        name += f"-{len(members) + 1}" * (name in members)
        members[name] = Member(name, impl, operator, supports)
    return list(members.values())


def _table(members: Sequence[Member], operators: Sequence[str], declared: str, folders: Sequence[Path]) -> str:
    def quoted(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    source = [Path(os.path.relpath(folder)).as_posix() for folder in folders]
    keys = {"operators": operators, "source": source, "grids": [GRID.name], "baselines": "baselines"}
    lines = ["[tool.mambatile]", *(f"{key} = {quoted(value)}" for key, value in keys.items() if value), ""]
    lines += ["# Baselines are stored under these names. A function may move, as long as its name stays."]
    lines += ["[tool.mambatile.implementations]"]
    for each in members:
        fields = {"function": each.function, "operator": each.operator, "supports": declared}
        inline = ", ".join(f"{key} = {quoted(value)}" for key, value in fields.items() if value)
        lines.append(f"{quoted(each.name) if '.' in each.name else each.name} = {{ {inline} }}")
    return "\n".join(lines) + "\n"


def _appendix(path: Path, table: str) -> bytes:
    """Return the bytes that add a table to this file, with the file's own line ends."""
    before = path.read_bytes() if path.exists() else b""
    text = "\n" * (bool(before) + bool(before and not before.endswith(b"\n"))) + table
    added = text.replace("\n", "\r\n" if b"\r\n" in before else "\n").encode()
    try:
        tomllib.loads((before + added).decode("utf-8-sig"))
    except ValueError as error:
        raise CannotJudgeError(f"{path} cannot take the table ({error}). Add it yourself:\n\n{table}") from None
    return added


def _grid(members: Sequence[Member]) -> str:
    parts = ["# What `mambatile run` times. A shape is every combination of its lists. Put your own sizes here.\n"]
    parts += ['name = "main"  # of its baselines\n']
    for on_gpu in (True, False):
        cases = dict.fromkeys(case for member in members for case in _starters(member, on_gpu))
        parts += ["\n" + shape for shape in as_shapes(list(cases), DEVICES[on_gpu])]
    return "".join(parts)


def _starters(member: Member, on_gpu: bool) -> list[NamedCase]:
    """Return some of the operator's usual cases, moved inside what the implementation takes."""
    usual = grids.select(registry.load(member.operator).default_grids[not on_gpu])
    fitted = list(dict.fromkeys(filter(None, map(member.supports.fit, usual))))
    if not fitted:
        raise CannotJudgeError(f"The declaration of {member.function} leaves no case of {member.operator} to time.")
    count = min(len(fitted), MOST_STARTERS)
    return [fitted[index * (len(fitted) - 1) // max(1, count - 1)] for index in range(count)]


def _workflow(action: str, top: Path) -> str:
    text = resources.files(__package__).joinpath("workflow.yml.j2").read_text(encoding="utf-8")
    # GitHub's own expressions have Jinja's usual delimiters.
    template = jinja2.Template(text, variable_start_string="<<", variable_end_string=">>", keep_trailing_newline=True)
    repository, _, revision = action.partition("@")
    folder = Path.cwd().relative_to(top).as_posix()
    baselines = Path(folder, "baselines").as_posix()
    paths = {"folder": json.dumps(folder), "baselines": json.dumps(baselines)}
    return str(template.render(repository=repository, revision=revision, **paths))


def _repository_top() -> Path:
    return next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / ".git").exists()), Path.cwd())


def _installed_action() -> str:
    """Return the repository and commit on GitHub that pip installed mambatile from, if it did."""
    records = (each.read_text("direct_url.json") for each in metadata.distributions(name="mambatile"))
    origin = json.loads(next(filter(None, records), "{}"))
    found = re.search(r"github\.com[:/]([\w.-]+/[\w.-]+?)(\.git)?/?$", origin.get("url", ""))
    return f"{found[1]}@{origin['vcs_info']['commit_id']}" if found and "vcs_info" in origin else UNKNOWN_ACTION
