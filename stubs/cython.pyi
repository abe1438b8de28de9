"""The part of Cython's pure Python mode that streamproc uses. Cython's own module is untyped."""

import builtins
from typing import Any, overload

type bint = bool
type int = builtins.int
type longlong = builtins.int
type ulonglong = builtins.int
type Py_ssize_t = builtins.int
type double = float
type void = None

compiled: bool

def ccall[T](function: T) -> T: ...
def cclass[T](cls: T) -> T: ...
def cfunc[T](function: T) -> T: ...
def final[T](cls: T) -> T: ...
def no_gc[T](cls: T) -> T: ...
@overload
def declare(c_type: object, *, visibility: str) -> Any: ...
@overload
def declare[T](c_type: object, value: T) -> T: ...
