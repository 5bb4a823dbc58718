_target_: torchpolicy.trackers.WandB
project: null  # null: WANDB_PROJECT, or torchpolicy
entity: null   # a team or user; null: WANDB_ENTITY, or your default
name: null     # null: WANDB_NAME, or the name of the run's folder
group: null    # for runs that belong together, such as a sweep's; null: WANDB_RUN_GROUP
tags: null     # a list, such as [baseline,cpu]; null: WANDB_TAGS
mode: null     # online, offline or disabled; null: WANDB_MODE, or online if you are logged in
timeout: 30    # seconds to wait for W&B at the start and at the end
