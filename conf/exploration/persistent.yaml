_target_: torchpolicy.exploration.epsilon_greedy
epsilon: null  # the share of random steps; null: from 1 to 0.02 over the first fifth of the run
hold: 100      # a random action is repeated for up to this many steps, and mostly for a few
