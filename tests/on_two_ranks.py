"""What tests/training/test_data_parallel.py has torchrun run, all in one launch."""

from types import SimpleNamespace

import numpy as np
from helpers import collect
from toys import SignalAt

import torchpolicy
from torchpolicy.algorithms.minibatches import Minibatches
from torchpolicy.processes.ranks import Ranks
from torchpolicy.training import assembly

SHORT = "eval.every=0", "eval.episodes=1", "compile=false"
RL = "env.num_envs=2", "rollout_length=25"
PPO = "loss=ppo", *RL, "total_steps=500", "minibatch_size=25", "epochs=2", "loss.target_kl=1e-4"
BC = "loss=bc", "data.source=demos.npz", "epochs=3", "minibatch_size=33", "optimizer=sgd"
ONE_UPDATE = "loss=ppo", "env.num_envs=4", "rollout_length=8", "epochs=1", "optimizer=sgd"
ONE_UPDATE += ("optimizer.lr=1", "compile=false")


def main():
    ranks, policies, make_policy = Ranks.join(), [], assembly.make_policy
    assembly.make_policy = lambda *args: policies.append(make_policy(*args)) or policies[-1]

    def train(name, *overrides):
        try:
            torchpolicy.train([*SHORT, f"hydra.run.dir={name}", *overrides])
        except (torchpolicy.UserError, KeyboardInterrupt) as error:
            with open(f"{name}.{ranks.rank}.txt", "w") as file:
                file.write(repr(error))
        np.savez(f"{name}.{ranks.rank}.npz", **policies[-1].get_weights())

    policy, algorithm, _ = collect(*ONE_UPDATE)
    half = {name: x.chunk(2)[ranks.rank] for name, x in algorithm.rollout.batch.items()}
    rollout = SimpleNamespace(batch=half, size=16)
    algorithm.setup.ranks = ranks
    Minibatches(algorithm, rollout).learn(0)
    np.savez(f"halves.{ranks.rank}.npz", **policy.get_weights())

    a2c = "loss=a2c", *RL, "total_steps=100"
    weights = "loss._target_=toys.by_rank", "+loss.first=10", "+loss.second=-1"
    sgd = "optimizer=sgd", "optimizer.lr=1", "grad_clip=1", "model._target_=toys.OnlyBias"
    train("clip", *a2c, *weights, *sgd)
    train("nan", *a2c, "loss._target_=toys.nan_on_one_rank")
    odd = "optimizer=adamw", "model._target_=toys.Regularized"
    train("head", *a2c, "loss._target_=toys.actor_on_one_rank", *odd)
    recorder = "env.id=toys:Recorder-v0", "+env.kwargs.folder=streams", "eval.episodes=0"
    train("moments", *a2c, "total_steps=1000", "forgetting.observations=0", *recorder)
    moves = "env.id=levels:Level-v0", "callbacks=[{_target_:levels.Curriculum}]", "eval.every=100"
    train("curriculum", *a2c, "total_steps=1000", *moves, "eval.patience=3")
    train("a3c")
    train("unequal", *a2c, f"seed={ranks.rank}")
    train("bc", *BC)
    train("gru", *BC, "model=gru", "model.sequence_length=8")

    hooked = *PPO, "+hooks._target_=toys.SignalAt", "checkpoint.every=100"
    train("whole", *hooked)
    SignalAt.countdown = 2 if ranks.rank == 1 else -1
    train("stopped", *hooked)
    train("stopped", "resume=stopped")
    killed = "env.id=toys:KilledOnce-v0", "+env.kwargs.marker=marker", "checkpoint.every=0"
    train("killed", *a2c, "total_steps=1000", *killed)


if __name__ == "__main__":
    main()
