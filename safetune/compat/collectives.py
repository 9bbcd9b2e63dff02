"""Puts a context of ours around each of torch's collectives, for which torch has no hook."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch.distributed as dist

# The methods of a process group that every rank of it must call. Their names vary by release.
_COLLECTIVE = re.compile(
    r"_?(all_?(gather|reduce|to_?all)|reduce|broadcast|gather|scatter|barrier)"
)

Surround = Callable[[], AbstractContextManager[None]]


@contextmanager
def around_collectives(surround: Surround) -> Iterator[None]:
    """Inside the block, start each collective and make each process group within `surround()`.

    It holds for every caller, DeepSpeed too, since all end in a method of a process group. Those of
    a coalesced collective come only once its context has been left.
    """
    with ExitStack() as stack:
        for group_class in {dist.ProcessGroup, type(dist.group.WORLD)}:
            for name in filter(_COLLECTIVE.match, list(vars(group_class))):
                stack.enter_context(_surrounded(group_class, name, surround))
        stack.enter_context(_surrounded(dist.distributed_c10d, "_new_group_with_tag", surround))
        yield


@contextmanager
def _surrounded(owner: object, name: str, surround: Surround) -> Iterator[None]:
    """Inside the block, this function of a class or a module runs within `surround()`."""
    original = vars(owner)[name]
    function = getattr(owner, name)

    def call(*arguments: object, **options: object) -> object:
        with surround():
            return function(*arguments, **options)

    setattr(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, original)
