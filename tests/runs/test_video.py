import io

import imageio_ffmpeg
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchpolicy import UserError, cli


def test_evaluation_clips_and_video_files(train, tmp_path, capsys):
    run = train("loss=a2c", "eval.video=true", "compile=false")
    (clip,) = EventAccumulator(str(run)).Reload().Images("eval/video")
    assert Image.open(io.BytesIO(clip.encoded_image_string)).n_frames > 2

    for name in ("film.mp4", "film.gif"):
        capsys.readouterr()
        cli.main(["evaluate", str(run), "--episodes", "1", "--video", str(tmp_path / name)])
    length = int(capsys.readouterr().out.splitlines()[0].split()[-1])
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "film.mp4")[0] == length
    assert Image.open(tmp_path / "film.gif").n_frames > 2


def test_an_env_that_cannot_be_filmed_is_refused_before_training(train, tmp_path):
    with pytest.raises(UserError, match="render_mode"):
        train("loss=a2c", "env.id=toys:Const-v0", "eval.video=true")
    assert not (tmp_path / "run0").exists()
