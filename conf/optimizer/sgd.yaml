_target_: torch.optim.SGD
momentum: 0.0
weight_decay: 0.0
