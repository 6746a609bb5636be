"""Runs the PTX of our Hopper kernels on CPU memory. It has only the instructions that they use.

Warps take turns at random, some far slower than others, and only a few blocks are resident. TMA loads land late and
stores read late. So a wrong barrier shows as a wrong result or a deadlock. Proxy fences, wgmma's asynchrony and all
that ptxas does are not modelled. A register is an array of 32 uint64, one for each lane.
"""

import ctypes
import re
from functools import cache, partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

U64, LANE, ALL = np.uint64, np.arange(32), np.ones(32, bool)
SHARED_START, SHARED_END = 1024, 228 * 1024
TILE, ROW_BYTES = 64, 128
NEEDS_WHOLE_WARP = {"shfl", "bar", "elect", "redux", "wgmma", "ldmatrix", "stmatrix"}
IGNORED = {"fence", "prefetch", "setmaxnreg"}
IDLE_TURNS = 60_000
LABEL = re.compile(r"([$\w]+):(?!:)")
ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.fmin,
    "max": np.fmax,
    "neg": np.negative,
    "abs": np.abs,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(float) * b + c,
    "div": lambda a, b: np.trunc(a / b).astype(np.int64),
    "rem": np.fmod,
    "ex2": lambda a: np.where(a < -126, 0, np.exp2(a)),
    "rcp": lambda a: np.where(abs(a) > 2.0**126, 0, 1 / a),
}
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "neu": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


class Instruction(NamedTuple):
    words: list  # of its name, such as ["add", "s32"]
    guard: str | None
    operands: list


class Program(NamedTuple):
    code: list
    labels: dict
    scalars: list  # the parameters' names
    tensor_maps: list


class TensorMap(NamedTuple):
    """Of 16-bit elements, with a box of 64 by 64 and the swizzle of 128 bytes."""

    address: int
    sizes: tuple
    strides: tuple  # of the axes after the first


def parse(text):
    text = re.sub(r"//.*|\.pragma.*", "", re.sub(r"kernel_\w*_param", "P", text))
    parameters = re.findall(r"\.param (?:\.align \d+ )?\.\w+ (P_\d+)(\[\d+\])?", text)
    body, code, labels, at, scope = text[text.index("{") + 1 :], [], {}, 0, 0
    while at < len(body):
        if body[at] in "{}" or body[at].isspace():
            scope, at = scope + (body[at] == "{"), at + 1
        elif found := LABEL.match(body, at):
            labels[found[1] if found[1][0] == "$" else f"{found[1]}{scope}"], at = len(code), found.end()
        else:
            end = body.index(";", at)
            statement, at = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", body[at:end], re.DOTALL), end + 1
            guard, name, operands = statement[1], statement[2], listed(statement[3])
            if name.startswith("bra") and operands[0][0] != "$":
                operands[0] += str(scope)
            if name[0] != ".":
                code.append(Instruction(name.split("."), guard, operands))
    return Program(code, labels, *([name for name, size in parameters if size == each] for each in ("", "[128]")))


def listed(text):
    return re.findall(r"\[[^]]*\]|\{[^}]*\}|[^,\s]+", text)


def registers_in(operand):
    return listed(operand[1:-1]) if operand[0] == "{" else [operand]


def width(kind):
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(kind.lstrip("bfsu"))


def dtype_of(kind):
    floats = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
    return floats.get(kind) or f"{'int' if kind[0] == 's' else 'uint'}{width(kind)}"


def decode(bits, kind):
    values = bits.astype(f"uint{width(kind)}").view(dtype_of(kind))
    return values.astype(np.float32) if "f" in kind else values


def encode(values, kind):
    return np.asarray(values).astype(dtype_of(kind)).view(f"uint{width(kind)}").astype(U64)


def cut(bits, count):
    return bits & U64(2**count - 1)


@cache
def constant(text):
    return np.full(32, (int(text[2:], 16) if text.startswith("0f") else int(text.rstrip("U"), 0)) % 2**64, U64)


def swizzled(address):
    return address ^ (address >> 7 & 7) << 4


class Block:
    """`spans` are the ranges of global memory that it may touch."""

    def __init__(self, number, warps, parameters, spans):
        self.number, self.warps, self.parameters, self.spans = number, warps, parameters, spans
        self.shared = np.full(SHARED_END, 0xFF, np.uint8)
        self.halves, self.barriers, self.loads, self.stores, self.synced = self.shared.view(np.uint16), {}, [], [], 0

    def memory(self, address, size, is_shared=False):
        spans = [(SHARED_START, SHARED_END)] if is_shared else self.spans
        assert any(low <= address <= high - size for low, high in spans), "an access out of bounds"
        if is_shared:
            return self.shared[address : address + size]
        return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)

    def arrive(self, address, arrivals, expected_bytes):
        count, pending, missing, phase = self.barriers[address]
        pending, missing = pending - arrivals, missing + expected_bytes
        assert pending >= 0, "too many arrivals"
        self.barriers[address] = (
            (count, pending, missing, phase) if pending or missing else (count, count, 0, 1 - phase)
        )

    def copy_tile(self, tensor, at, buffer, barrier=None):
        """With a barrier it loads, and otherwise it stores."""
        assert not any([tensor.address % 16, buffer % 1024, *(stride % 8 for stride in tensor.strides)])
        assert barrier or min(at) >= 0
        columns = max(0, min(TILE, tensor.sizes[0] - at[0]))
        for row in range(TILE):
            places, index = swizzled(buffer + row * ROW_BYTES + 2 * np.arange(TILE)) // 2, (at[1] + row, *at[2:])
            if barrier:
                self.halves[places] = 0
            if columns and all(0 <= each < size for each, size in zip(index, tensor.sizes[1:], strict=True)):
                start = tensor.address + 2 * (at[0] + int(np.dot(index, tensor.strides)))
                there = self.memory(start, 2 * columns).view(np.uint16)
                if barrier:
                    self.halves[places[:columns]] = there
                else:
                    there[:] = self.halves[places[:columns]]
        if barrier:
            self.arrive(barrier, 0, -TILE * ROW_BYTES)

    def copy_bytes(self, target, source, size, barrier):
        assert not any(each % 16 for each in (target, source, size))
        self.memory(target, size, True)[:] = self.memory(source, size)
        self.arrive(barrier, 0, -size)

    def operand(self, descriptor, rows, kind, is_transposed):
        """Return these rows of a wgmma's operand, with their 16 columns."""
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        assert descriptor >> 62 == 1
        n, k = rows[:, None], np.arange(16)
        offset = n // 8 * stride + n % 8 * ROW_BYTES + 2 * k
        if is_transposed:
            offset = n // TILE * leading + n % TILE * 2 + k // 8 * stride + k % 8 * ROW_BYTES
        return decode(self.halves[swizzled(start + offset) // 2], kind)


class Warp:
    """Each `do_` method is an instruction. One that returns False has to wait, and is tried again."""

    def __init__(self, block, number, program):
        self.block, self.number, self.program, self.mask, self.has_synced = block, number, program, ALL, False
        fixed = {"%tid.y": 0, "%tid.z": 0, "%ntid.x": 32 * block.warps, "%ntid.y": 1, "%ctaid.x": block.number}
        fixed |= {"__dynamic_shmem__0": SHARED_START} | {name: name[2:] for name in block.parameters}
        self.registers = {name: constant(str(value)) for name, value in fixed.items()}
        self.registers["%tid.x"] = (LANE + 32 * number).astype(U64)

    def __getitem__(self, name):
        if name in self.registers:
            return self.registers[name]
        if name[0] == "!":
            return self[name[1:]] ^ U64(1)
        return constant(name if name[0] in "-0123456789" else "0xDEADBEEF")

    def __setitem__(self, name, bits):
        self.registers[name] = bits if self.mask is ALL else np.where(self.mask, bits, self[name])

    def address(self, operand, is_shared=True):
        base, _, offset = operand[1:-1].partition("+")
        return cut(self[base] + constant(offset or "0"), 32 if is_shared else 64)[self.mask].tolist()

    def turns(self):
        """Run, and at each point where another warp may go on, yield whether this one has got further."""
        code, lanes_at = self.program.code, {0: ALL}
        while lanes_at:
            at = min(each for each in lanes_at if len(lanes_at) == 1 or code[each].words[0] not in NEEDS_WHOLE_WARP)
            lanes, (words, guard, operands) = lanes_at.pop(at), code[at]
            mask = lanes & (self[guard] & U64(1)).astype(bool) if guard else lanes
            self.mask, onward = ALL if mask is ALL or mask.all() else mask, {at + 1: lanes}
            if words[0] in ("bra", "ret"):
                onward = {at + 1: lanes & ~mask}
                for target in (self.program.labels[name] for name in operands):
                    onward[target] = onward[target] | mask if target in onward else self.mask
            elif words[0] not in IGNORED and (self.mask is ALL or mask.any()):
                while getattr(self, f"do_{words[0]}", self.compute)(words, *operands) is False:
                    yield False
                if words[0] in ("mbarrier", "wgmma") or "acquire" in words:
                    yield "acquire" not in words
            for target, moving in onward.items():
                if moving is ALL or moving.any():
                    lanes_at[target] = lanes_at[target] | moving if target in lanes_at else moving

    def compute(self, words, result, *operands):
        name, kind, bits = words[0], words[-1], [self[each] for each in operands]
        if name in LOGIC:
            self[result] = cut(LOGIC[name](*bits), width(kind))
        elif kind == "bf16x2":
            halves = ([decode(each >> U64(shift), "bf16").astype(float) for each in bits] for shift in (0, 16))
            low, high = (encode(ARITHMETIC[name](*each), "bf16") for each in halves)
            self[result] = low | high << U64(16)
        elif words[1] in ("wide", "hi"):
            a, b = (decode(each, kind).astype(np.int64) for each in bits[:2])
            whole = cut((a * b).view(U64) + sum(bits[2:], U64(0)), 2 * width(kind))
            self[result] = whole if words[1] == "wide" else whole >> U64(width(kind))
        else:
            self[result] = encode(ARITHMETIC[name](*(decode(each, kind) for each in bits)), kind)

    def do_mov(self, words, result, operand):
        results, parts = registers_in(result), [self[name] for name in registers_in(operand)]
        size, part = width(words[-1]) // len(results), width(words[-1]) // len(parts)
        whole = sum(cut(each, part) << U64(part * place) for place, each in enumerate(parts))
        for place, name in enumerate(results):
            self[name] = cut(whole >> U64(size * place), size)

    do_cvta = do_mov

    def do_cvt(self, words, result, *operands):
        parts = [encode(decode(self[each], words[-1]), words[-2].removesuffix("x2")) for each in operands]
        self[result] = parts[0] << U64(16) | parts[1] if len(parts) == 2 else parts[0]

    def do_shl(self, words, result, value, count):
        self[result] = cut(self[value] << self[count], width(words[-1]))

    def do_shr(self, words, result, value, count):
        values = decode(self[value], words[-1])
        self[result] = encode(values >> self[count].astype(values.dtype), words[-1])

    def do_bfe(self, words, result, value, first, count):
        self[result] = self[value] >> self[first] & (U64(1) << self[count]) - U64(1)

    def do_prmt(self, words, result, one, other, places):
        both, digits = self[one] | self[other] << U64(32), [int(places, 0) >> 4 * byte & 15 for byte in range(4)]
        assert max(digits) < 8
        self[result] = sum(cut(both >> U64(8 * digit), 8) << U64(8 * byte) for byte, digit in enumerate(digits))

    def do_selp(self, words, result, then, otherwise, condition):
        self[result] = cut(np.where(self[condition] & U64(1), self[then], self[otherwise]), width(words[-1]))

    def do_setp(self, words, result, one, other, also="1"):
        assert "or" not in words
        holds = COMPARISONS[words[1]](decode(self[one], words[-1]), decode(self[other], words[-1]))
        self[result] = holds.astype(U64) & self[also]

    def places(self, words, operand, count):
        size, is_shared = width(words[-1]) // 8 * count, "shared" in words
        for address in self.address(operand, is_shared):
            assert address % size == 0, "a misaligned access"
            yield self.block.memory(address, size, is_shared).view(f"uint{width(words[-1])}")

    def do_ld(self, words, results, operand):
        names = registers_in(results)
        found = np.zeros((32, len(names)), U64)
        is_parameter = words[1] == "param"
        found[self.mask] = (
            self.block.parameters[operand[1:-1]] if is_parameter else [*self.places(words, operand, len(names))]
        )
        for name, bits in zip(names, found.T, strict=True):
            self[name] = bits

    def do_st(self, words, operand, values):
        rows = np.stack([self[name] for name in registers_in(values)], 1)[self.mask]
        for place, row in zip(self.places(words, operand, rows.shape[1]), rows, strict=True):
            place[:] = row

    def do_atom(self, words, result, operand, amount):
        (place,) = self.places(words, operand, 1)
        self[result] = np.full(32, place[0], U64)
        place += int(amount)

    def do_red(self, words, operand, amount):
        self.do_atom(words, "_", operand, amount)

    def do_redux(self, words, result, value, _):
        self[result] = encode(np.full(32, getattr(np, words[2])(decode(self[value], words[-1]))), words[-1])

    def do_elect(self, words, results, _):
        leader, is_elected = results.split("|")
        self[leader], self[is_elected] = constant("0"), (LANE == 0).astype(U64)

    def do_shfl(self, words, result, value, lane, clamp, _):
        lane = self[lane].astype(int)
        assert self[clamp][0] == (0 if words[2] == "up" else 31)
        sources = {"idx": lane & 31, "bfly": LANE ^ lane, "up": np.where(lane <= LANE, LANE - lane, LANE)}
        sources["down"] = np.where(LANE + lane < 32, LANE + lane, LANE)
        self[result] = self[value][sources[words[2]]]

    def do_bar(self, words, *_):
        """The kernel has one barrier of the whole block."""
        if words[1] == "warp":
            return True
        self.block.synced, self.has_synced = self.block.synced + (not self.has_synced), True
        return self.block.synced == self.block.warps

    def do_mbarrier(self, words, first, second, third="0"):
        if words[1] == "init":
            self.block.barriers[self.address(first)[0]] = (int(second), int(second), 0, 0)
        elif words[1] == "arrive":
            for address in self.address(second):
                self.block.arrive(address, 1, int(self[third][self.mask][0]))
        elif self.block.barriers[self.address(second)[0]][3] == self[third][0]:
            return False
        else:
            self[first] = constant("1")
        return True

    def do_cp(self, words, *operands):
        block = self.block
        while words[3] == "wait_group" and block.stores:
            block.stores.pop(0)()
        if words[3].startswith("shared"):
            (target,), (source,), (barrier,) = (self.address(operands[i], i != 1) for i in (0, 1, 3))
            block.memory(target, int(operands[2]), True)[:] = 0xFF
            block.loads.append(partial(block.copy_bytes, target, source, int(operands[2]), barrier))
        if words[3] != "tensor":
            return
        is_load = words[5].startswith("shared")
        name, at = listed(operands[is_load][1:-1])
        tensor, buffer = block.parameters[f"P_{self[name][self.mask][0]}"], self.address(operands[not is_load])[0]
        at = [int(decode(self[each], "s32")[self.mask][0]) for each in registers_in(at)]
        if is_load:
            block.memory(buffer, TILE * ROW_BYTES, True)[:] = 0xFF
            (barrier,) = self.address(operands[2])
            block.loads.append(partial(block.copy_tile, tensor, at, buffer, barrier))
        else:
            block.stores.append(partial(block.copy_tile, tensor, at, buffer))

    def matrices(self, words, operand, names):
        """Yield each register, with the places of its two halves."""
        rows = np.array(self.address(operand)) // 2
        assert not (rows % 8).any()
        for number, name in enumerate(registers_in(names)):
            pairs = [(LANE // 4, LANE % 4 * 2 + half)[:: -1 if "trans" in words else 1] for half in range(2)]
            yield name, *(rows[8 * number + row] + column for row, column in pairs)

    def do_ldmatrix(self, words, names, operand):
        for name, low, high in self.matrices(words, operand, names):
            self[name] = self.block.halves[low].astype(U64) | self.block.halves[high].astype(U64) << U64(16)

    def do_stmatrix(self, words, operand, names):
        for name, low, high in self.matrices(words, operand, names):
            self.block.halves[low], self.block.halves[high] = self[name], self[name] >> U64(16)

    def do_wgmma(self, words, *operands):
        """A warp computes its own 16 rows."""
        if words[1] != "mma_async":
            return
        (totals, left, right, adds, *_), kind = operands, words[-1]
        totals, row, column = registers_in(totals), LANE // 4, LANE % 4 * 2
        if left[0] == "{":
            a = np.zeros((16, 16), np.float32)
            for i, name in enumerate(registers_in(left)):
                for half in range(2):
                    a[row + i % 2 * 8, i // 2 * 8 + column + half] = decode(self[name] >> U64(16 * half), kind)
        else:
            a = self.block.operand(int(self[left][0]), self.number % 4 * 16 + np.arange(16), kind, int(operands[-2]))
        product = a @ self.block.operand(int(self[right][0]), np.arange(2 * len(totals)), kind, int(operands[-1])).T
        for i, name in enumerate(totals):
            own = product[row + i // 2 % 2 * 8, i // 4 * 8 + column + i % 2]
            self[name] = encode(own + decode(self[name], "f32") if self[adds][0] else own, "f32")


@np.errstate(all="ignore")
def run_grid(program, blocks, resident, random):
    """Run these blocks in any order, so many at once."""
    waiting, running, idle = random.sample(blocks, len(blocks)), {}, 0
    while waiting or running:
        while waiting and len(running) < resident:
            block = waiting.pop()
            warps = (Warp(block, number, program).turns() for number in range(block.warps))
            running[block] = [(turns, random.choice((1, 1, 0.3, 0.05))) for turns in warps]
        block, idle = random.choice(list(running)), idle + 1
        if block.loads and random.random() < 0.03:
            block.loads.pop(random.randrange(len(block.loads)))()
        turns, pace = warp = random.choice(running[block])
        has_moved = random.random() < pace and next(turns, None)
        if has_moved is None:
            running[block].remove(warp)
        if not running[block]:
            assert not block.loads + block.stores, "a block ended with TMA in flight"
            del running[block]
        idle *= has_moved is False
        assert idle < IDLE_TURNS, "a deadlock"
