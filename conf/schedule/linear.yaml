kind: linear
final_factor: ${oc.select:schedule_defaults.final_factor,0.0}  # of optimizer.lr, at total_steps
