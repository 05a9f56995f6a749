"""Columns that other Lance tools make, six values each, for the tests in test_type_cross.py."""

import datetime as dt
import uuid
from dataclasses import dataclass, field
from decimal import Decimal

import lance
import pyarrow as pa
from lance.arrow import BFloat16Array

ROWS = 6
LEGACY_BLOB = {"lance-encoding:blob": "true"}
PACKED = {"lance-encoding:packed": "true"}
# With these thresholds the values of `blobs` are stored inline, packed and in a file of their own.
THRESHOLDS = {"inline_size_threshold": 16, "dedicated_size_threshold": 1000}
BYTES = [b"a", b"b" * 100, None, b"c" * 2000, b"", b"d" * 200]


@dataclass
class Kind:
    columns: list[tuple[pa.Field, pa.Array]]
    write_options: dict = field(default_factory=dict)
    schema_metadata: dict | None = None


class Celsius(pa.ExtensionType):
    """An application's own type, which refuses other storage as most of them do."""

    def __init__(self):
        super().__init__(pa.float32(), "example.celsius")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        assert storage_type == pa.float32()
        return cls()


pa.register_extension_type(Celsius())


def column(name, array, **arguments):
    return pa.field(name, array.type, **arguments), array


def values(make, kind):
    """The third value is NULL."""
    return pa.array([None if n == 2 else make(n) for n in range(ROWS)], kind)


def extension(kind, make):
    return pa.ExtensionArray.from_storage(kind, values(make, kind.storage_type))


def struct_of(*columns, nulls=()):
    mask = pa.array([n in nulls for n in range(ROWS)])
    fields, arrays = zip(*columns, strict=True)
    return pa.StructArray.from_arrays(arrays, fields=fields, mask=mask)


def numbers():
    return column("x", pa.array(range(ROWS), pa.int32()))


def plain(_folder, version):
    start = dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
    arrays = {
        "price": values(lambda n: Decimal(n) / 4, pa.decimal128(9, 2)),
        "moment": values(lambda n: start + dt.timedelta(n), pa.timestamp("us", "UTC")),
        "flag": values(lambda n: n % 2 == 0, pa.bool_()),
        "words": values(lambda n: "ü" * n, pa.large_string()),
        "label": values(lambda n: "ab"[n % 2], pa.string()).dictionary_encode(),
        "bytes": values(lambda n: bytes(n), pa.binary()),
        "items": values(lambda n: list(range(n)), pa.list_(pa.int32())),
        "vector": values(lambda n: [n, 0.5], pa.list_(pa.float32(), 2)),
        "pair": struct_of(numbers(), nulls=() if version == "2.0" else (2,)),
    }
    if version == "2.2":
        arrays["tags"] = values(lambda n: [("k", n)], pa.map_(pa.string(), pa.int32()))
    return Kind([column(name, array) for name, array in arrays.items()])


def extensions(_folder, _version):
    json = extension(pa.json_(), str)
    halves = BFloat16Array.from_buffers(
        lance.arrow.BFloat16Type(), 2 * ROWS, [None, pa.py_buffer(bytes(range(4 * ROWS)))]
    )
    arrays = {
        "j": json,
        "u": extension(pa.uuid(), lambda n: uuid.UUID(bytes=b"%016d" % n).bytes),
        "tensor": extension(pa.fixed_shape_tensor(pa.float32(), [2, 2]), lambda n: [n, 1, 2, 3]),
        "b8": extension(pa.bool8(), lambda n: n % 2),
        "degrees": extension(Celsius(), float),
        "halves": pa.FixedSizeListArray.from_arrays(halves, 2),
        "inner": struct_of(numbers(), column("j", json)),
    }
    return Kind([column(name, array) for name, array in arrays.items()])


def legacy_blob(_folder, _version):
    return Kind([column("c", pa.array(BYTES, pa.large_binary()), metadata=LEGACY_BLOB)])


def legacy_blob_in_struct(folder, version):
    return Kind([column("c", struct_of(numbers(), *legacy_blob(folder, version).columns))])


def blobs(name, contents, nullable=True):
    return lance.blob_field(name, nullable=nullable, **THRESHOLDS), lance.blob_array(contents)


def blob(_folder, _version):
    return Kind([blobs("c", BYTES)])


def managed_blob(_folder, _version):
    return Kind([blobs("c", BYTES)], schema_metadata={"lance.blob.managed": "true"})


def with_references(folder):
    """`BYTES`, but the first is a whole file outside the table and the second a part of one."""
    outside = folder / "outside" / "film.bin"
    outside.parent.mkdir(exist_ok=True)
    outside.write_bytes(b"0123456789")
    whole, part = lance.Blob.from_uri(outside.as_uri()), lance.Blob.from_uri(outside.as_uri(), 2, 3)
    return [whole, part, *BYTES[2:]]


OUTSIDE_BASES = {"allow_external_blob_outside_bases": True}


def external_blob(folder, _version):
    return Kind([blobs("c", with_references(folder))], OUTSIDE_BASES)


def external_blob_in_base(folder, _version):
    base = lance.DatasetBasePath((folder / "outside").as_uri(), name="outside", id=1)
    return Kind([blobs("c", with_references(folder))], {"initial_bases": [base]})


def blob_in_struct(folder, _version):
    json = column("j", extension(pa.json_(), str))
    array = struct_of(numbers(), json, blobs("b", with_references(folder)), nulls=(4,))
    return Kind([column("c", array)], OUTSIDE_BASES)


def blob_in_list(folder, _version):
    item, items = blobs("item", with_references(folder))
    # pylance 14 panics if all that it reads from a page of blobs is a NULL list, so no statement
    # leaves the fifth row alone in its fragment.
    offsets = pa.array([0, 1, 2, 3, None, 5, 6], pa.int32())
    array = pa.ListArray.from_arrays(offsets, items, type=pa.list_(item))
    return Kind([column("c", array)], OUTSIDE_BASES)


def packed_struct(_folder, version):
    columns = [numbers(), column("y", pa.array([n / 2 for n in range(ROWS)]))]
    if version == "2.2":
        columns.append(column("z", pa.array(["z" * n for n in range(ROWS)])))
    return Kind([column("c", struct_of(*columns), metadata=PACKED)])


# Each kind, with the file versions that can store it.
KINDS = {
    plain: ["2.0", "2.1", "2.2"],
    extensions: ["2.0", "2.2"],
    legacy_blob: ["2.0", "2.1"],
    legacy_blob_in_struct: ["2.1"],
    blob: ["2.2"],
    managed_blob: ["2.2"],
    external_blob: ["2.2"],
    external_blob_in_base: ["2.2"],
    blob_in_struct: ["2.2"],
    blob_in_list: ["2.2"],
    packed_struct: ["2.0", "2.1", "2.2"],
}


def write(uri, kind, version, **options):
    """Writes two fragments with the key `id`, a number `n` and the columns of `kind`."""
    key = {"lance-schema:unenforced-primary-key": "true"}
    ids = pa.array(range(ROWS), pa.int64())
    columns = [column("id", ids, nullable=False, metadata=key), column("n", ids), *kind.columns]
    fields, arrays = zip(*columns, strict=True)
    table = pa.Table.from_arrays(arrays, schema=pa.schema(fields, kind.schema_metadata))
    options |= kind.write_options
    return lance.write_dataset(
        table, uri, data_storage_version=version, max_rows_per_file=ROWS // 2, **options
    )
