"""Looking into an iterator: what it wraps, what it holds, and how to make it again."""

from __future__ import annotations

import gc
import inspect
import itertools
import operator
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from onward.data import inspection
from onward.drivers.script.passes import Pass
from onward.state.graph import scopes
from onward.state.graph.reader import is_users_function, table_of
from onward.utils import digests, pytree


class Through:
    """Gives a loop the items of an iterator that outlasts it, by way of `take`."""

    def __init__(self, take: Callable[[], Any], length: Callable[[], int]) -> None:
        self._take, self._length = take, length

    def __iter__(self) -> Through:
        return self

    def __next__(self) -> Any:
        return self._take()

    def __len__(self) -> int:
        return self._length()

    def __bool__(self) -> bool:
        return True


_SEQUENCES: list[Any] = [[], (), range(0), range(2**64), "", "é"]
_OF_SEQUENCES = tuple({type(iter(one)) for one in _SEQUENCES})
_PASSING_ON = (Pass, Through, enumerate, zip, itertools.islice, itertools.count, itertools.cycle, *_OF_SEQUENCES)
_HOARDING = ("cycle", "_tee")
_FEW = 8


def _is_iterator(value: Any) -> bool:
    """A loader's own iterator is only reached through the loader that keeps it."""
    return hasattr(type(value), "__next__") and (type(value) is Pass or not isinstance(value, _BaseDataLoaderIter))


def _live(iterator: Any) -> dict[str, Any]:
    """Returns the variables that a generator will read again."""
    if type(iterator) is not types.GeneratorType or (frame := iterator.gi_frame) is None:
        return {}
    reads = scopes.future_of(frame).reads
    return {name: one for name, one in scopes.locals_of(frame).items() if reads is None or name in reads}


def inside(iterator: Any) -> list[Any]:
    """Returns it, and the iterators that it takes its items from."""
    found = [iterator]
    for one in found:
        held = [] if isinstance(one, Pass) else [*gc.get_referents(one), *table_of(one).values()]
        held += [part for value in held if type(value) is tuple and len(value) <= _FEW for part in value]
        held += [part for value in _live(one).values() for part in table_of(value).values()]
        for part in filter(_is_iterator, held):
            found += [part] if len(found) < 100 and all(part is not known for known in found) else []
    return found


def range_of(iterable: Any) -> range | None:
    """Returns the numbers that it will give, if it is a range, a list of one, or a progress bar round either."""
    if type(iterable).__module__.startswith("tqdm."):
        iterable = getattr(iterable, "iterable", None)
    if type(iterable) is list and iterable and type(first := iterable[0]) is int:
        numbers = range(first, first + len(iterable))
        return numbers if set(map(type, iterable)) == {int} and iterable == list(numbers) else None
    return iterable if type(iterable) is range else None


def only_passes_on(iterator: Any) -> bool:
    """Tells whether no code of the script's runs in it, outside its loaders."""
    return all(type(one) in _PASSING_ON for one in inside(iterator))


def _batches_held(iterator: Any) -> list[Any]:
    held = gc.get_referents(iterator) if type(iterator).__name__ in _HOARDING else _live(iterator).values()
    return [one for one in held if type(one) in (list, deque) and len(one) > _FEW and pytree.is_data(one[0])]


def hoards(iterator: Any) -> bool:
    """Tells whether it keeps batches for later, so that a replay must load them all."""
    return any(type(one).__name__ in _HOARDING or _batches_held(one) for one in inside(iterator))


def fingerprint(iterator: Any, spent: Collection[int]) -> int:
    """Digests the counts and the batches that it holds, but for the `spent` ids. A progress bar's follow the clock."""
    found: list[Any] = []
    for one in inside(iterator):
        if type(one) is types.GeneratorType and one.gi_frame and "tqdm" not in one.gi_code.co_filename:
            values = [value for value in _live(one).values() if type(value) in (int, bool) or id(value) not in spent]
            found += [value for value in values if type(value) in (int, bool) and abs(value) < 10**9]
            found += [digests.sampled(value) for value in values if pytree.is_data(value) and _is_a_batch(value)]
        found += [
            digests.sampled([own[n] for n in range(0, len(own), len(own) // 64 + 1)]) for own in _batches_held(one)
        ]
    return digests.sampled(found)


def _is_a_batch(value: Any) -> bool:
    nodes = list(itertools.islice(pytree.walk(value), 257))
    return len(nodes) <= 256 and any(hasattr(type(node), "dtype") for _, node, _ in nodes)


def generators_of(iterator: Any) -> list[Any]:
    """Returns the random generators that its code may draw from."""
    chain = [one for one in inside(iterator) if not isinstance(one, Pass)]
    return inspection.generators_in(*chain, *(part for one in chain for part in gc.get_referents(one)))


def recipe_of(iterator: Any) -> list[Any] | None:
    """Returns what `make` needs to make it again as it is now, if that is known."""
    kind = type(iterator)
    if kind is Pass:
        return ["iter", iterator.loader, 0]
    if kind is types.GeneratorType:
        return _of_a_generator(iterator)
    if kind in _OF_SEQUENCES:
        _, (sequence,), *taken = iterator.__reduce__()
        return ["iter", sequence, next(iter(taken), None) or 0]
    if kind is enumerate or kind is zip:
        given = iterator.__reduce__()[1]
        inner = list(map(recipe_of, given[:1] if kind is enumerate else given))
        return [kind.__name__, inner, given[1] if kind is enumerate else 0] if all(inner) else None
    if kind is itertools.cycle and not any(type(one) is list and one for one in gc.get_referents(iterator)):
        inner = list(map(recipe_of, filter(_is_iterator, gc.get_referents(iterator))))[-1:]
        return ["cycle", inner, 0] if inner and all(inner) else None
    return None


def _of_a_generator(generator: Any) -> list[Any] | None:
    if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
        return None
    code, variables = generator.gi_code, scopes.locals_of(generator.gi_frame)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if len(names) == 1 and code is getattr(getattr(type(variables[names[0]]), "__iter__", None), "__code__", None):
        return ["iter", variables[names[0]], 0]
    function = next((one for one in gc.get_referents(generator) if getattr(one, "__code__", None) is code), None)
    if not is_users_function(function) or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return None
    if code.co_posonlyargcount or code.co_name == "<genexpr>":
        return None
    return ["call", function, {name: variables[name] for name in names}]


def make(recipe: Any) -> Iterator[Any] | None:
    """Makes an iterator as the script did. It calls only `iter` and the script's own generators."""
    with suppress(TypeError, ValueError):
        maker, given, more = recipe
        if maker == "iter":
            deque(itertools.islice(made := iter(given), operator.index(more)), 0)
            return made  # type: ignore[no-any-return]
        if maker == "call":
            return given(**more) if is_users_function(given) and inspect.isgeneratorfunction(given) else None
        inner: list[Any] = list(map(make, given))
        if maker == "zip":
            return zip(*inner, strict=False)
        return enumerate(inner[0], more) if maker == "enumerate" else itertools.cycle(*inner)
    return None
