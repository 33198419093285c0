"""Builds the protocol's masks, class maps and tensors from arrays."""

import itertools

import numpy as np

from framelane_proto.v1 import vision_pb2 as pb


def encode_mask(mask, left=0, top=0):
    height, width = mask.shape
    bits = np.packbits(mask, axis=1).tobytes()
    return pb.Mask(left=left, top=top, width=width, height=height, bits=bits)


def encode_class_map(class_map):
    runs = [(index, len(list(run))) for index, run in itertools.groupby(class_map.flat)]
    run_classes, run_lengths = np.transpose(runs)
    return pb.ClassMap(
        height=class_map.shape[0],
        width=class_map.shape[1],
        run_classes=run_classes.astype("<u2").tobytes(),
        run_lengths=run_lengths.astype("<u4").tobytes(),
    )


def encode_tensor(array, name=""):
    return pb.Tensor(name=name, dtype=array.dtype.name, shape=array.shape, data=array.tobytes())
