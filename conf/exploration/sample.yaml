_target_: torchpolicy.exploration.sample  # from the policy's own distribution
