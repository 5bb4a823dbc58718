_target_: torch.optim.RMSprop
alpha: 0.99
eps: 1e-3  # large, so that the faint noise around a good policy is not scaled up into full steps
momentum: 0.0
weight_decay: 0.0
