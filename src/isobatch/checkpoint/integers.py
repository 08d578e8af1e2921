"""Integer weights in groups, as AWQ, GPTQ and compressed-tensors store them: (code - zero) * scale."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from isobatch.checkpoint.catalogue import Catalogue
from isobatch.checkpoint.quantisation import ADVICE, Quantisation
from isobatch.checkpoint.views import View
from isobatch.errors import SetupError
from isobatch.kernels.codings import integer_coding, integer_words
from isobatch.kernels.interface import Codes, Floats
from isobatch.kernels.memory import Bytes
from isobatch.step import Ints

# Output i of each eight is this nibble of AWQ's word.
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


class Rows(NamedTuple):
    """Some outputs' unsigned codes, and the scale and the zero of each of their groups."""

    codes: Bytes
    scales: Floats
    zeros: Ints


def by_inputs(stored: Catalogue, module: str, outputs: int, inputs: int, how: Quantisation | None) -> View:
    """AWQ packs neighbouring outputs into a word, and GPTQ neighbouring inputs."""
    if not how or how.quant_method not in ("awq", "gptq") or not how.bits:
        raise SetupError(
            f"{stored.model} has {module}.qweight, but its config.json names neither AWQ nor GPTQ."
        )
    awq, name = how.quant_method == "awq", f"{module}.qweight"
    packed = stored.take(name, None, ["i32"])
    # GPTQModel can give each module its own bits.
    bits = 4 if awq else 32 * packed.height // inputs
    if bits in (5, 6, 7):
        raise SetupError(f"{stored.model}: {name} has GPTQ codes of {bits} bits. {ADVICE}.")
    if not 2 <= bits <= 8:
        raise stored.misshapen(name, f"its config implies {outputs} outputs of {inputs} inputs")
    stored.take(name, (inputs, _words(outputs, 4)) if awq else (_words(inputs, bits), outputs), ["i32"])
    groups = stored.take(f"{module}.scales", None).height
    scales = stored.take(f"{module}.scales", (groups, outputs))
    zeros = stored.take(f"{module}.qzeros", (groups, _words(outputs, bits)), ["i32"])

    def along_outputs(words: Bytes) -> Bytes:
        codes = _unpacked(words, bits)
        if awq:
            codes = codes.reshape(len(codes), -1, 8).take(AWQ_ORDER, 2).reshape(len(codes), -1)
        return codes[:, :outputs].T

    def read(first: int, count: int) -> Rows:
        rows, words = slice(first, first + count), zeros.raw()
        # GPTQ's first format takes 1 from each zero. Where they fill a word, a 0 borrows from its neighbour.
        lowered = how.checkpoint_format == "gptq"
        if lowered and bits != 3:
            words = (words.view("<u4") + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))).view(np.uint8)
        own = (along_outputs(words)[rows].astype(np.int32) + (lowered and bits == 3)) % (1 << bits)
        if awq:
            codes = along_outputs(packed.raw())[rows]
        else:
            codes = _unpacked(np.ascontiguousarray(packed.raw().view("<u4").T[rows]).view(np.uint8), bits)
        return Rows(
            np.ascontiguousarray(codes[:, :inputs]), np.ascontiguousarray(scales.floats().T[rows]), own
        )

    group_of = _groups(stored, f"{module}.g_idx", f"{module}.scales", inputs, groups, how.group_size)
    return _view((outputs, inputs), read, bits, group_of, at_once=True)


def by_outputs(stored: Catalogue, module: str, outputs: int, inputs: int) -> View:
    """compressed-tensors, packed or in bytes, and the 8 bits of bitsandbytes."""
    packed, bits = f"{module}.weight_packed" in stored, 8
    if packed:
        bits = 32 * (tensor := stored.take(f"{module}.weight_packed", None, ["i32"])).width // inputs
        if not 2 <= bits <= 8 or tensor.shape != (outputs, _words(inputs, bits)):
            raise stored.misshapen(
                f"{module}.weight_packed", f"its config implies {outputs} outputs of {inputs} inputs"
            )
    else:
        tensor = stored.take(f"{module}.weight", (outputs, inputs), ["i8"])
    stored.unused -= {f"{module}.weight_shape", f"{module}.weight_format"}
    scale_name, divisor = (
        (f"{module}.SCB", 127) if f"{module}.SCB" in stored else (f"{module}.weight_scale", 1)
    )
    scales = stored.take(scale_name, None)
    size = scales.height * scales.width
    if not size or (size != 1 and scales.shape not in ((outputs,), (outputs, scales.width))):
        raise stored.misshapen(scale_name, f"its weights have {outputs} outputs")
    groups, zeros = max(size // outputs, 1), None
    if (name := f"{module}.weight_zero_point") in stored:
        in_words = packed and stored[name].dtype == "i32"
        zeros = stored.take(
            name, (_words(outputs, bits), groups) if in_words else scales.shape, ["i8", "i32"][: 1 + in_words]
        )

    def read(first: int, count: int) -> Rows:
        def own(values: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(
                np.broadcast_to(values.reshape(-1, groups), (outputs, groups))[first:][:count]
            )

        raw, points = tensor.rows(first, count).raw(), np.full(groups, 1 << (bits - 1), np.int32)
        if zeros and zeros.dtype == "i32":
            words = np.ascontiguousarray(zeros.raw().view("<u4").T).view(np.uint8)
            points = _unpacked(words, bits)[:, :outputs].T.astype(np.int32)
        elif zeros:
            points = zeros.raw().view(np.int8) + points[0]
        codes = np.ascontiguousarray(_unpacked(raw, bits)[:, :inputs]) if packed else raw ^ np.uint8(0x80)
        return Rows(codes, own(scales.floats() / np.float32(divisor)), own(points))

    group_of = _groups(stored, f"{module}.weight_g_idx", scale_name, inputs, groups, None)
    return _view((outputs, inputs), read, bits, group_of, at_once=groups > 1)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _unpacked(rows: Bytes, bits: int) -> Bytes:
    """Each row is a stream of codes, from the lowest bit of its first byte on."""
    if bits == 8:
        return rows
    if bits == 4:
        wide = rows.astype("<u2")
        return np.asarray((wide | wide << 4) & 0x0F0F).view(np.uint8)
    stream = np.unpackbits(rows, 1, rows.shape[1] * 8 // bits * bits, "little").reshape(len(rows), -1, bits)
    return np.packbits(stream, 2, "little")[..., 0]


def _groups(stored: Catalogue, name: str, scales: str, inputs: int, groups: int, usual: int | None) -> Ints:
    """Each input's group. Activation order scatters them."""
    if name in stored:
        listed = stored.take(name, (inputs,), ["i32"]).raw().view("<i4").ravel()
        if listed.min() < 0 or listed.max() >= groups:
            raise SetupError(f"{stored.model}: tensor {name} names a group that has no scale.")
        return listed
    size = usual if usual and usual > 0 and -(-inputs // usual) == groups else inputs // max(groups, 1)
    if not size or -(-inputs // size) != groups:
        raise stored.misshapen(scales, f"its groups do not divide {inputs} inputs")
    return np.arange(inputs, dtype=np.int32) // min(size, inputs)


def _view(
    shape: tuple[int, int], read: Callable[[int, int], Rows], bits: int, group_of: Ints, at_once: bool
) -> View:
    order = np.argsort(group_of, kind="stable").astype(np.int32)
    size, plain = int(np.count_nonzero(group_of == group_of[order[0]])), np.arange(shape[1])
    in_order, coding = bool((order == plain).all()), integer_coding(bits, size, shape[1])

    def floats(first: int, count: int) -> Floats:
        codes, scales, zeros = read(first, count)
        return np.asarray((codes - zeros.astype(np.float32).take(group_of, 1)) * scales.take(group_of, 1))

    def words(first: int, count: int) -> Bytes:
        codes, scales, zeros = read(first, count)
        return integer_words(codes if in_order else codes.take(order, 1), bits, scales, zeros, size)

    if not coding or (group_of[order] != plain // size).any():
        return View(shape, floats, at_once)
    return View(shape, floats, at_once, Codes(coding, words, at_once, None if in_order else order))
