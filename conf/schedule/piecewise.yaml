kind: piecewise
factors: ???  # (step, factor) points joined by lines: [[0,1],[50000,0.1]]
