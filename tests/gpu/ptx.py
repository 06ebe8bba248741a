"""Translates PTX, as NVRTC and Triton emit it, into a listing for custom_ops/tests/cuda/machine.h.

A listing has few and simple instructions, on numbered registers of 64 bits. Constants have
registers too. Calls are inlined. An instruction that is not known fails the run.
"""

import itertools
import re

SPECIAL = ("%tid.x", "%laneid", "%ctaid.x", "%ntid.x", "%nctaid.x", "arguments", "shared")
DYNAMIC_SHARED_BYTES = 1 << 16

_FUNCTION = re.compile(
    r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)[^{;]*\{(.*?)^\}\n(?=\s*(?:\.|\Z))",
    re.DOTALL | re.MULTILINE,
)
_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):(?!:)|(?:@(!?)(\S+)\s+)?([\w.:]+)([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^]]*\]|[^\s,]+")
_NAME = re.compile(r"[\w$%]+")
_TYPE = re.compile(r"pred|[busf]\d+|bf16|b?f16x2")
_SHARED = re.compile(r"\.shared\s+\.align\s+\d+\s+\.b8\s+([\w$]+)\[(\d*)\]")
_SWAPPED = {"gt": "lt", "ge": "le"}
# A comparison that a NaN makes true is the negation of one that it makes false.
_NEGATED = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}
_NEGATED["nan"] = "num"


def by_nvrtc(library, source, target):
    from keras_opt._build.nvrtc import Nvrtc

    return Nvrtc(library).compile(source, target).ptx


def listing(ptx):
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx.rstrip("\0"), flags=re.MULTILINE)
    ptx = re.sub(r"[ \t]+$", "", ptx, flags=re.MULTILINE) + "\n"
    functions = {found[2]: found for found in _FUNCTION.findall(ptx)}
    entries = (name for name, found in functions.items() if found[0] == "entry")
    return "".join(str(_Kernel(name, functions, _SHARED.findall(ptx))) for name in entries)


def _bits(kind):
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(kind.lstrip("bfsu"))


def _spelt(kind):
    letter = {"pred": "u", "bf16": "h"}.get(kind, kind[0].replace("b", "u"))
    return f"{letter} {_bits(kind)}"


def _parameters(text):
    """The name and the size of each."""
    for each in filter(str.strip, text.split(",")):
        name, length = re.search(r"([\w$]+)\s*(?:\[(\d+)\])?\s*$", each).groups()
        yield name, int(length or 1) * int(re.search(r"\.[bfsu](\d+)", each)[1]) // 8


class _Kernel:
    def __init__(self, name, functions, shared):
        self.name, self.functions, self.code, self.labels = name, functions, [], {}
        self.registers = {each: i for i, each in enumerate(SPECIAL)}  # by name, or by value
        self.offsets, self.argument_bytes = {}, 0
        for parameter, size in _parameters(functions[name][3]):
            self.offsets[parameter] = self.argument_bytes
            self.argument_bytes += size
        self.shared, self.shared_bytes = {}, 0
        for array, size in shared:
            self.shared[array] = self.shared_bytes
            self.shared_bytes += int(size or DYNAMIC_SHARED_BYTES)
        self.scope, self.guard, self.serial = "", (-1, 0), itertools.count()
        self.translate(functions[name][4])
        self.emit("exit", "u32")

    def __str__(self):
        sizes = self.argument_bytes, self.shared_bytes, len(self.registers)
        lines = [["kernel", self.name, *sizes]]
        lines += (["constant", i, x] for x, i in self.registers.items() if isinstance(x, int))
        lines += ([*x[:-2], self.labels.get(x[-2], x[-2]), x[-1]] for x in self.code)
        return "".join(" ".join(map(str, line)) + "\n" for line in lines)

    def register(self, x):
        """`x` is a number, PTX's spelling of one, or a name. A tuple is a name with its scope."""
        if isinstance(x, str):
            if re.fullmatch(r"0[fd][0-9A-Fa-f]{8,16}", x):
                x = int(x[2:], 16)
            elif re.match(r"-?\d", x):
                x = int(x.rstrip("U"), 0)
            elif x in self.shared or re.fullmatch(r"%(tid|ctaid)\.[yz]", x):
                x = self.shared.get(x, 0)
            elif self.offsets.get(x) == 0:
                x = "arguments"
            elif x not in SPECIAL:
                x = self.scope, x
        x = x % 2**64 if isinstance(x, int) else x
        return self.registers.setdefault(x, len(self.registers))

    def emit(self, operation, kind, to=None, *operands, of="u32", modes=(), offset=0, alignment=1):
        """Returns the result's name. With None as `to`, that is a new one."""
        to = ("", next(self.serial)) if to is None else to
        rounding = next((x[1] for x in modes if re.fullmatch("r[nzmp]i?", x)), "n")
        fields = *self.guard, _spelt(kind), _spelt(of), rounding, int("ftz" in modes)
        places = map(self.register, (to, *operands, 0, 0, 0, 0)[:5])
        self.code.append([operation, *fields, *places, offset, alignment])
        return to

    def translate(self, body):
        for label, negation, guard, opcode, rest in _STATEMENT.findall(body):
            self.guard = (self.register(guard), len(negation)) if guard else (-1, 0)
            if label:
                self.labels[self.scope, label] = len(self.code)
            elif opcode.startswith(".local"):
                raise NotImplementedError("local memory")
            elif not opcode.startswith("."):
                operation, *modes = opcode.split(".")
                kinds = [x for x in modes if _TYPE.fullmatch(x)] or ["u32"]
                method = getattr(self, f"on_{operation}", None)
                operands = _OPERAND.findall(rest)
                if method:
                    method(modes, *kinds, *operands)
                else:
                    self.compute(operation, modes, *kinds, *operands)
        self.guard = -1, 0

    # Control.

    def on_bra(self, modes, _, label):
        self.emit("branch", "u32", 0, offset=(self.scope, label))

    def on_ret(self, modes, _):
        if self.scope:
            self.on_bra(modes, _, "return")
        else:
            self.emit("exit", "u32", 0)

    def on_call(self, modes, _, result, callee, arguments):
        assert self.guard[0] < 0
        caller, own = self.scope, f"{callee} {next(self.serial)}"
        _, returned, _, parameters, body = self.functions[callee]
        for (name, _), given in zip(_parameters(parameters), _NAME.findall(arguments), strict=True):
            self.emit("copy", "u64", (own, name), given)
        self.scope = own
        self.translate(body)
        self.labels[own, "return"], self.scope = len(self.code), caller
        ((name, _),) = _parameters(returned)
        self.emit("copy", "u64", _NAME.search(result)[0], (own, name))

    def on_griddepcontrol(self, modes, _):
        """Launches do not overlap here."""

    def on_bar(self, modes, _, members):
        self.emit("wait" if "warp" in modes else "barrier", "u32", 0, 0, 0, 0, members)

    # Moving values.

    def on_mov(self, modes, kind, to, of):
        if to.startswith("{"):
            names = _NAME.findall(to)
            for k, name in enumerate(names):
                self.emit("shr", "u64", name, of, k * _bits(kind) // len(names))
        elif of.startswith("{"):
            self.join(to, _OPERAND.findall(of[1:-1]), _bits(kind))
        else:
            self.emit("copy", "u64", to, of)

    def join(self, to, parts, bits):
        each, whole = bits // len(parts), 0
        for k, part in enumerate(parts):
            whole = self.emit(
                "or", "u64", None, whole, self.emit("shl", f"u{each}", None, part, k * each)
            )
        self.emit("copy", "u64", to, whole)

    def on_cvta(self, modes, kind, to, of):
        base = "shared" if "shared" in modes else 0
        self.emit("sub" if "to" in modes else "add", "u64", to, of, base)

    def address(self, modes, text):
        base, _, offset = text.strip("[] ").partition("+")
        base, offset = base.strip(), int(offset or "0", 0)
        if base in self.offsets:
            return "arguments", self.offsets[base] + offset
        if any(x.startswith("shared") for x in modes):
            return self.emit(
                "add", "u64", None, self.emit("add", "u32", None, base, offset), "shared"
            ), 0
        return base, offset

    def access(self, operation, modes, kind, values, place):
        values, size = _OPERAND.findall(values.strip("{}")), _bits(kind) // 8
        base, offset = self.address(modes, place)
        if "param" in modes and base != "arguments" and not base.startswith("%"):  # of a call
            assert (offset, len(values)) == (0, 1)
            self.emit("copy", "u64", *(values[0], base)[:: 1 if operation == "load" else -1])
            return
        if base in values:
            base = self.emit("copy", "u64", None, base)
        kind = kind if kind[0] == "s" else f"u{8 * size}"
        for k, value in enumerate(values):
            options = {"offset": offset + k * size, "alignment": size * (1 if k else len(values))}
            self.emit(operation, kind, value, base, value, **options)

    def on_ld(self, modes, kind, values, place):
        self.access("load", modes, kind, values, place)

    def on_st(self, modes, kind, place, values):
        self.access("store", modes, kind, values, place)

    def matrices(self, operation, modes, values, place):
        """Lane 8k + r has the address of row r of matrix k, and four lanes hold each row."""
        assert "m8n8" in modes
        assert "trans" not in modes
        base, offset = self.address(modes, place)
        row = self.emit("shr", "u32", None, "%laneid", 2)
        column = self.emit("shl", "u32", None, self.emit("and", "u32", None, "%laneid", 3), 2)
        for k, value in enumerate(_OPERAND.findall(values.strip("{}"))):
            source = self.emit("add", "u32", None, row, 8 * k)
            start = self.emit("shuffle", "u64", None, base, source, 0, -1)
            word = self.emit("add", "u64", None, start, column)
            self.emit(operation, "u32", value, word, value, offset=offset, alignment=4)

    def on_ldmatrix(self, modes, _, values, place):
        self.matrices("load", modes, values, place)

    def on_stmatrix(self, modes, _, place, values):
        self.matrices("store", modes, values, place)

    def on_atom(self, modes, kind, to, place, value):
        """Lanes that share an address would all read it first, so they go one by one."""
        assert self.guard[0] < 0
        base, offset = self.address(modes, place)
        for lane in range(32):
            self.guard = -1, 0
            self.guard = self.register(self.emit("eq", "u32", None, "%laneid", lane)), 0
            old = self.emit("load", kind, None, base, offset=offset, alignment=_bits(kind) // 8)
            self.emit(
                "store", kind, 0, base, self.emit(modes[-2], kind, None, old, value), offset=offset
            )
            self.emit("copy", kind, to, old)

    # Exchanges.

    def on_shfl(self, modes, kind, to, value, distance, bounds, members):
        source = self.emit("xor", "u32", None, "%laneid", distance) if "bfly" in modes else distance
        assert {"bfly", "idx"} & {*modes}
        self.emit("shuffle", kind, to.partition("|")[0], value, source, 0, members)

    def on_match(self, modes, kind, to, value, members):
        assert "any" in modes
        self.emit("match", kind, to, value, value, 0, members)

    def on_vote(self, modes, kind, to, flag, members):
        assert "any" in modes
        self.emit("ne", "u32", to, self.emit("match", "pred", None, flag, 1, 0, members), 0)

    # Arithmetic.

    def compute(self, operation, modes, kind, to, *operands):
        if kind.endswith("x2"):
            halves = [[self.emit("shr", "u32", None, x, by) for x in operands] for by in (0, 16)]
            parts = [self.compute(operation, modes, kind[:-2], None, *half) for half in halves]
            return self.join(to, parts, 32)
        if kind in ("f16", "bf16"):
            wide = self.compute(operation, modes, "f32", None, *self.widened(kind, operands))
            return self.emit("convert", kind, to, wide, of="f32")
        suffix = "".join(f"_{x.lower()}" for x in modes if x in ("hi", "NaN"))
        assert not {"sat", "cc", "relu"} & {*modes}
        return self.emit(operation + suffix, kind, to, *operands, modes=modes)

    def widened(self, kind, operands):
        return [self.emit("convert", "f32", None, x, of=kind) for x in operands]

    def on_selp(self, modes, kind, to, yes, no, flag):
        self.emit("select", "u64", to, yes, no, flag)

    def on_not(self, modes, kind, to, x):
        self.emit("xor", kind, to, x, -1)

    def on_neg(self, modes, kind, to, x):
        self.compute(
            *(("neg", modes, kind, to, x) if "f" in kind else ("sub", modes, kind, to, 0, x))
        )

    def on_mad(self, modes, kind, to, a, b, c):
        self.emit("add", "u64", to, self.compute("mul", modes, kind, None, a, b), c)

    def on_testp(self, modes, kind, to, x):
        self.emit(modes[0], kind, to, x)

    def on_setp(self, modes, kind, to, a, b):
        if kind in ("f16", "bf16"):
            kind, (a, b) = "f32", self.widened(kind, (a, b))
        test = _NEGATED.get(modes[0], modes[0])
        operands = (b, a) if test in _SWAPPED else (a, b)
        self.emit(_SWAPPED.get(test, test), kind, to, *operands, modes=modes)
        if modes[0] in _NEGATED:
            self.on_not(modes, "pred", to, to)

    def on_bfe(self, modes, kind, to, x, start, length):
        assert int(start) + int(length) <= _bits(kind)
        self.emit("copy", f"{kind[0]}{length}", to, self.emit("shr", kind, None, x, start))

    def on_bfi(self, modes, kind, to, field, x, start, length):
        mask = self.emit("shl", "u64", None, 2 ** int(length) - 1, start)
        changes = self.emit("xor", kind, None, self.emit("shl", kind, None, field, start), x)
        self.emit("xor", kind, to, self.emit("and", kind, None, changes, mask), x)

    def on_cvt(self, modes, kind, of, to, x, second=None):
        if second:
            self.join(
                to, [self.emit("convert", kind[:-2], None, y, of=of) for y in (second, x)], 32
            )
        elif "f" not in kind + of and "sat" not in modes:
            self.emit("copy", kind, to, self.emit("copy", of, None, x))
        else:
            if any(re.fullmatch("r.i", mode) for mode in modes):
                x = self.emit("round", of, None, x, modes=modes)
            elif "sat" in modes and "f" in kind:
                x = self.emit("saturate", of, None, x, modes=modes)
            self.emit("convert", kind, to, x, of=of, modes=modes)
