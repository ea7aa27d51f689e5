"""Makes wire messages that are well formed, and anywhere from plausible to senseless."""

from google.protobuf.descriptor import FieldDescriptor

MAX_BATCH_BYTES = 4 << 20

_TEXTS = [
    "",
    " ",
    "\x00",
    "a\nb",
    "\u202e😀",
    "\uffff",
    "'; --",
    '"',
    "\\",
    "123",
    "é" * 128,
    "x" * 257,
]
_JSON = ["{", "nul", "1e999999999999999999999", "9" * 5000, '"\\ud800"', '"\\u0000"', "[" * 9999]
_LARGE = [f'"{"x" * size}"' for size in (600_000, (1 << 20) - 300, 1 << 20, 3_900_000)]
_NUMBERS = [0, 1, 2, 15, 16, 2**31 - 1, 2**32 - 1, 2**62, 2**63, 2**64 - 1]
_ENUMS = [*range(18), *range(100, 116), 200, 99, -1, -(2**31), 2**31 - 1]


def unknown_field(size_bytes):
    """Field 1000, as a peer with a newer .proto file might send it."""
    length = bytes([size_bytes >> shift & 127 | (shift < 21) << 7 for shift in (0, 7, 14, 21)])
    return b"\xc2\x3e" + length + bytes(size_bytes)


class Nonsense:
    """Damages fields by reflection, so new fields and messages are covered as they are added."""

    def __init__(self, random):
        self.random = random

    def damage(self, message, known):
        """Changes one field, at any depth. `known` gives plausible strings by field name."""
        random = self.random
        if not message.DESCRIPTOR.fields or random.random() < 0.06:
            message.MergeFromString(unknown_field(random.choice([1, 1 << 20, 3_900_000])))
            return
        field = random.choice(message.DESCRIPTOR.fields)
        value = getattr(message, field.name)
        if hasattr(value, "extend"):
            if random.random() < 0.2:
                del value[:]
            elif field.message_type:
                self.damage(value[0] if value and random.random() < 0.7 else value.add(), known)
            elif value and random.random() < 0.5:
                value[0] = self._scalar(field, known)
            else:
                item = self._scalar(field, known)
                value.extend([item] * (random.choice([1, 2, 50]) if len(str(item)) < 999 else 1))
        elif field.message_type:
            value.SetInParent()
            self.damage(value, known)
        else:
            setattr(message, field.name, self._scalar(field, known))

    def _scalar(self, field, known):
        random = self.random
        match field.cpp_type:
            case FieldDescriptor.CPPTYPE_BOOL:
                return random.random() < 0.7
            case FieldDescriptor.CPPTYPE_ENUM:
                return random.choice(_ENUMS if random.random() < 0.6 else range(7))
            case FieldDescriptor.CPPTYPE_UINT32:
                return random.choice(_NUMBERS) % 2**32
            case FieldDescriptor.CPPTYPE_UINT64:
                return random.choice(_NUMBERS)
        if (plausible := known(field.name)) is not None and random.random() < 0.7:
            return plausible
        if random.random() < 0.15:
            return random.choice(_LARGE)
        return random.choice(_JSON + _TEXTS[:3] if field.name.endswith("_json") else _TEXTS)
