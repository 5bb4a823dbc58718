kind: cosine
final_factor: 0.0  # of optimizer.lr, at total_steps
