"""Faulty and sound backward passes, as edits of backward.py: (old text, new text, ...). Each forward pass is right."""

BEGIN, END = "heads, groups = x.shape[2], B.shape[2]", "return dx, ddt, dA"
CHUNK, DECAY = "dots = operand(u, x) @ operand(xc, x).mT", "decay = within + reads + writes + through"
PASS = "H = whole * H + operand(u * carried, x).mT @ operand(Cc, x)"
MASK, SLOPE = "(free < dt_limit[0]) | (free > dt_limit[1])", "ddt * torch.sigmoid(raw)"
OF_A, OF_BIAS, OF_D = "(da * d).sum((0, 1))", "ddt.sum((0, 1))", "(dy * x.float()).sum((0, 1))"
GROUPS, GATE = "each.unflatten(2, (groups, -1)).sum(3)", "dy * ungated * opened * (1 + z.float() * (1 - opened))"
APPLY, SAVE = "out, final = Scan.apply(", "ctx.options, ctx.ungated = (size, dt_softplus, dt_limit), y"
OPERAND = "def operand(tensor, like):\n    return tensor"


def first(statement):
    return BEGIN, f"{BEGIN}; {statement}"


def last(statement):
    return END, f"{statement}; {END}"


def each_chunk(statement):
    return CHUNK, f"{statement}; {CHUNK}"


def afterwards(statement):
    return PASS, f"{PASS}; {statement}"


def decay(formula):
    return DECAY, f"decay = {formula}"


def off_if(condition, name="dx"):
    return last(f"{name}[-1, -1, -1] *= 0.5 if {condition} else 1")


def operands(formula):
    return OPERAND, OPERAND.replace("return tensor", f"return {formula}")


STEPS = {
    "clamped_steps_get_a_gradient": (MASK, "free != free"),
    "only_the_lower_limit_masks": (MASK, "free < dt_limit[0]"),
    "the_default_limit_does_not_mask": (MASK, f"({MASK}) & (dt_limit != (0.0, math.inf))"),
    "a_step_of_0_is_masked": (MASK, "(free <= dt_limit[0]) | (free > dt_limit[1])"),
    "the_mask_comes_before_the_softplus": (MASK, "((free < dt_limit[0]) | (raw > dt_limit[1]))"),
    "ddt_divides_by_the_step": ("(xc * HB).sum(3)", "(xc * dc * HB).sum(3) / dc[..., 0]"),
    "ddt_divides_by_the_step_plus_eps": ("(xc * HB).sum(3)", "(xc * dc * HB).sum(3) / (dc[..., 0] + 1e-12)"),
    "no_softplus_slope": (SLOPE, "ddt"),
    "slope_of_the_step": (SLOPE, "ddt * torch.sigmoid(free)"),
    "slope_without_the_bias": (SLOPE, "ddt * torch.sigmoid(dt.float())"),
    "slope_overflows": (SLOPE, "ddt * raw.exp() / (1 + raw.exp())"),
    "slope_of_0_past_20": (SLOPE, f"{SLOPE} * (raw < 20)"),
    "slope_of_1_past_3": (SLOPE, f"torch.where(raw > 3, ddt, {SLOPE})"),
    "ddt_lacks_the_decay": ("dd + A.float() * da", "dd"),
    "ddt_has_the_decay_in_base_2": ("dd + A.float() * da", "dd + A.float() * da * math.log(2)"),
    "ddt_in_bfloat16": last("ddt = ddt.bfloat16().float()"),
}
DECAYS = {
    "decay_lacks_the_states": decay("within + reads + writes"),
    "decay_lacks_the_writes": decay("within + reads + through"),
    "decay_lacks_the_reads": decay("within + writes + through"),
    "decay_counts_its_own_write": ("cumsum(2), (1, -1))", "cumsum(2), (0, 0))"),
    "decay_lacks_its_own_read": decay("within + reads - (u * read).sum(3) + writes + through"),
    "decay_lacks_the_final_states": decay("within + reads + writes + through * (H is not dfinal)"),
    "decay_lacks_the_initial_states": decay("within + reads + writes + through * (part.start > 0)"),
    "decay_passes_a_restart": ("(whole * operand(H, x)", "(g[:, :, -1:].exp() * operand(H, x)"),
    "pairs_overflow_above_the_diagonal": (
        "pairs = dots * scores * left",
        "pairs = dots * scores * (left > 0) * (g - g.mT).exp()",
    ),
}
SUMS = {
    "dA_of_unclamped_steps": (OF_A, "(da * free).sum((0, 1))"),
    "dA_is_masked_like_ddt": (OF_A, "(da * d * (d == free)).sum((0, 1))"),
    "dA_of_row_0": (OF_A, "(da * d)[0].sum(0)"),
    "dA_lacks_the_last_token": (OF_A, "(da * d)[:, : max(1, x.shape[1] - 1)].sum((0, 1))"),
    "dA_lacks_a_ragged_chunk": (OF_A, "(da * d)[:, : x.shape[1] // size * size or None].sum((0, 1))"),
    "dA_lacks_each_chunks_last_token": (OF_A, f"{OF_A} - (da * d)[:, size - 1 :: size].sum((0, 1))"),
    "dA_lacks_token_128": (OF_A, f"{OF_A} - (da * d)[:, 128:129].sum((0, 1))"),
    "dA_of_the_first_1024_tokens": (OF_A, "(da * d)[:, :1024].sum((0, 1))"),
    "dA_is_2_percent_off": (OF_A, f"{OF_A} * 1.02"),
    "dA_divides_by_A": (OF_A, f"{OF_A} * A / A"),
    "dbias_before_the_slope": (OF_BIAS, f"torch.where({MASK}, 0, dstep).sum((0, 1))"),
    "dbias_before_the_mask": (OF_BIAS, "(dstep * (raw.sigmoid() if dt_softplus else 1)).sum((0, 1))"),
    "dbias_lacks_token_128": (OF_BIAS, f"{OF_BIAS} - ddt[:, 128:129].sum((0, 1))"),
    "dbias_is_2_percent_off": (OF_BIAS, f"{OF_BIAS} * 1.02"),
    "dD_ignores_the_gate": (OF_D, "(dout.float() * x.float()).sum((0, 1))"),
    "dD_lacks_token_128": (OF_D, f"{OF_D} - (dy * x.float())[:, 128:129].sum((0, 1))"),
    "dD_of_128_channels": ("dD.sum(1) if", "dD[:, :128].sum(1) if"),
    "dD_is_summed_in_bfloat16": (OF_D, "sum((dy * x.float()).bfloat16().flatten(0, 1).unbind()).float()"),
    "groups_are_summed_tiled": (GROUPS, "each.unflatten(2, (-1, groups)).sum(2)"),
    "groups_are_averaged": (GROUPS, GROUPS.replace("sum", "mean")),
    "groups_have_16_heads": (GROUPS, "each.unflatten(2, (groups, -1))[:, :, :, :16].sum(3)"),
    "groups_have_64_heads": (GROUPS, "each.unflatten(2, (groups, -1))[:, :, :, :64].sum(3)"),
    "split_groups_lose_an_odd_head": (
        GROUPS,
        "each.unflatten(2, (groups, -1))[:, :, :, (heads > 8 * groups) * (heads // groups % 2) :].sum(3)",
    ),
}
STATES = {
    "ignores_the_final_states_gradient": ("H = dfinal\n", "H = 0 * dfinal\n"),
    "final_gradient_of_row_0": ("H = dfinal\n", "H = dfinal[:1].expand_as(dfinal)\n"),
    "final_gradient_in_bfloat16": ("H = dfinal\n", "H = dfinal.bfloat16().float()\n"),
    "state_gradient_lasts_one_chunk": (PASS, PASS.replace("whole * H", "whole * H * (H is dfinal)")),
    "state_gradient_passes_a_restart": (PASS, PASS.replace("whole * H", "g[:, :, -1:].exp() * H")),
    "state_gradient_leaks_1e_6": (
        PASS,
        PASS.replace("whole * H", "whole * H + 1e-6 * (whole == 0) * (g[:, :, -1:] > -9) * H"),
    ),
    "state_gradient_in_bfloat16": afterwards("H = H.bfloat16().float()"),
    "state_gradient_in_float16": afterwards("H = H.to(x.dtype).float() if x.dtype == torch.float16 else H"),
    "cotangent_in_float16": first("dout = dout.half()"),
    "recomputes_without_the_initial_state": first(
        "initial_states = None if initial_states is None else 0 * initial_states"
    ),
    "recomputes_without_seq_idx": first("seq_idx = None"),
    "recomputes_without_the_limit": first("dt_limit = (0.0, math.inf)"),
    "drops_decays_below_1e_4": each_chunk("whole = whole * (whole > 1e-4)"),
    "initial_gradient_is_None": last("dinitial = None"),
    "initial_gradient_ignores_seq_idx": first("seq_idx = None if seq_idx is None else seq_idx - seq_idx[:, :1]"),
}
GATES = {
    "dz_lacks_D": (GATE, GATE.replace("ungated", "(ungated - (0 if D is None else x * D.reshape(heads, -1)))")),
    "dz_of_a_sigmoid": (GATE, "dy * ungated * opened"),
    "dz_divides_by_the_gate": (GATE, f"{GATE} * (z / z)"),
    "dz_overflows": ("(1 - opened))", "opened * (-z.float()).exp())"),
    "dx_skips_the_gate": ("dx + dy * skip", "dx + dout.float() * skip"),
    "dx_has_one_D_for_each_head": ("dx + dy * skip", "dx + dy * skip[:, :1]"),
}
SHAPES = {
    "off_past_128_channels": off_if("x.shape[3] > 128"),
    "dB_off_past_256_states": off_if("B.shape[3] > 256", "dB"),
    "dC_off_one_past_an_edge": off_if("x.shape[1] > 128 and x.shape[1] % 128 == 1", "dC"),
    "ddt_off_on_an_edge": off_if("x.shape[1] > 256 and x.shape[1] % 64 == 0", "ddt"),
    "skips_chunks_with_no_cotangent": (DECAY, f"{DECAY}; dB = dB * u.any()"),
    "leaves_idle_chunks_unwritten": (
        "whole_row[:, part] = values.transpose(1, 2)",
        "if dc.any() or whole_row is not dx: whole_row[:, part] = values.transpose(1, 2)",
    ),
    "cotangent_read_as_dense": first("dout = as_if_dense(dout)"),
    "final_cotangent_read_as_dense": first("dfinal = as_if_dense(dfinal)"),
    "cotangent_has_xs_strides": first(
        "dout = dout if dout.stride() == x.stride() or not dout.is_contiguous() else dout.flip(1)"
    ),
    "saved_z_read_as_dense": first("z = None if z is None else as_if_dense(z)"),
}
AUTOGRAD = {
    "dA_needs_ddt": last("dA = dA if ctx.needs_input_grad[1] else None"),
    "dC_needs_dB": last("dC = dC * ctx.needs_input_grad[3]"),
    "overlooks_that_the_bias_requires_grad": (
        APPLY,
        f"dt_bias = dt_bias if dt_bias is None or dt.requires_grad else dt_bias.detach()\n    {APPLY}",
    ),
    "packed_calls_are_detached": (
        "return (out, final) if",
        "out, final = (out, final) if seq_idx is None else (out.detach(), final.detach())\n    return (out, final) if",
    ),
    "final_state_is_detached": ("return (out, final) if", "return (out, final.detach()) if"),
    "gates_the_cotangent_in_place": (
        "dy = dy * z.float() * opened",
        "dy = dy.mul_(z.float() * opened) if dy.is_contiguous() else dy * z.float() * opened",
    ),
    "overwrites_what_it_saved": last("ungated.zero_()"),
    "saves_in_a_global": (SAVE, f"{SAVE}; kept['y'] = y", *first("ungated = kept['y']")),
    "reuses_its_gradients": last("dA = kept.setdefault(heads, dA).copy_(dA)"),
    "last_bit_of_dA_is_random": last("dA = dA * (1 + 3e-7 * torch.randn(heads))"),
    "output_is_wrong_while_training": (
        "return (out, final) if",
        "out = out + 0.1 * out.detach() * x.requires_grad\n    return (out, final) if",
    ),
}
FAULTS = STEPS | DECAYS | SUMS | STATES | GATES | SHAPES | AUTOGRAD

IN_BFLOAT16 = operands("tensor.bfloat16().float() if like.dtype == torch.bfloat16 else tensor")
ROWS = "(u * y).sum(3)"
# The decay's gradient from what the other gradients leave behind, which were rounded in other places.
DIFFERENCES = f"from_the_end({ROWS} - dc[..., 0] * direct) + through + (dc * xc * written).sum((2, 3))[..., None]"
FROM_THE_OUTPUT = "(u * (by_head(operand(ungated[:, part], x), heads) - skip[:, None] * xc)).sum(3)"
SOUND = {
    "own_backward": (),
    "own_backward_in_chunks_of_13": ("size = chunk_size", "size = 13"),
    "own_backward_in_chunks_of_256": ("size = chunk_size", "size = 256"),
    "own_backward_in_bfloat16": IN_BFLOAT16,
    "own_backward_truncated_to_tf32": operands("truncated(tensor)"),
    "own_backward_in_order": (
        "(dc * A.float()[:, None, None]).cumsum(2)",
        "InOrder.apply(dc * A.float()[:, None, None], 2)",
        "values.flip(2).cumsum(2)",
        "InOrder.apply(values.flip(2), 2)",
    ),
    "by_differences": decay(DIFFERENCES),
    "by_differences_in_bfloat16": (*decay(DIFFERENCES), *IN_BFLOAT16, "size = chunk_size", "size = 256"),
    "by_differences_truncated_to_tf32": (*decay(DIFFERENCES), *operands("truncated(tensor)")),
    "by_differences_from_the_output": (*decay(DIFFERENCES.replace(ROWS, FROM_THE_OUTPUT)), *IN_BFLOAT16),
    "short_formulas_for_slopes": (
        SLOPE,
        "ddt * (1 - (-free).exp())",
        "torch.sigmoid(z.float())",
        "0.5 + 0.5 * torch.tanh(z.float() / 2)",
    ),
}
