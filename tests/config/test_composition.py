import pytest
from helpers import configure

from torchpolicy import UserError
from torchpolicy.config.composition import CONF, EXPERIMENTS

EXPERIMENT = """# @package _global_
defaults:
  - override /loss: ppo
  - override /schedule: piecewise
loss: {clip: 0.1, gamma: 0.9}
schedule: {factors: [[0, 1], [10, 0.5]]}
optimizer: {lr: 0.123, betas: [0.5, 0.5]}
model: {hidden: [7]}
epochs: 3
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(EXPERIMENT)
    return lambda *overrides: configure("experiment=mine", *overrides, config_dir=tmp_path)


@pytest.mark.parametrize("file", sorted(CONF.glob("*/*.yaml")), ids=lambda f: f.stem)
def test_every_option_composes(file):
    group, extra = file.parent.name, ["schedule.factors=[[0,1]]"] * (file.stem == "piecewise")
    extra += ["data.source=mine/demo-v0"] * (file.stem in ("bc", "iql"))
    extra += ["data.expert=outputs/expert"] * (file.stem == "dagger")
    if group == "exploration" and file.stem != "sample":
        with pytest.raises(UserError, match="cannot work with loss=a3c"):
            configure(f"{group}={file.stem}")
        extra += ["loss=dyna"]
    assert getattr(configure(f"{group}={file.stem}", *extra), group)


@pytest.mark.parametrize("file", sorted(EXPERIMENTS.glob("*.yaml")), ids=lambda f: f.stem)
def test_every_experiment_composes(file):
    assert configure(f"experiment={file.stem}").name == file.stem


def test_a_loss_brings_its_own_defaults():
    a3c, ppo = configure(), configure("loss=ppo")
    assert (a3c.loss.algorithm, a3c.settings.workers) == ("a3c", 2)
    assert ppo.settings.epochs > 1 and ppo.settings.workers == "auto"
    assert ppo.rollout_length > a3c.rollout_length


def test_an_experiment_beats_the_defaults_and_typed_values_beat_it(mine):
    config = mine("loss.clip=0.3")
    assert (config.loss.options["clip"], config.loss.gamma, config.settings.epochs) == (0.3, 0.9, 3)


def test_typed_groups_beat_an_experiment(mine):
    config = mine("optimizer=sgd", "schedule=constant", "model=lstm", "model.core_size=5")
    assert (config.optimizer.target, config.optimizer.lr) == ("torch.optim.SGD", 0.123)
    assert "betas" not in config.optimizer.options
    assert config.schedule.factor(10, 10) == 1
    assert (config.model.hidden, config.model.core_size) == ([64, 64], 5)


def test_another_loss_keeps_what_applies_of_an_experiment(mine):
    config = mine("loss=a3c")
    assert (config.loss.algorithm, config.loss.gamma) == ("a3c", 0.9)
    assert "clip" not in config.loss.options


def test_a_file_named_like_a_built_in_is_refused(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mlp.yaml").write_text("hidden: [3]")
    with pytest.raises(UserError, match="name of a built-in"):
        configure("model=mlp", config_dir=tmp_path)


def test_numbers_as_people_type_them():
    config = configure("total_steps=1e6", "seed=1_000", "name=2024")
    assert (config.total_steps, config.seed, config.name) == (1_000_000, 1000, "2024")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("total_step=5", "Did you mean total_steps"),
        ("lr=0.1", r"Did you mean optimizer\.lr"),
        ("loss.gama=0.5", r"Did you mean loss\.gamma"),
        ("+loss.gama=0.5", "Did you mean gamma"),
        ("+sede=1", "Did you mean seed"),
        ("+model.hiden=[3]", "Did you mean hidden"),
        ("loss=pop", "ppo"),
        ("env=Acrobot-v1", "env.id=Acrobot-v1"),
        ("env.kwargs.g=1", r"\+env\.kwargs\.g"),
        ("loss.clip=0.1", "add loss=ppo"),
        ("epochs=2", "no effect with loss=a3c"),
        ("+epochs=2", "no effect with loss=a3c"),
        ("loss=sac workers=2", "no effect with loss=sac"),
        ("model.core_size=8", "model=lstm"),
        ("loss.gamma=1.5", r"loss\.gamma=1\.5.*less than or equal to 1"),
        ("loss.value_coeff=-1", "not negative"),
        ("loss.value_coeff=high", "give a number"),
        ("loss.normalize_advantages=1", "true or false"),
        ("total_steps=0", "greater than 0"),
        ("optimizer.lr=nan", "finite"),
        ("model.hidden=[64,0]", r"model\.hidden"),
        ("threads=many", "'auto'"),
        ("env.backend=magic", "'async'"),
        ("schedule=piecewise", r"schedule\.factors needs a value"),
        ("model=lstm model.sequence_length=7", "must divide rollout_length"),
        ("loss._target_=no.such", "cannot import"),
        ("loss=bc", "torchpolicy record"),
        ("data.source=a.npz", "use loss=bc"),
        ("loss=bc data.source=a.npz total_steps=5", "length is `epochs`"),
        ("loss=bc data.source=a.npz rollout_length=5", "no effect with loss=bc"),
        ("loss=bc data.source=a.npz +loss.gamma=0.9", "no effect with loss=bc"),
        ("fine_tune.min_std=0.1", "no effect unless init_from"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(UserError, match=message):
        configure(*overrides.split())
