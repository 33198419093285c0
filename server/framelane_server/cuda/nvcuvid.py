"""The structures and functions of NVDECODE, the driver's video decoding API."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int, c_short, c_ubyte, c_uint, c_ulong, c_void_p

CODEC_IDS = {"h264": 4, "hevc": 8}  # The driver reports no decode status for VP9.
CHROMA_420 = 1
END_OF_PICTURE = 8  # A packet flag.
FULL_RANGE = 8  # A bit of `VideoFormat.signal_flags`.
PREFER_HARDWARE = 4  # A creation flag.
DECODE_SUCCESS = 2
MAX_SURFACE_COUNT = 32


class VideoFormat(ctypes.Structure):
    """CUVIDEOFORMAT."""

    _fields_ = (
        ("codec", c_int),
        ("frame_rate", c_uint * 2),
        ("is_progressive", c_ubyte),
        ("extra_luma_bits", c_ubyte),
        ("extra_chroma_bits", c_ubyte),
        ("min_surface_count", c_ubyte),
        ("coded_width", c_uint),
        ("coded_height", c_uint),
        ("display_area", c_int * 4),  # Left, top, right and bottom.
        ("chroma_format", c_int),
        ("bit_rate", c_uint),
        ("aspect_ratio", c_int * 2),
        ("signal_flags", c_ubyte),
        ("colour_primaries", c_ubyte),
        ("transfer", c_ubyte),
        ("matrix_coefficients", c_ubyte),
    )


class PictureParameters(ctypes.Structure):
    """The start of CUVIDPICPARAMS, which the parser allocates."""

    _fields_ = (
        ("macroblock_counts", c_int * 2),
        ("surface_index", c_int),
        ("is_field", c_int),
        ("field_flags", c_int * 2),
        ("data_bytes", c_uint),
        ("data", c_void_p),
        ("slice_count", c_uint),
        ("slice_offsets", c_void_p),
        ("is_reference", c_int),
        ("is_intra", c_int),
    )


SequenceCallback = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(VideoFormat))
DecodeCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)


class ParserParameters(ctypes.Structure):
    """CUVIDPARSERPARAMS."""

    _fields_ = (
        ("codec", c_int),
        ("max_surface_count", c_uint),
        ("clock_rate", c_uint),
        ("error_threshold", c_uint),
        ("max_display_delay", c_uint),
        ("reserved", c_uint * 5),
        ("user_data", c_void_p),
        ("on_sequence", SequenceCallback),
        ("on_decode", DecodeCallback),
        ("on_display", c_void_p),
        ("reserved_pointers", c_void_p * 8),
    )


class SourcePacket(ctypes.Structure):
    """CUVIDSOURCEDATAPACKET."""

    _fields_ = (
        ("flags", c_ulong),
        ("size", c_ulong),
        ("data", ctypes.c_char_p),
        ("timestamp", ctypes.c_longlong),
    )


class DecoderParameters(ctypes.Structure):
    """CUVIDDECODECREATEINFO. An `output_format` of 0 is NV12."""

    _fields_ = (
        ("width", c_ulong),
        ("height", c_ulong),
        ("surface_count", c_ulong),
        ("codec", c_int),
        ("chroma_format", c_int),
        ("creation_flags", c_ulong),
        ("extra_bits", c_ulong),
        ("is_intra_only", c_ulong),
        ("max_size", c_ulong * 2),
        ("reserved", c_ulong),
        ("display_area", c_short * 4),
        ("output_format", c_int),
        ("deinterlace_mode", c_int),
        ("target_width", c_ulong),
        ("target_height", c_ulong),
        ("output_surface_count", c_ulong),
        ("context_lock", c_void_p),
        ("target_area", c_short * 4),
        ("reserved_end", c_ulong * 5),
    )


class MapParameters(ctypes.Structure):
    """CUVIDPROCPARAMS."""

    _fields_ = (
        ("is_progressive", c_int),
        ("reserved", c_uint * 13),
        ("stream", c_void_p),
        ("reserved_end", c_uint * 50),
    )


class DecodeStatus(ctypes.Structure):
    """CUVIDGETDECODESTATUS."""

    _fields_ = (("status", c_int), ("reserved", c_uint * 47))


class Library:
    """Each function returns a CUresult. Raises `OSError` if the driver's library is missing."""

    def __init__(self, name: str = "libnvcuvid.so.1") -> None:
        # Retaking the GIL from a busy event loop takes longer than a brief call, so those keep it.
        blocking, brief = ctypes.CDLL(name), ctypes.PyDLL(name)
        self.create_parser = brief.cuvidCreateVideoParser
        self.destroy_parser = brief.cuvidDestroyVideoParser
        self.parse_packet = brief.cuvidParseVideoData
        self.create_decoder = blocking.cuvidCreateDecoder
        self.destroy_decoder = blocking.cuvidDestroyDecoder
        self.decode_picture = blocking.cuvidDecodePicture
        self.map_picture = blocking.cuvidMapVideoFrame64
        self.unmap_picture = brief.cuvidUnmapVideoFrame64
        self.get_status = brief.cuvidGetDecodeStatus
