defaults: [auto, _self_]
encoder: mlp  # images are flattened too
