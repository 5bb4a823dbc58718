defaults: [auto, _self_]
encoder: cnn  # every grid gets a CNN, however small
