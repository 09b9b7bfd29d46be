"""The one way in which this package changes Keras, where Keras offers no hook."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


def around(owner: Any, name: str) -> Callable[[Wrapper], Wrapper]:
    """Return a decorator that puts a wrapper in place of a class's or a module's function.

    The wrapper takes the original function first, and then the arguments of the call. It must leave
    the behaviour of a model without tables as it is.
    """

    def install(wrapper: Wrapper) -> Wrapper:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*arguments: Any, **options: Any) -> Any:
            return wrapper(original, *arguments, **options)

        setattr(owner, name, tf.autograph.experimental.do_not_convert(patched))
        return wrapper

    return install
