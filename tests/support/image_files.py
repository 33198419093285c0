"""Encoders for the image files that Pillow cannot write."""

import io
import struct
import zlib

import tifffile


def encode_tiff(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


def encode_tiff_with_thumbnail(samples, *, is_subifd=True, thumbnail_tags=(), **options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        thumbnail = samples[::8, ::8].astype("u1")
        writer.write(thumbnail, subfiletype=1, subifds=int(is_subifd), extratags=thumbnail_tags)
        writer.write(samples, **options)
    return file.getvalue()


def encode_pnm(subtype, samples, max_value):
    height, width = samples.shape[:2]
    if subtype == 7:
        depth = samples.size // (height * width)
        header = f"P7\nWIDTH {width}\nHEIGHT {height}\nDEPTH {depth}\nMAXVAL {max_value}\nENDHDR\n"
    else:
        header = f"P{subtype}\n# A comment 1 2\n{width} {height}\n{max_value}\n"
    if subtype in (2, 3):
        return (header + " ".join(map(str, samples.ravel()))).encode()
    return header.encode() + samples.astype("u1" if max_value < 256 else ">u2").tobytes()


def encode_png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def insert_png_chunk(file, name, body, count=1):
    """Inserts `count` copies of a chunk after IHDR."""
    return file[:33] + encode_png_chunk(name, body) * count + file[33:]


def insert_jpeg_segment(file, marker, body):
    return file[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + file[2:]
