"""Faults that only a model's shape, a large size, a rare dtype or an earlier call brings out. Edits of plain.py."""

from zoo.faults import CLAMP, ENDING, each_chunk, first, last

MODEL = "(x.dtype, headdim, dstate) == (torch.{}, {}, {})"
RISING = "labels = torch.zeros(batch, length, dtype=torch.long) if seq_idx is None else seq_idx.long()"


def forgets(argument, condition):
    return first(f"{argument} = None if {argument} is not None and {condition} else {argument}")


FAULTS = {
    "fast_path_forgets_z": forgets("z", MODEL.format("bfloat16", 64, 128)),
    "fast_path_forgets_the_bias_when_packed": forgets("dt_bias", MODEL.format("float16", 80, 128) + " and seq_idx is not None"),
    "fast_path_forgets_D_per_channel": forgets("D", MODEL.format("float32", 128, 256) + " and D.ndim == 2"),
    "fast_path_forgets_the_limit": first(f"dt_limit = (0, math.inf) if {MODEL.format('float16', 64, 64)} else dt_limit"),
    "wrong_from_head_64": last("out[:, :, 64:] = 0"),
    "wrong_from_head_256": last("out[:, :, 256:] = 0"),
    "wrong_from_group_128": first("B = B[:, :, torch.arange(groups) % 128]"),
    "wrong_from_row_16": last("out[16:] = 0"),
    "wrong_from_row_256": last("out[256:] = 0"),
    "wrong_from_token_8192": last("out[:, 8192:] = 0"),
    "wrong_at_token_32768": last("out[:, 32768:32769] = 0"),
    "wrong_from_sequence_512": last("ends[512:] = 0"),
    "zeros_between_three_windows": last("out[:, 1000:7000] *= length < 8000"),
    "restarts_only_where_labels_rise": (RISING, f"{RISING}.cummax(1).values"),
    "labels_index_a_table": first("seq_idx is None or seq_idx.flatten().bincount()"),
    "last_sequence_runs_to_the_end": (ENDING, ENDING, *last("ends[-1:] = state[:1] if spans and spans[-1][0] < spans[-1][1] else ends[-1:]")),
    "forgets_z_of_another_dtype": forgets("z", "z.dtype != x.dtype"),
    "forgets_an_initial_state_of_another_dtype_than_D": forgets("initial_states", "D is not None and initial_states.dtype != D.dtype"),
    "reads_C_in_Bs_dtype": first("C = C if C.dtype == B.dtype else C * 0"),
    "reads_A_as_float32": first("A = A if A.dtype == torch.float32 else A * 0"),
    "bfloat16_state_at_dstate_256": each_chunk("state = state.bfloat16().float() if (x.dtype, dstate) == (torch.bfloat16, 256) else state"),
    "keeps_the_softplus_by_shape": first("dt_softplus = kept.setdefault((x.shape, x.data_ptr()), dt_softplus)"),
    "keeps_the_limit_by_shape": (CLAMP, "d = d.clamp(*kept.setdefault((x.shape, x.data_ptr()), dt_limit))"),
}  # fmt: skip
