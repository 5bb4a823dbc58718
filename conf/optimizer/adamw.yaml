_target_: torch.optim.AdamW
betas: ${oc.select:optimizer_defaults.betas,[0.9,0.999]}
eps: 1e-5
weight_decay: 0.01
