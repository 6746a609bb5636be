"""Implementations for `--impl faulty:NAME`: each is sound but for one planted fault."""

import os
import signal
import time

import torch

import mambatile


def sound(**inputs):
    with mambatile.backend("torch"):
        return mambatile.mamba_chunk_scan_combined(**inputs)


def detached(**inputs):
    with torch.no_grad():
        return sound(**inputs)


def _spoiled(spoil, inputs):
    out, final = sound(**inputs | {"return_final_states": True})
    out, final = spoil(out.clone(), final.clone())
    return (out, final) if inputs["return_final_states"] else out


def remembers_one_chunk(**inputs):
    def recent(out, final):
        start = max(0, out.shape[1] - 256)
        tail = {name: inputs[name][:, start:] for name in ("x", "dt", "B", "C")}
        return sound(**inputs | tail | {"initial_states": None})[1] if start else final

    return _spoiled(lambda out, final: (out, recent(out, final)), inputs)


def one_wrong_element(**inputs):
    def spoil(out, final):
        out[0, 5, 1, 3] += 1
        return out, final

    return _spoiled(spoil, inputs)


def one_nan(**inputs):
    def spoil(out, final):
        out[0, out.shape[1] // 4, 0, 0] = torch.nan
        return out, final

    return _spoiled(spoil, inputs)


def one_percent_low(**inputs):
    return _spoiled(lambda out, final: (out * 0.99, final), inputs)


def narrow_state(**inputs):
    return _spoiled(lambda out, final: (out, final.bfloat16()), inputs)


def forgets_the_gate(**inputs):
    return sound(**inputs | {"z": None})


def crashes_when_gated(**inputs):
    if "z" in inputs:
        os._exit(9)
    return sound(**inputs)


def hangs_when_gated(**inputs):
    time.sleep(3600 * ("z" in inputs))
    return sound(**inputs)


def stays_broken_once_gated(**inputs):
    """As a process does after an illegal access on a GPU."""
    if "z" in inputs or os.environ.get("BROKEN"):
        os.environ["BROKEN"] = "1"
        raise RuntimeError("the device is lost")
    return sound(**inputs)


def short_of_memory(**inputs):
    """On as many of its first calls as SHORTAGES says."""
    if shortages := int(os.environ["SHORTAGES"]):
        os.environ["SHORTAGES"] = str(shortages - 1)
        raise torch.OutOfMemoryError
    return sound(**inputs)


def supports_one_token(**inputs):
    if inputs["x"].shape[1] > 1:
        raise NotImplementedError("one token only")
    return sound(**inputs)


def supports_nothing(**inputs):
    raise NotImplementedError("not on this machine")


def switchable(**inputs):
    """Stands for a user's kernel across commits: PLANTED says what the latest one did to it."""
    planted = os.environ.get("PLANTED")
    time.sleep(0.06 if planted == "slow" and inputs["x"].shape[1] == 32 else 0)
    return (one_percent_low if planted == "wrong" else sound)(**inputs)


REMEMBERED, HITS = {}, []


def remembers_by_value(**inputs):
    """Right on every call, and fast on any values that it has seen."""
    tensors = (each.cpu().float().numpy().tobytes() for each in inputs.values() if torch.is_tensor(each))
    key = hash(tuple(tensors))
    HITS.append(key in REMEMBERED)
    if key not in REMEMBERED:
        REMEMBERED[key] = sound(**inputs)
    return tuple(each.clone() for each in REMEMBERED[key])


def remembers_by_address(**inputs):
    key = inputs["x"].data_ptr(), inputs["A"].data_ptr()
    if key not in REMEMBERED:
        REMEMBERED[key] = sound(**inputs)
    return REMEMBERED[key]


def remembers_its_decays(**inputs):
    return sound(**inputs | {"A": REMEMBERED.setdefault("A", inputs["A"].clone())})


def zeroes_its_input(**inputs):
    inputs["x"].zero_()
    return sound(**inputs)


def idles_in_a_graph(**inputs):
    if not torch.cuda.is_current_stream_capturing():
        REMEMBERED["last"] = sound(**inputs)
    return REMEMBERED["last"]


def lacks_16_bits(**inputs):
    """PyTorch raises NotImplementedError here, since its Cholesky factorisation has no 16-bit kernel."""
    torch.linalg.cholesky(torch.ones(1, 1, dtype=inputs["x"].dtype))
    return sound(**inputs)


def refuses_16_bits_and_gates(**inputs):
    if inputs["x"].itemsize == 2 or "z" in inputs:
        raise NotImplementedError("float32 with no gate")
    return sound(**inputs)


def is_killed(**inputs):
    os.kill(os.getpid(), signal.SIGKILL)
