_target_: torchpolicy.exploration.epsilon_greedy
epsilon: 0.1  # the chance of a random action: a number, or (real step, value) points
