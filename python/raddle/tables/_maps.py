"""Maps, sets and counters."""

from typing import Any

from raddle._arraylike import as_array
from raddle._arrays import Array, dtype_name
from raddle.tables._base import Stored, converted, exact, integers, type_name


class _Table(Stored):
    # The types that were left to the first insertion.
    _open: tuple[str, ...] = ()

    def __init__(self, capacity: int, device: Any, **dtypes: Any) -> None:
        self._open = tuple(name for name, dtype in dtypes.items() if dtype is None)
        super().__init__(
            capacity,
            device,
            **{name: type_name("int64" if dtype is None else dtype) for name, dtype in dtypes.items()},
        )

    def __len__(self) -> int:
        return int(self._table.describe()["len"])

    @property
    def key_dtype(self) -> str:
        """The name of the keys' type."""
        return str(self._table.describe()["key_dtype"])

    def remove(self, keys: Any) -> int:
        """Removes keys, and gives by how much that lowered the length."""
        return self._change("remove", self._keys(keys))

    def _keys(self, keys: Any) -> Array:
        return converted("keys", keys, self.key_dtype)

    def _insert(self, keys: Any, values: Any = None, argument: str = "values") -> None:
        given = {"key_dtype": integers("keys", keys)}
        if values is not None:
            given["value_dtype"], library = as_array(exact(argument, values), given["key_dtype"])
            shapes = [tuple(array.shape) for array in given.values()]
            if shapes[1] not in ((), shapes[0]):
                raise ValueError(
                    f"`{argument}` has shape {shapes[1]}, but must have that of `keys`, {shapes[0]}"
                )
            given["value_dtype"] = library.xp.broadcast_to(given["value_dtype"], shapes[0])
        if 0 in given["key_dtype"].shape:
            return
        facts = self._table.describe()
        dtypes: dict[str, str] = {name: facts[name] for name in ("key_dtype", "value_dtype") if name in facts}
        for name in self._open:
            own = dtype_name(given[name].dtype)
            dtypes[name] = "float64" if "float" in own else own if own == "uint64" else "int64"
        named = zip(("keys", argument), given.items(), strict=False)
        arrays = [converted(each, array, dtypes[name]) for each, (name, array) in named]
        if any(facts[name] != dtype for name, dtype in dtypes.items()):
            Stored.__init__(self, self.capacity, self.device, **dtypes)
        self._change("insert", *arrays)
        self._open = ()


class _Pairs(_Table):
    @property
    def value_dtype(self) -> str:
        """The name of the values' type."""
        return str(self._table.describe()["value_dtype"])

    def items(self, like: Array | None = None) -> tuple[Array, Array]:
        """The keys and the values, in no particular order, as NumPy arrays or where the array `like` is."""
        keys, values = self._made("items", like)
        return keys, values


class _Map(_Pairs):
    def get(self, keys: Any) -> tuple[Array, Array]:
        """Each key's value or 0, and whether it was found."""
        values, found = self._filled("get", self._keys(keys), [self.value_dtype, "bool"])
        return values, found

    def contains(self, keys: Any) -> Array:
        """Whether each key is there."""
        return self.get(keys)[1]


class HashMap(_Map):
    """A map from integers to numbers, for many keys at a time. Every integer can be a key.

    Args:
        capacity: The keys that it holds at 80% load. It grows when it must; if it cannot, the call raises
            `MemoryError` and changes nothing.
        device: `"cpu"`, `"cuda"`, `"cuda:N"`, `"sim"`, or `"auto"` for a GPU if there is one.
        key_dtype: An integer type of 32 or 64 bits. By default int64, or uint64 if the first keys are.
        value_dtype: An integer or float type of 32 or 64 bits. By default 64 bits, of the first values' kind.
    """

    _KIND = "HashMap"

    def __init__(
        self, capacity: int, device: Any = "auto", *, key_dtype: Any = None, value_dtype: Any = None
    ) -> None:
        super().__init__(capacity, device, key_dtype=key_dtype, value_dtype=value_dtype)

    def insert(self, keys: Any, values: Any) -> None:
        """Sets each key's value. Of equal keys the last wins, on every device."""
        if values is None:
            raise TypeError("`values` is None, but must be numbers")
        self._insert(keys, values)


class Counter(_Map):
    """An int64 count for each key. The arguments are those of `HashMap`."""

    _KIND = "Counter"

    def __init__(self, capacity: int, device: Any = "auto", *, key_dtype: Any = None) -> None:
        super().__init__(capacity, device, key_dtype=key_dtype)

    def insert(self, keys: Any, counts: Any = None) -> None:
        """Adds its entry of `counts`, or 1, for each time that a key occurs."""
        self._insert(keys, counts, "counts")


class HashSet(_Table):
    """A set of integers. The arguments are those of `HashMap`."""

    _KIND = "HashSet"

    def __init__(self, capacity: int, device: Any = "auto", *, key_dtype: Any = None) -> None:
        super().__init__(capacity, device, key_dtype=key_dtype)

    def insert(self, keys: Any) -> None:
        """Adds keys."""
        self._insert(keys)

    def contains(self, keys: Any) -> Array:
        """Whether each key is there."""
        return self._filled("contains", self._keys(keys), ["bool"])[0]

    def keys(self, like: Array | None = None) -> Array:
        """The keys, in no particular order, as a NumPy array or where the array `like` is."""
        return self._made("items", like)[0]


class MultiMap(_Pairs):
    """A map with any number of values for a key. Its length counts pairs. See `HashMap`."""

    _KIND = "MultiMap"

    def __init__(
        self, capacity: int, device: Any = "auto", *, key_dtype: Any = None, value_dtype: Any = None
    ) -> None:
        super().__init__(capacity, device, key_dtype=key_dtype, value_dtype=value_dtype)

    def insert(self, keys: Any, values: Any) -> None:
        """Adds each pair, even if it is there already."""
        if values is None:
            raise TypeError("`values` is None, but must be numbers")
        self._insert(keys, values)

    def get(self, keys: Any) -> tuple[Array, Array]:
        """The values of all keys, and offsets: key `i` has `values[offsets[i]:offsets[i + 1]]`.

        The CPU keeps a key's values in the order of their insertion. A GPU keeps no order.
        """
        keys = self._keys(keys)
        values, offsets = self._made("get", keys, keys)
        return values, offsets
