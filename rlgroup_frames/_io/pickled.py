"""Read files from `torch.save` without torch.

No name in the file is imported or called. The names that a rollout dump needs map to stand-ins
defined here, and any other name stops the read. Only scalar and per-token tensors are decoded.
"""

import pickle
import re
import struct
import zipfile
from collections.abc import Callable
from functools import lru_cache, partial
from typing import IO, Any, NamedTuple

import xxhash

from rlgroup_frames._io.json_lines import replace_surrogates
from rlgroup_frames._io.records import TOO_DEEP, Bad, Damaged, Records, Unreadable

_MAX_VALUES = 20_000_000
_MAX_BYTES = 4 << 30
_OPAQUE = re.compile(
    r"torch\._utils\._rebuild_(tensor_v\d|parameter)|torch\.(\w+Storage|Size|b?float\d+|u?int\d+)"
    r"|numpy\.(_?core\.multiarray\._reconstruct|_?core\.numeric\._frombuffer|ndarray|dtype)"
    r"|PIL\.\w+\.\w*Image\w*"
)
_SCALARS = {"f8": "<d", "f4": "<f", "f2": "<e", "i8": "<q", "i4": "<i", "b1": "?"}
_STORAGES = {"Double": "<d", "Float": "<f", "Half": "<e", "BFloat16": "<H", "Bool": "?"}
_STORAGES |= {"Long": "<q", "Int": "<i", "Short": "<h", "Char": "b", "Byte": "B"}
# The fields of a sample whose tensors are read.
_PER_TOKEN = ("tokens", "loss_mask", "loss_masks", "rollout_log_probs", "log_probs")


class Opaque:
    """Stands in for a tensor, an array or an image. A digest of its bytes identifies it."""

    digest = ""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments
        self.__setstate__(arguments)

    def __setstate__(self, state: object) -> None:
        for part in state if isinstance(state, list | tuple) else ():
            if isinstance(part, bytes | bytearray):
                self.digest = xxhash.xxh3_64_hexdigest(part)

    def __repr__(self) -> str:
        return f"<binary value {self.digest}>" if self.digest else "<binary value>"


class _Vector(Opaque):
    """A tensor of one dimension, whose numbers can be read while its archive is open."""

    read: Callable[[], list[Any]]


class _Mapping(dict[Any, Any]):
    """Stands in for a dictionary of another type, or for an object that only holds fields."""

    def __setstate__(self, state: object) -> None:
        self.update(state if isinstance(state, dict) else {})


class _Storage(NamedTuple):
    """Where a tensor's numbers lie in the archive."""

    kind: str
    member: str


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile, folder: str) -> None:
        super().__init__(file)
        self._archive, self._folder = archive, folder
        # Many tensors may be views of one storage.
        self._read_member = lru_cache(maxsize=2 * len(_PER_TOKEN))(archive.read)

    def find_class(self, module: str, name: str) -> Any:
        # Always return a new object, so that a file cannot alter what a later file gets.
        full = f"{module}.{name}"
        if re.fullmatch(r"torch\._utils\._rebuild_tensor(_v2)?", full):
            return lambda *arguments: self._rebuild_tensor(*arguments[:4])
        if _OPAQUE.fullmatch(full):
            return type(name, (Opaque,), {})
        if re.fullmatch(r"miles\.utils\.types\.(AdapterRef|RewardSpec)", full):
            return type(name, (_Mapping,), {})
        if full in ("collections.OrderedDict", "collections.defaultdict"):
            return lambda *_: _Mapping()
        if re.fullmatch(r"(builtins|__builtin__)\.(set|frozenset)", full):
            return lambda items=(): list(items)
        if full == "_codecs.encode":
            return lambda text, _: str.encode(text, "latin-1")
        if re.fullmatch(r"numpy\._?core\.multiarray\.scalar", full):
            return lambda dtype, data: struct.unpack(_SCALARS[dtype.arguments[0]], data)[0]
        raise Unreadable(f"a pickle that names {full[:80]}, which is not on the allow-list")

    def persistent_load(self, place: Any) -> _Storage:
        _, kind, name, *_ = place
        return _Storage(kind.__name__.removesuffix("Storage"), f"{self._folder}data/{name}")

    def _rebuild_tensor(
        self, storage: _Storage, offset: int, shape: tuple[int, ...], stride: tuple[int, ...] = (1,)
    ) -> Any:
        """The value of a tensor with one element, or a stand-in for a larger tensor."""
        if shape not in ((), (1,)) or storage.kind not in _STORAGES:
            member = self._archive.getinfo(storage.member)
            place = struct.pack("<Iq", member.CRC, offset)
            if stride != (1,) or storage.kind not in _STORAGES or member.file_size > _MAX_BYTES:
                return Opaque(place)
            vector = _Vector(place)
            vector.read = partial(self._read_numbers, storage, offset, shape[0])
            return vector
        layout = struct.Struct(_STORAGES[storage.kind])
        with self._archive.open(storage.member) as file:
            file.seek(offset * layout.size)
            data = file.read(layout.size)
        # A bfloat16 is the upper half of a float32.
        is_half = storage.kind == "BFloat16"
        (value,) = struct.unpack("<f", b"\0\0" + data) if is_half else layout.unpack(data)
        return [value] if shape else value

    def _read_numbers(self, storage: _Storage, offset: int, count: int) -> list[Any]:
        import numpy as np

        dtype = np.dtype(_STORAGES[storage.kind].replace("<", "")).newbyteorder("<")
        data = self._read_member(storage.member)
        values = np.frombuffer(data, dtype, min(count, _MAX_VALUES), offset * dtype.itemsize)
        if storage.kind == "BFloat16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return list(values.tolist())


def read_pickled(stream: IO[bytes]) -> Records:
    """The `samples` of a dump, each with the dump's `rollout_id` as `dump_id`.

    A sample also gets its item of `raw_reward`, where the dump has that list.
    """
    try:
        # It holds nothing but the caller's stream, so it needs no closing.
        archive = zipfile.ZipFile(stream)
        member = next(m for m in archive.infolist() if m.filename.endswith("data.pkl"))
        if member.file_size > _MAX_BYTES:
            raise Unreadable("a pickle larger than the limit of 4 GiB")
        with archive.open(member) as file:
            dump = _Unpickler(file, archive, member.filename.removesuffix("data.pkl")).load()
    except Unreadable:
        raise
    except Exception:  # a broken pickle can raise nearly anything
        raise Damaged("a torch file that is cut off or damaged") from None
    if not isinstance(dump, dict) or not isinstance(dump.get("samples"), list):
        raise Unreadable("a torch file without rollout samples")
    raw = dump.get("raw_reward")
    raw = raw if isinstance(raw, list) and len(raw) == len(dump["samples"]) else []
    for row, sample in enumerate(dump["samples"], 1):
        if not isinstance(sample, dict):
            yield row, Bad("not a sample")
            continue
        added = {"dump_id": dump.get("rollout_id")} | ({"raw_reward": raw[row - 1]} if raw else {})
        try:
            added |= {n: sample[n].read() for n in _PER_TOKEN if type(sample.get(n)) is _Vector}
        except Exception:  # so can a broken tensor
            yield row, Bad("a tensor that is cut off or damaged")
            continue
        try:
            yield row, _Plain().convert(sample | added)
        except RecursionError:
            yield row, Bad(f"{TOO_DEEP}, or too large once its shared values are copied")


class _Plain:
    """Converts a value to JSON's types, within a budget: a pickle can reuse one list endlessly."""

    budget = _MAX_VALUES

    def convert(self, value: Any) -> Any:
        if isinstance(value, str):
            self.budget -= len(value) // 8
            return replace_surrogates(value)
        if value is None or isinstance(value, int | float):
            return value
        if not isinstance(value, dict | list | tuple):
            return repr(value if isinstance(value, Opaque) else Opaque(value))
        self.budget -= 8 + len(value)
        if self.budget < 0:
            raise RecursionError
        if isinstance(value, dict):
            return {str(self.convert(k)): self.convert(v) for k, v in value.items()}
        if set(map(type, value)) <= {int, float}:
            return list(value)
        return [self.convert(item) for item in value]
