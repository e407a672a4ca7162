"""Seeded images for the vision miniature, which takes one token for each 32 by 32 pixels."""

import base64
import io

import numpy
from PIL import Image


def picture(seed, width=128, height=128):
    pixels = numpy.random.default_rng(seed).integers(0, 256, (height, width, 3), numpy.uint8)
    return Image.fromarray(pixels)


def as_chat_part(image):
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
