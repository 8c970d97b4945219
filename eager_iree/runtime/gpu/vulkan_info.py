"""Asks Vulkan's loader about a device, since IREE's Python bindings give only its name."""

import ctypes
import functools
import struct
import sys

from ...core.target import MAX_BINDINGS, THREADS, Gpu
from ...errors import DeviceUnavailableError

_LIBRARY = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
_VERSION_1_3 = 1 << 22 | 3 << 12

# The `sType` of each structure that is read.
_FEATURES, _STORAGE_8, _STORAGE_16, _FLOAT16_INT8 = 1000059000, 1000177000, 1000083000, 1000082000
_PROPERTIES, _SUBGROUP, _MAINTENANCE_3, _FLOAT_CONTROLS = 1000059001, 1000094000, 1000168000, 1000197000
_MEMORY = 1000059006
_HEADER = struct.Struct("@IP")
# Byte offsets in VkPhysicalDeviceProperties and VkPhysicalDeviceFeatures.
_NAME, _BUFFER_RANGE, _STORAGE_BUFFERS, _SHARED_BYTES, _INVOCATIONS = 20, 324, 372, 512, 528
_RESOURCES, _SET_STORAGE_BUFFERS = 388, 404
_FLOAT64, _INT64, _INT16 = 156, 160, 164
# In VkPhysicalDeviceMemoryProperties: the byte offset of the heaps, and a memory type's flags.
_HEAPS, _DEVICE_LOCAL, _HOST_VISIBLE = 264, 1, 2
_PORTABILITY = b"VK_KHR_portability_enumeration"

# Kernels index bytes with signed 32-bit numbers.
_MAX_INDEXED_BYTES = 1 << 31
_LLVMPIPE_LOOP_LIMIT = 65535


def _query(function: "ctypes._NamedFuncPointer", device: int, *types: int) -> dict[int, bytes]:
    """Has `function` fill a chain of structures, and gives what follows each one's header."""
    chain = [ctypes.create_string_buffer(2048) for _ in types]
    for structure, type_, following in zip(chain, types, [*map(ctypes.addressof, chain[1:]), 0]):
        _HEADER.pack_into(structure, 0, type_, following)
    function(ctypes.c_void_p(device), chain[0])
    return {type_: structure.raw[_HEADER.size :] for type_, structure in zip(types, chain)}


def _instance(loader: ctypes.CDLL) -> ctypes.c_void_p:
    """Like IREE's, it lists drivers such as MoltenVK too, if the loader knows how. So both number devices alike."""
    application = ctypes.create_string_buffer(struct.pack("@IPPIPII", 0, 0, 0, 0, 0, 0, _VERSION_1_3))
    extensions, instance = (ctypes.c_char_p * 1)(_PORTABILITY), ctypes.c_void_p()
    for portable in 1, 0:
        request = 1, 0, portable, ctypes.addressof(application), 0, 0, portable, ctypes.addressof(extensions)
        if not (status := loader.vkCreateInstance(struct.pack("@IPIPIPIP", *request), None, ctypes.byref(instance))):
            return instance
    raise DeviceUnavailableError(f"vkCreateInstance failed with status {status}")


@functools.cache
def _read(ordinal: int) -> dict[int, bytes]:
    loader = ctypes.CDLL(_LIBRARY)
    instance = _instance(loader)
    try:
        count, devices = ctypes.c_uint32(ordinal + 1), (ctypes.c_void_p * (ordinal + 1))()
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices)
        device = devices[ordinal]
        if not device:
            raise DeviceUnavailableError(f"Vulkan's loader does not list device {ordinal}")
        features = _query(
            loader.vkGetPhysicalDeviceFeatures2, device, _FEATURES, _STORAGE_8, _STORAGE_16, _FLOAT16_INT8
        )
        features |= _query(loader.vkGetPhysicalDeviceMemoryProperties2, device, _MEMORY)
        properties = _PROPERTIES, _SUBGROUP, _MAINTENANCE_3, _FLOAT_CONTROLS
        return features | _query(loader.vkGetPhysicalDeviceProperties2, device, *properties)
    finally:
        loader.vkDestroyInstance(instance, None)


def describe(ordinal: int) -> Gpu:
    found = _read(ordinal)

    def word(type_: int, offset: int = 0, code: str = "I") -> int:
        return int(struct.unpack_from(code, found[type_], offset)[0])

    name = found[_PROPERTIES][_NAME:].split(b"\0")[0].decode(errors="replace")
    if not word(_FEATURES, _INT64) or word(_PROPERTIES, _INVOCATIONS) < THREADS:
        raise DeviceUnavailableError(f"{name} lacks 64-bit integers (shaderInt64) or workgroups of {THREADS} threads")
    has = {
        "f64": word(_FEATURES, _FLOAT64),
        "i16": word(_FEATURES, _INT16) and word(_STORAGE_16),
        "i8": word(_FLOAT16_INT8, 4) and word(_STORAGE_8),
    }
    # llvmpipe reports 128 MiB, less than many embedding tables, but it addresses all that it can allocate.
    software = name.startswith("llvmpipe")
    buffer_range = _MAX_INDEXED_BYTES if software else word(_PROPERTIES, _BUFFER_RANGE)
    bindings = [word(_PROPERTIES, limit) for limit in (_STORAGE_BUFFERS, _RESOURCES, _SET_STORAGE_BUFFERS)]
    return Gpu(
        without=tuple(feature for feature, present in has.items() if not present),
        subgroup_size=word(_SUBGROUP),
        shared_bytes=word(_PROPERTIES, _SHARED_BYTES),
        max_bindings=min(*bindings, MAX_BINDINGS["vulkan"]),
        max_buffer_bytes=min(buffer_range, word(_MAINTENANCE_3, 8, "Q"), _MAX_INDEXED_BYTES),
        loop_limit=_LLVMPIPE_LOOP_LIMIT if software else 0,
        index_bits=32,
        special_floats=tuple(bits for bits, offset in ((32, 12), (64, 16)) if word(_FLOAT_CONTROLS, offset)),
    )


def reachable_bytes(ordinal: int) -> int | None:
    """How much of a card's memory IREE can use, if not all.

    It always prefers memory that the host can see too. Without Resizable BAR, that is a heap of about 256 MiB.
    """
    memory = _read(ordinal)[_MEMORY]
    types = [struct.unpack_from("II", memory, 4 + 8 * i) for i in range(struct.unpack_from("I", memory)[0])]

    def largest_heap(wanted: int) -> int:
        heaps = {heap for flags, heap in types if flags & wanted == wanted}
        return max((struct.unpack_from("Q", memory, _HEAPS + 16 * heap)[0] for heap in heaps), default=0)

    visible = largest_heap(_DEVICE_LOCAL | _HOST_VISIBLE)
    return visible if 0 < visible < largest_heap(_DEVICE_LOCAL) else None
