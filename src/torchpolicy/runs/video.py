"""Video files, written frame by frame."""

from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from torchpolicy.errors import UserError, missing_extra

MAX_GIF_FRAMES = 5_000  # a GIF is built in memory


class GifWriter:
    def __init__(self, file: Path | IO[bytes], fps: float, max_pixels: int = 480) -> None:
        self._file, self._max_pixels = file, max_pixels
        self._every = max(1, int(np.ceil(fps / 25)))  # browsers slow down faster GIFs
        self._milliseconds = 1000 * self._every / fps
        self._frames: list[Image.Image] = []
        self._seen = 0

    def add(self, frame: np.ndarray) -> None:
        if self._seen % self._every == 0:
            if len(self._frames) == MAX_GIF_FRAMES:
                raise UserError(f"a GIF holds up to {MAX_GIF_FRAMES:,} frames. Write an .mp4.")
            image = Image.fromarray(frame)
            image.thumbnail((self._max_pixels, self._max_pixels))
            self._frames.append(image.quantize(method=Image.Quantize.FASTOCTREE))
        self._seen += 1

    def close(self) -> None:
        first, *rest = self._frames
        options = {"save_all": True, "append_images": rest, "duration": self._milliseconds}
        first.save(self._file, "GIF", loop=0, **options)


class Mp4Writer:
    def __init__(self, path: Path, fps: float) -> None:
        try:
            import imageio_ffmpeg
        except ImportError:
            raise missing_extra("writing .mp4", "video") from None
        self._start = lambda size: imageio_ffmpeg.write_frames(
            path, size, fps=fps, macro_block_size=2, ffmpeg_log_level="error"
        )
        self._encoder: Any = None

    def add(self, frame: np.ndarray) -> None:
        if self._encoder is None:
            self._encoder = self._start((frame.shape[1], frame.shape[0]))
            self._encoder.send(None)
        self._encoder.send(frame)

    def close(self) -> None:
        self._encoder.close()


WRITERS: dict[str, type[GifWriter | Mp4Writer]] = {".gif": GifWriter, ".mp4": Mp4Writer}
