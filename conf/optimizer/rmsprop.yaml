_target_: torch.optim.RMSprop
alpha: 0.99
eps: 1e-5
momentum: 0.0
weight_decay: 0.0
