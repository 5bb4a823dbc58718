_target_: torchpolicy.exploration.random  # uniform over the legal actions
