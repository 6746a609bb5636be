"""Tokens per second of a Transformers Mamba-2 model with random weights, on our operators and on mamba_ssm's.

Both sides are the same model under `patch_transformers`. mamba_ssm's has causal-conv1d, as its users have.
Run it with `python -m mambatile_suites.throughput`.
"""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Annotated, Any

import torch
import typer

from mambatile.integrations.transformers import patch_transformers
from mambatile.runtime.launch import gpu_of
from mambatile.runtime.timing import Stopwatch
from mambatile_reference.peers import CAUSAL_CONV1D, MAMBA_SSM, mamba_serving
from mambatile_suites.bench.configurations import Sources
from mambatile_suites.bench.job import Entry
from mambatile_suites.bench.measure import running
from mambatile_suites.bench.plan import stored_records
from mambatile_suites.core.case import DTYPES
from mambatile_suites.core.device import usable_device
from mambatile_suites.core.implementation import OURS, on_backend
from mambatile_suites.core.registry import operator_of, resolve
from mambatile_suites.core.status import CannotJudgeError, Status
from mambatile_suites.operators.scan.case import Case
from mambatile_suites.operators.scan.grids import MAMBA2_2_7B
from mambatile_suites.stacks.current import current_stack

Side = Callable[[], AbstractContextManager[object]]
PREFILL = Case.parse(MAMBA2_2_7B)
LAYERS, VOCABULARY = 64, 50288
DECODE_BATCHES, PROMPT = (1, 64), 64
ROUNDS, SAMPLES = 3, 3


@dataclass
class Row:
    work: str
    tokens: int  # in one call
    seconds: dict[str, list[float]] = field(default_factory=dict)

    def __str__(self) -> str:
        ours, theirs = (self.tokens / median(self.seconds[side]) for side in (OURS, MAMBA_SSM.name))
        return f"| {self.work} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f}x |"


def build(case: Case, layers: int, vocabulary: int, device: torch.device, seed: int = 0) -> Any:
    try:
        from transformers import AutoModelForCausalLM, Mamba2Config
    except ImportError:
        raise CannotJudgeError("Transformers is not installed. Install it with: pip install transformers") from None

    sizes = {"num_heads": case.heads, "head_dim": case.headdim, "n_groups": case.groups, "state_size": case.dstate}
    sizes |= {"hidden_size": case.heads * case.headdim // 2, "chunk_size": case.chunk_size, "vocab_size": vocabulary}
    config = Mamba2Config.from_dict({**sizes, "num_hidden_layers": layers, "tie_word_embeddings": True})
    torch.manual_seed(seed)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, DTYPES[case.dtype])).eval()


def require_peers(device: torch.device) -> None:
    if absence := MAMBA_SSM.absence() or (device.type == "cuda" and CAUSAL_CONV1D.absence()):
        raise CannotJudgeError(absence)


def peers_entry(case: Case, device: torch.device) -> Entry:
    """Return mamba_ssm in the configuration that `mambatile bench` would give it."""
    space = resolve(MAMBA_SSM.name, device, operator_of(case).name).space
    assert space is not None
    sources = Sources(gpu_of(device), current_stack(), None, stored_records(None, device), tuned=False)
    return sources.entry(MAMBA_SSM.name, space, case, has_autotuner=True)


def sides(model: Any, case: Case, device: torch.device) -> dict[str, Side]:
    entry, theirs = peers_entry(case, device), mamba_serving.operators()

    @contextmanager
    def on_ours() -> Iterator[None]:
        with on_backend("auto"), patch_transformers(model):
            yield

    @contextmanager
    def on_theirs() -> Iterator[None]:
        with running(entry, device), patch_transformers(model, theirs):
            yield

    return {OURS: on_ours, MAMBA_SSM.name: on_theirs}


@torch.no_grad()
def measure(model: Any, sides: dict[str, Side], case: Case, batches: tuple[int, ...]) -> Iterator[Row]:
    device, stopwatch = model.device, Stopwatch(model.device)

    def tokens(*sizes: int) -> torch.Tensor:
        return torch.randint(model.config.vocab_size, sizes, device=device)

    def by_the_clock(call: Callable[[], object]) -> Callable[[], list[float]]:
        call()
        return lambda: [_wall_seconds(call, device) for _ in range(SAMPLES)]

    def in_a_graph(call: Callable[[], object]) -> Callable[[], list[float]]:
        timed = stopwatch.prepare(call)
        if timed.timer == "events":
            raise CannotJudgeError("This version of Transformers cannot capture a decode step in a CUDA graph.")
        return partial(stopwatch.samples, timed, SAMPLES)

    def race(row: Row, call: Callable[[], object], timer: Callable[..., Callable[[], list[float]]]) -> Row:
        samplers = {}
        for turn in range(ROUNDS):
            for name, side in list(sides.items())[:: 1 if turn % 2 else -1]:
                with side():
                    if name not in samplers:
                        samplers[name] = timer(call)
                    row.seconds.setdefault(name, []).extend(samplers[name]())
        return row

    prefill = partial(model, tokens(case.batch, case.length), use_cache=True, logits_to_keep=1)
    yield race(Row(f"Prefill, {case.batch} x {case.length} tokens", case.batch * case.length), prefill, by_the_clock)
    named = "cache" if "cache" in inspect.signature(model.forward).parameters else "cache_params"  # as in 5.17
    for batch in batches:
        with sides[OURS]():
            cache = model(tokens(batch, PROMPT), use_cache=True, logits_to_keep=1)[named]
        decode = partial(model, tokens(batch, 1), use_cache=True, **{named: cache})
        yield race(Row(f"Decode, batch {batch}, eager", batch), decode, by_the_clock)
        yield race(Row(f"Decode, batch {batch}, in a CUDA graph", batch), decode, in_a_graph)


def _wall_seconds(call: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def main(layers: Annotated[int, typer.Option(min=1, help="Mamba-2 2.7B has 64.")] = LAYERS) -> None:
    """Print prefill and decode tokens per second at Mamba-2 2.7B's size, as a Markdown table."""
    try:
        device = usable_device(require_gpu=True)
        require_peers(device)
        model = build(PREFILL, layers, VOCABULARY, device)
        both = sides(model, PREFILL, device)
        print(f"{sum(each.numel() for each in model.parameters()) / 1e9:.2f}B parameters on {gpu_of(device).name}\n")
        print(f"| Tokens per second | {OURS} | {MAMBA_SSM.name} | Gain |\n|---|---:|---:|---:|")
        for row in measure(model, both, PREFILL, DECODE_BATCHES):
            print(row, flush=True)
    except CannotJudgeError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(Status.CANNOT_JUDGE) from None


if __name__ == "__main__":
    typer.run(main)
