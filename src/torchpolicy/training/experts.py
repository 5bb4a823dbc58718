"""Opens `data.expert`: a run, or a function from one observation to one action."""

from functools import partial
from pathlib import Path

from torchpolicy.config.schema import Config, Target
from torchpolicy.config.targets import check_arguments, locate
from torchpolicy.config.trust import Origin
from torchpolicy.config.validation import parse
from torchpolicy.errors import UserError
from torchpolicy.experience.controller import Expert
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.runs import checkpoints


def open_expert(config: Config, trusts: bool, has_env: bool) -> tuple[Config, Expert]:
    """The config gets the run's whole path and, if it names no other, the run's env."""
    named, values = config.settings.data_expert, config.to_dict()
    expert: Expert
    if isinstance(named, Target):
        expert = locate("data.expert", named)
        if isinstance(expert, type):
            check_arguments("data.expert", named, expert, given=0)
            expert = expert(**named.options)
        elif named.options:
            check_arguments("data.expert", named, expert, given=1)
            expert = partial(expert, **named.options)
    else:
        path = Path(named).expanduser().absolute()
        origin, values["data"]["expert"] = Origin.of_run(path, trusts), str(path)
        expert = TorchPolicy.from_state(checkpoints.load(path), origin=origin)
        theirs = expert.config.env
        if not has_env and config.env.id in (None, theirs.id):
            origin.check_env(theirs, given=config.env)
            values["env"] = config.env.filled_from(theirs.model_dump(by_alias=True))
    if not has_env and values["env"]["id"] is None:
        raise UserError(f"loss={config.loss.algorithm} needs an env to act in.\nAdd env.id=ID.")
    return parse(values), expert
