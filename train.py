"""Train an agent: `python train.py loss=ppo env.id=Acrobot-v1`."""

import sys

from torchpolicy.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
