"""How a model sizes and cuts an image, and which tokens stand for it, as in transformers' processors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import ModelFiles
from surefoot.errors import CheckpointError

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # Width and height, as in Pillow.
# A number is a token's id. A string is text, in which a special token's name is that token.
Layout = list[int | str]

MAX_ASPECT_RATIO = 200  # For `DynamicSize`.
_LONGEST_TILED_EDGE = 4096


class UnfitImageError(Exception):
    """It ends a sentence that begins with the image's place."""


class FixedSize(msgspec.Struct, frozen=True, tag=True):
    """Gemma 3 stretches every image to one square."""

    kwargs: ClassVar[tuple[str, ...]] = ()
    side: int
    begin_id: int
    end_id: int

    def with_kwargs(self, given: Mapping[str, Any]) -> Self:
        return self

    def most_tokens(self, token_side: int) -> int:
        return (self.side // token_side) ** 2

    def feature_sizes(self, size: Size, token_side: int) -> list[Size]:
        return [(self.side, self.side)]

    def cut(self, image: "Image", token_side: int, resample: int) -> list["Image"]:
        return [image.resize((self.side, self.side), resample)]

    def placeholder(self, token_id: int) -> tuple[Layout, int, Layout]:
        return [], self.begin_id, []

    def layout(self, size: Size, token_id: int) -> Layout:
        return ["\n\n", self.begin_id, token_id, self.end_id, "\n\n"]


class Tiles(msgspec.Struct, frozen=True, tag=True):
    """Idefics3 and SmolVLM show an image in square tiles, row after row, and then whole in one more."""

    kwargs: ClassVar[tuple[str, ...]] = ("size", "do_image_splitting")
    side: int
    longest_edge: int
    do_image_splitting: bool

    def with_kwargs(self, given: Mapping[str, Any]) -> "Tiles":
        edge = given.get("size", {}).get("longest_edge", self.longest_edge)
        return Tiles(self.side, edge, given.get("do_image_splitting", self.do_image_splitting))

    def most_tokens(self, token_side: int) -> int:
        return (self.side // token_side) ** 2

    def feature_sizes(self, size: Size, token_side: int) -> list[Size]:
        tiles = math.prod(self._grid(size))
        return [(self.side, self.side)] * (tiles + (tiles > 1))

    def cut(self, image: "Image", token_side: int, resample: int) -> list["Image"]:
        (columns, rows), side = self._grid(image.size), self.side
        image = image.resize(self._scaled(image.size), resample).resize((columns * side, rows * side), resample)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return tiles if len(tiles) == 1 else [*tiles, image.resize((side, side), resample)]

    def placeholder(self, token_id: int) -> tuple[Layout, int, Layout]:
        return [], token_id, []

    def layout(self, size: Size, token_id: int) -> Layout:
        (columns, rows), around, layout = self._grid(size), "<fake_token_around_image>", Layout()
        for row in range(1, 1 + rows) if columns * rows > 1 else ():
            for column in range(1, 1 + columns):
                layout += [f"{around}<row_{row}_col_{column}>", token_id]
            layout.append("\n" if row < rows else "\n\n")
        return [*layout, f"{around}<global-img>", token_id, around]

    def _scaled(self, size: Size) -> Size:
        """The longest edge takes its set length, and the other an even one."""
        width, height = _with_longest_edge(size, self.longest_edge)
        is_wide = size[0] >= size[1]
        size = (width, max(1, height + height % 2)) if is_wide else (max(1, width + width % 2), height)
        width, height = _with_longest_edge(size, _LONGEST_TILED_EDGE) if max(size) > _LONGEST_TILED_EDGE else size
        return max(1, width), max(1, height)

    def _grid(self, size: Size) -> Size:
        if not self.do_image_splitting:
            return 1, 1
        scaled = self._scaled(size)
        width, height = _with_longest_edge(scaled, -(-max(scaled) // self.side) * self.side)
        return max(1, -(-width // self.side)), max(1, -(-height // self.side))


class DynamicSize(msgspec.Struct, frozen=True, tag=True):
    """Qwen keeps an image's shape, and its size if that is within bounds."""

    kwargs: ClassVar[tuple[str, ...]] = ("size", "min_pixels", "max_pixels")
    min_pixels: int
    max_pixels: int
    begin_id: int
    end_id: int

    def with_kwargs(self, given: Mapping[str, Any]) -> Self:
        size = given.get("size", {})
        most = given.get("max_pixels", size.get("longest_edge", self.max_pixels))
        least = given.get("min_pixels", size.get("shortest_edge", self.min_pixels))
        return msgspec.structs.replace(self, min_pixels=least, max_pixels=most)

    def most_tokens(self, token_side: int) -> int:
        """Rounding a thin image's sides up to whole tokens may add a row and a column."""
        tokens = -(-max(self.min_pixels, self.max_pixels) // token_side**2)
        return tokens + math.isqrt(MAX_ASPECT_RATIO * tokens) + math.isqrt(tokens) + 3

    def feature_sizes(self, size: Size, token_side: int) -> list[Size]:
        if max(size) > MAX_ASPECT_RATIO * min(size):
            raise UnfitImageError(f"has one side over {MAX_ASPECT_RATIO} times as long as the other. Crop it")
        columns, rows = (round(edge / token_side) for edge in size)
        if (pixels := columns * rows * token_side**2) > self.max_pixels:
            shrink = math.sqrt(math.prod(size) / self.max_pixels)
            columns, rows = (max(1, math.floor(edge / shrink / token_side)) for edge in size)
        elif pixels < self.min_pixels:
            growth = math.sqrt(self.min_pixels / math.prod(size))
            columns, rows = (math.ceil(edge * growth / token_side) for edge in size)
        return [(columns * token_side, rows * token_side)]

    def cut(self, image: "Image", token_side: int, resample: int) -> list["Image"]:
        return [image.resize(size, resample) for size in self.feature_sizes(image.size, token_side)]

    def placeholder(self, token_id: int) -> tuple[Layout, int, Layout]:
        return [self.begin_id], token_id, [self.end_id]

    def layout(self, size: Size, token_id: int) -> Layout:
        return [token_id]


@dataclass(frozen=True)
class ImageConfig:
    """A sizing cuts an image into features. Its `placeholder` is what a chat template writes for an image, and its
    `layout` replaces the token in the middle of that. There `token_id` stands once for all the tokens of each feature.
    Its `kwargs` are the keys of mm_processor_kwargs that it has.
    """

    token_id: int
    token_side: int  # In pixels.
    resample: int  # Pillow's filter.
    sizing: FixedSize | Tiles | DynamicSize

    @property
    def most_tokens(self) -> int:
        """Of one feature."""
        return self.sizing.most_tokens(self.token_side)

    def tokens(self, feature_size: Size) -> int:
        return math.prod(edge // self.token_side for edge in feature_size)

    def takes_features_of(self, other: "ImageConfig") -> bool:
        def interface(config: ImageConfig) -> tuple[object, ...]:
            return config.token_id, config.token_side, type(config.sizing), getattr(config.sizing, "side", None)

        return interface(self) == interface(other)

    def with_kwargs(self, given: Mapping[str, Any]) -> "ImageConfig":
        return replace(self, sizing=self.sizing.with_kwargs(given))


def read_preprocessor(files: ModelFiles) -> Config:
    """transformers 5 nests it in the processor's file."""
    if nested := Config.read(files.find("processor_config.json")).section("image_processor"):
        return nested
    if (path := files.find("preprocessor_config.json")) is None:
        raise CheckpointError(f"{files.name} has no preprocessor_config.json. Copy it from the original model.")
    return Config.read(path)


def read_resample(preprocessor: Config, default: int) -> int:
    preprocessor.require("do_resize", True)
    preprocessor.require("resample", *range(6))
    return preprocessor.integer("resample", default, minimum=0)


def _with_longest_edge(size: Size, edge: int) -> Size:
    """In floats, as transformers has it: that decides where a side falls just short of a whole number."""
    ratio = size[0] / size[1]
    return (edge, int(edge / ratio)) if size[0] >= size[1] else (int(edge * ratio), edge)
