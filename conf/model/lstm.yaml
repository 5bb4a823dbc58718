defaults: [auto, _self_]
core: lstm
core_size: 64
sequence_length: null  # steps of back-propagation; null: the divisor of rollout_length nearest 32
