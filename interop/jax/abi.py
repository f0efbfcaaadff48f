"""The part of XLA's `ffi/api/c_api.h` that a handler needs, under the names that it has in jaxlib 0.10."""

from __future__ import annotations

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_void_p,
)
from typing import Any

API_MAJOR, API_MINOR = 0, 3
METADATA_EXTENSION = 1
STRING_ATTRIBUTE = 4
INVALID_ARGUMENT, RESOURCE_EXHAUSTED, INTERNAL, CANCELLED = 3, 8, 13, 1
DTYPES = {4: "int32", 5: "int64", 6: "uint8", 10: "float16", 11: "float32", 12: "float64", 16: "bfloat16"}

Function = CFUNCTYPE(c_void_p, c_void_p)
"""A handler, and each function of the API: takes a struct, and returns an error or null."""


class Extension_Base(Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p))


_HEAD: tuple[tuple[str, Any], ...] = (("struct_size", c_size_t), ("extension_start", POINTER(Extension_Base)))


class Api_Version(Structure):
    _fields_ = (*_HEAD, ("major_version", c_int), ("minor_version", c_int))


class Metadata(Structure):
    _fields_ = (("struct_size", c_size_t), ("api_version", Api_Version), ("traits", c_uint32))


class Metadata_Extension(Structure):
    _fields_ = (("extension_base", Extension_Base), ("metadata", POINTER(Metadata)))


class Buffer(Structure):
    _fields_ = (*_HEAD, ("dtype", c_int), ("data", c_void_p), ("rank", c_int64), ("dims", POINTER(c_int64)))


class ByteSpan(Structure):
    _fields_ = (("ptr", c_void_p), ("len", c_size_t))


class Args(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", POINTER(c_int)), ("args", POINTER(POINTER(Buffer))))


class Rets(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", POINTER(c_int)), ("rets", POINTER(POINTER(Buffer))))


class Attrs(Structure):
    _fields_ = (
        *_HEAD,
        ("size", c_int64),
        ("types", POINTER(c_int)),
        ("names", POINTER(POINTER(ByteSpan))),
        ("attrs", POINTER(POINTER(ByteSpan))),
    )


class Error_Create_Args(Structure):
    _fields_ = (*_HEAD, ("message", c_char_p), ("errc", c_int))


class Stream_Get_Args(Structure):
    _fields_ = (*_HEAD, ("ctx", c_void_p), ("stream", c_void_p))


class DeviceOrdinal_Get_Args(Structure):
    _fields_ = (*_HEAD, ("ctx", c_void_p), ("device_ordinal", c_int32))


class Api(Structure):
    _fields_ = (
        *_HEAD,
        ("api_version", Api_Version),
        ("internal_api", c_void_p),
        ("XLA_FFI_Error_Create", Function),
        ("_unused", c_void_p * 3),
        ("XLA_FFI_Stream_Get", Function),
        ("_also_unused", c_void_p * 12),
        ("XLA_FFI_DeviceOrdinal_Get", Function),
    )


class CallFrame(Structure):
    _fields_ = (
        *_HEAD,
        ("api", POINTER(Api)),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", Args),
        ("rets", Rets),
        ("attrs", Attrs),
    )
