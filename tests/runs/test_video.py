import io

import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Strict

import torchpolicy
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


def test_a3c_films_the_trained_policy(train):
    filmed = []

    class Screen(Strict):
        render_mode, action = "rgb_array", None

        def step(self, action):
            self.action = action
            return np.ones(2, np.float32), action[0], False, False, {}

        def render(self):
            filmed.append(self.action)
            return np.zeros((4, 4, 3), np.uint8)

    def env():
        return TimeLimit(Screen(action_space=spaces.Box(-1, 1, (1,))), 5)

    policy = torchpolicy.load(train("loss=a3c", "eval.video=true", "total_steps=6000", env=env))
    expected = policy.compute_actions(np.ones((1, 2)))[0][0]
    assert expected > 0.1
    assert len(filmed) > 3
    np.testing.assert_allclose(filmed[-1], expected, atol=1e-6)
